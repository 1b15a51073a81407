"""The scheduling warp: follows the static schedule, and turns top-k indices into cache slots.

It runs a few blocks ahead, so no other role waits for an index or a page table.
"""

from collections.abc import Iterator

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from cute_core.attention.combine.kernel import write_task
from cute_core.attention.sequences import entry
from cute_core.fast_math import WARP_SIZE, clamp, divide, select
from cute_core.ptx import Value, load_global
from cute_schedulers.static_split import SPLIT_ROUNDS, Split

from ..params import ANY_TILE, Tile
from ..sizes import MISSING_INDEX
from ..sparse_params import Query, SparseParams, task_of
from .key_slots import send_slots
from .worker import Worker


class SparseSchedule(Worker):
    params: SparseParams

    @cute.jit
    def run(self) -> None:
        config = self.config
        params = self.params
        schedule = self.params.scheduler
        worker, rank = divide(cute.arch.block_idx()[0], config.ctas)
        writes = (cute.arch.lane_idx() == 0) & (rank == 0) & schedule.splits
        tile_idx = Int32(0)
        step = Int32(0)
        request = Int32(0)
        for turn in cutlass.range(schedule.rounds + SPLIT_ROUNDS, unroll=1):
            split = schedule.split(worker, turn)
            batch, token = params.tokens.divide(params.token_tiles.divide(split.tile)[0])
            if split.valid & params.queries.is_ragged:
                request = self.find_request(token, request)
            query = self.query(batch, token, request, split.valid)
            tile = params.sparse_tile(split, query, config.tile_m, config.tile_n)
            if const_expr(config.writes_tasks_first):
                self.leave_task(split, tile, worker, turn, writes)
            if split.valid:
                tile_idx, step = self.send(tile_idx, step, tile, query, schedule.slots + worker)
            if const_expr(not config.writes_tasks_first):
                self.leave_task(split, tile, worker, turn, writes)
        self.tiles.send(tile_idx, ANY_TILE)

    def leave_task(self, split: Split, tile: Tile, worker: Value, turn: Value, when: Value) -> None:
        """For the combine kernel, in the rounds that may split."""
        schedule = self.params.scheduler
        place = (turn - schedule.rounds) * schedule.workers + worker
        task = task_of(split, tile, self.config.tile_m)
        write_task(self.params.tasks, place, task, when & (place >= 0))

    @cute.jit
    def find_request(self, token: Value, request: Value) -> Value:
        """The first request from `request` on that ends after the token. Tokens only rise."""
        queries = self.params.queries
        searching = Boolean(True)
        while searching:
            own = request + cute.arch.lane_idx()
            end = entry(queries.cu_seqlens, own + 1, own < queries.batch, queries.tokens)
            found = Int32(cute.arch.vote_ballot_sync(end > token))
            request += Int32(cute.arch.popc(~found & (found - 1)))
            searching = found == 0
        return request

    def query(self, batch: Value, token: Value, ragged_request: Value, valid: Value) -> Query:
        params = self.params
        lengths = self.params.topk_length
        request = select(params.queries.is_ragged, ragged_request, batch)
        span = params.queries.read(request)
        keys = params.keys.read(request).length
        later = span.offset + span.length - 1 - token
        used = valid & (token >= span.offset) & (later >= 0)
        given = used & (lengths.start != 0)
        (count,) = load_global(lengths.address(batch, token, 0), [params.k], given)
        causal = params.mask.right == 0
        misaligned = causal & params.queries.overflows(request) & (keys > 0)
        query = Query(
            batch=batch,
            token=token,
            request=request,
            used=used,
            count=select(used, clamp(count, 0, params.k), 0),
            keys=keys,
            limit=keys - select(causal, later, 0),
            overflows=params.keys.overflows(request) | misaligned,
        )
        if (extra := params.extra) is None:
            return query
        lengths = extra.topk_length
        given = used & (lengths.start != 0)
        (count,) = load_global(lengths.address(batch, token, 0), [extra.k], given)
        end = extra.start(query.count) + select(used, clamp(count, 0, extra.k), 0)
        return query.replace(count=end, first_count=query.count)

    @cute.jit
    def send(
        self, tile_idx: Value, step: Value, tile: Tile, query: Query, scratch: Value
    ) -> tuple[Value, Value]:
        """Send the tile in segments, each followed by its slots and by whether a key is missing."""
        indices = self.read_indices(query, tile.last)
        rest = tile
        missing = query.overflows
        while rest.active:
            segment, rest = rest, rest.replace(active=False)
            if const_expr(self.config.segment_blocks):
                segment, rest = segment.next_segment(self.config.segment_blocks, scratch)
            self.tiles.send(tile_idx, segment)
            for block in cutlass.range(segment.last, segment.first - 1, -1, unroll=1):
                slots, has_bad_page = self.find_slots(query, indices, block)
                missing |= has_bad_page
                indices = self.read_indices(query, block - 1)
                send_slots(self.key_slots, step, slots)
                step += 1
            self.missing.send_flag(tile_idx, missing)
            tile_idx += 1
        return tile_idx, step

    def entries(self, block: Value) -> Iterator[Value]:
        """This lane's entries of a block, in the token's list."""
        start = block * self.config.tile_n + cute.arch.lane_idx()
        return (start + i for i in range(0, self.config.tile_n, WARP_SIZE))

    def read_indices(self, query: Query, block: Value) -> tuple[Value, ...]:
        extra = self.params.extra
        count = query.count if extra is None else query.first_count
        indices = []
        for own in self.entries(block):
            address = self.params.indices.address(query.batch, query.token, own)
            (index,) = load_global(address, [Int32(-1)], (block >= 0) & (own < count))
            if extra is not None:
                start = extra.start(count)
                address = extra.indices.address(query.batch, query.token, own - start)
                (index,) = load_global(address, [index], (own >= start) & (own < query.count))
            indices.append(index)
        return tuple(indices)

    def find_slots(
        self, query: Query, indices: tuple[Value, ...], block: Value
    ) -> tuple[list[Value], Value]:
        """Each index's slot or -1, and whether one stands for a key that is missing."""
        pages, extra = self.params.pages, self.params.extra
        slots = []
        bad = Boolean(False)
        for own, index in zip(self.entries(block), indices, strict=True):
            valid = (index >= 0) & (index < query.limit)
            otherwise = -1
            if extra is not None:
                is_extra = own >= query.first_count
                valid &= ~is_extra
                in_range = is_extra & (index >= 0) & (index < extra.slots)
                otherwise = select(in_range, extra.first_slot + index, -1)
            page = pages.find(query.request, index, valid, 0)
            slot = page * pages.size.value + pages.token(index)
            slots.append(select(valid & pages.has(page), slot, otherwise))
            bad |= (valid & pages.is_missing(page, query.keys)) | (index == MISSING_INDEX)
        return slots, bad
