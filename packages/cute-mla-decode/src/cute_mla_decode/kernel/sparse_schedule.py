"""The warp that deals the tiles, and turns each block's indices into cache slots.

It runs a few blocks ahead, so no other role waits for an index or a page table.
"""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from cute_core.attention.combine.kernel import write_task
from cute_core.attention.sequences import entry
from cute_core.fast_math import WARP_SIZE, clamp, divide, select
from cute_core.ptx import Value, load_global, store_shared
from cute_schedulers.static_split import SPLIT_ROUNDS

from ..params import ANY_TILE, Tile
from ..sizes import MISSING_INDEX
from ..sparse_params import Query, SparseParams, task_of
from .worker import Worker


class SparseSchedule(Worker):
    params: SparseParams

    @cute.jit
    def run(self) -> None:
        config, params, schedule = self.config, self.params, self.params.scheduler
        worker, rank = divide(cute.arch.block_idx()[0], config.ctas)
        writes = (cute.arch.lane_idx() == 0) & (rank == 0) & schedule.splits
        number, step, request = Int32(0), Int32(0), Int32(0)
        for turn in cutlass.range(schedule.rounds + SPLIT_ROUNDS, unroll=1):
            split = schedule.split(worker, turn)
            batch, token = params.tokens.divide(params.token_tiles.divide(split.tile)[0])
            if split.valid & params.queries.is_ragged:
                request = self.find_request(token, request)
            query = self.query(batch, token, request, split.valid)
            tile = params.sparse_tile(split, query, config.tile_m, config.tile_n)
            if split.valid:
                number, step = self.send(number, step, tile, query, schedule.slots + worker)
            place = (turn - schedule.rounds) * schedule.workers + worker
            write_task(
                params.tasks, place, task_of(split, tile, config.tile_m), writes & (place >= 0)
            )
        self.tiles.send(number, ANY_TILE)

    @cute.jit
    def find_request(self, token: Value, request: Value) -> Value:
        """The first from `request` on that ends after the token. A worker's tokens only rise."""
        queries, searching = self.params.queries, Boolean(True)
        while searching:
            own = request + cute.arch.lane_idx()
            end = entry(queries.cu_seqlens, own + 1, own < queries.batch, queries.tokens)
            found = Int32(cute.arch.vote_ballot_sync(end > token))
            request += Int32(cute.arch.popc(~found & (found - 1)))
            searching = found == 0
        return request

    def query(self, batch: Value, token: Value, ragged_request: Value, valid: Value) -> Query:
        params, lengths = self.params, self.params.topk_length
        request = select(params.queries.is_ragged, ragged_request, batch)
        span, keys = params.queries.read(request), params.keys.read(request).length
        later = span.offset + span.length - 1 - token
        used = valid & (token >= span.offset) & (later >= 0)
        given = used & (lengths.start != 0)
        (count,) = load_global(lengths.address(batch, token, 0), [params.k], given)
        causal = params.mask.right == 0
        misaligned = causal & params.queries.overflows(request) & (keys > 0)
        return Query(
            batch=batch,
            token=token,
            request=request,
            used=used,
            count=select(used, clamp(count, 0, params.k), 0),
            keys=keys,
            limit=keys - select(causal, later, 0),
            overflows=params.keys.overflows(request) | misaligned,
        )

    @cute.jit
    def send(
        self, number: Value, step: Value, tile: Tile, query: Query, scratch: Value
    ) -> tuple[Value, Value]:
        """The tile, in segments, each followed by its picks and by whether a key is missing."""
        indices, rest, missing = self.read_indices(query, tile.last), tile, query.overflows
        while rest.active:
            segment, rest = rest, rest.replace(active=False)
            if const_expr(self.config.segment_blocks):
                segment, rest = segment.next_segment(self.config.segment_blocks, scratch)
            self.tiles.send(number, segment)
            for block in cutlass.range(segment.last, segment.first - 1, -1, unroll=1):
                slots, has_bad_page = self.find_slots(query, indices)
                missing |= has_bad_page
                indices = self.read_indices(query, block - 1)
                self.send_picks(slots, step)
                step += 1
            self.missing.send_flag(number, missing)
            number += 1
        return number, step

    def read_indices(self, query: Query, block: Value) -> tuple[Value, ...]:
        start, indices = block * self.config.tile_n + cute.arch.lane_idx(), self.params.indices
        owns = (start + i for i in range(0, self.config.tile_n, WARP_SIZE))
        return tuple(
            load_global(
                indices.address(query.batch, query.token, own),
                [Int32(-1)],
                (block >= 0) & (own < query.count),
            )[0]
            for own in owns
        )

    def find_slots(self, query: Query, indices: tuple[Value, ...]) -> tuple[list[Value], Value]:
        """Each index's slot or -1, and whether one stands for a key that is missing."""
        pages, slots, bad = self.params.pages, [], Boolean(False)
        for index in indices:
            valid = (index >= 0) & (index < query.limit)
            page = pages.find(query.request, index, valid, 0)
            slot = page * pages.size.value + pages.token(index)
            slots.append(select(valid & pages.has(page), slot, -1))
            bad |= (valid & pages.is_missing(page, query.keys)) | (index == MISSING_INDEX)
        return slots, bad

    def send_picks(self, slots: list[Value], step: Value) -> None:
        self.topk_slots.acquire(step)
        for i, slot in enumerate(slots):
            store_shared(
                self.topk_slots.buffer(step) + 4 * (cute.arch.lane_idx() + i * WARP_SIZE), [slot]
            )
        self.topk_slots.publish(step)
