"""The loading warps. Key blocks go from last to first, by TMA or else by `cp.async`."""

from collections.abc import Sequence

import cutlass
from cutlass import Int32, const_expr, cute, range_constexpr

from cute_core import Record, Static
from cute_core.device.gather import gather, streaming
from cute_core.device.pipeline import Pipeline
from cute_core.device.rows import Rows
from cute_core.device.tma import CHUNK, ROW_BYTES, TokenTiles
from cute_core.fast_math import WARP_SIZE, clamp, select
from cute_core.ptx import Value, asm

from ...params import Tile
from ..addresses import find_page, find_token, key_address, query_address
from .config import CHUNK_BYTES, KEYS, PART_BYTES, ROWS, chunks
from .worker import TensorWorker

_BOX = "[$0, {$1, 0, $2, $3, $4}]"


class Stream(Record):
    """Fills a ring's stages with `width` bytes of `KEYS` keys. Its `warps` share the work."""

    pipeline: Pipeline
    cache: Rows | TokenTiles
    width: Static[int]
    warps: Static[int]
    prefetches: Static[bool]  # into L2, for a ring too short to cover the way from memory

    @property
    def tiles(self) -> TokenTiles:
        assert isinstance(self.cache, TokenTiles)
        return self.cache

    def member(self) -> Value:
        return cute.arch.warp_idx() & (self.warps - 1)

    def own_rows(self) -> list[Value]:
        """In a gather: the first of each 32 rows that this warp copies."""
        return [
            first + self.member() * WARP_SIZE for first in range(0, KEYS, self.warps * WARP_SIZE)
        ]

    def gather(self, addresses: list[Value], item: Value, skipped: Value) -> None:
        self.pipeline.acquire(item)
        for first, address in zip(self.own_rows(), addresses, strict=True):
            target = self.pipeline.buffer(item) + first * ROW_BYTES
            gather(address, range(self.width), skipped, target, CHUNK_BYTES)
        self.pipeline.publish_copies(item)

    def own_chunks(self, skipped: Value) -> list[tuple[Value, Value]]:
        """With TMA: this warp's chunks of a stage, and their first 16-bit channels."""
        count = chunks(self.width) // self.warps
        own = (self.member() * count + i for i in range(count))
        return [(chunk, (skipped >> 1) + chunk * CHUNK) for chunk in own]

    @cute.jit
    def prefetch_runs(self, corners: tuple[Value, ...], skipped: Value) -> None:
        for first in cutlass.range(0, KEYS, self.tiles.tokens, unroll=1):
            self._prefetch_run(_corner(corners, first), skipped)

    @cute.jit
    def load_runs(self, corners: tuple[Value, ...], item: Value, skipped: Value) -> None:
        self.pipeline.acquire(item)
        for first in cutlass.range(0, KEYS, self.tiles.tokens, unroll=1):
            self._load_run(_corner(corners, first), first, item, skipped)
        self.pipeline.publish(item)

    def _prefetch_run(self, corner: list[Value], skipped: Value) -> None:
        text = f"cp.async.bulk.prefetch.tensor.5d.L2.global.tile {_BOX};"
        with cute.arch.elect_one():
            for _, channel in self.own_chunks(skipped):
                asm(text, self.tiles.map, channel, *corner)

    def _load_run(self, corner: list[Value], first: Value, item: Value, skipped: Value) -> None:
        own, ready = self.own_chunks(skipped), self.pipeline.ready(item)
        text = "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        text += f".L2::cache_hint [$5], {_BOX}, [$6], $7;"
        with cute.arch.elect_one():
            size = self.tiles.tokens * (len(own) * ROW_BYTES)
            asm("mbarrier.expect_tx.shared::cta.b64 [$0], $1;", ready, size)
            for chunk, channel in own:
                target = self.pipeline.buffer(item) + chunk * CHUNK_BYTES + first * ROW_BYTES
                asm(text, self.tiles.map, channel, *corner, target, ready, streaming())


def _corner(corners: tuple[Value, ...], key: Value) -> list[Value]:
    return [cute.arch.shuffle_sync(x, key >> 1) for x in corners]


class Loader(TensorWorker):
    @cute.jit
    def load_latent(self) -> None:
        config, params = self.config, self.params
        stream = Stream(self.latent, params.latent, PART_BYTES, 2, config.ctas > 1)
        starts = range(0, config.latent_bytes, PART_BYTES)
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            if const_expr(config.held_bytes):
                addresses = [self._query(params.q_latent, tile)]
                for part in range_constexpr(config.parts):
                    stream.gather(addresses, self.latent_item(number, step, part), starts[part])
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                item = self.latent_item(number + 1, step, 0)
                self._load(stream, tile, block * config.ctas + self.rank(), item, starts)
                step += 1
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    @cute.jit
    def load_rotary(self) -> None:
        config = self.config
        is_short = self.rotary.place.stages < 3
        stream = Stream(self.rotary, self.params.rotary, config.rotary_bytes, 1, is_short)
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                self._load(stream, tile, block * config.ctas + self.rank(), step, [0])
                step += 1
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    @cute.jit
    def load_queries_and_values(self) -> None:
        """Values are needed last, so their warps can best afford to wait for the queries' place."""
        width = self.config.latent_bytes // 2
        stream = Stream(self.values, self.params.latent, width, 2, False)
        number, item = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            self._load_queries(tile, number)
            if const_expr(self.config.ctas > 1):
                for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                    for half in cutlass.range(2, unroll=1):
                        self._load(stream, tile, 2 * block + half, item, [self.rank() * width])
                        item += 1
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    def _query(self, rows: Rows, tile: Tile) -> Value:
        """The address of the thread's row, in a role of two warps."""
        row = self.rank() * ROWS + (cute.arch.thread_idx()[0] & (ROWS - 1))
        return query_address(self.params, rows, tile, row)

    def _load_queries(self, tile: Tile, number: Value) -> None:
        """All that tensor memory does not hold."""
        config, params = self.config, self.params
        latent, rotary = (self._query(rows, tile) for rows in (params.q_latent, params.q_rotary))
        target = self.q.buffer(0) + (cute.arch.warp_idx() & 1) * (WARP_SIZE * ROW_BYTES)
        self.q.acquire(number)
        if rest := config.latent_bytes - config.held_bytes:
            gather(latent, range(rest), config.held_bytes, target, CHUNK_BYTES)
        gather(
            rotary, range(config.rotary_bytes), 0, target + chunks(rest) * CHUNK_BYTES, CHUNK_BYTES
        )
        self.q.publish_copies(number)

    def _load(
        self, stream: Stream, tile: Tile, group: Value, item: Value, starts: Sequence[Value]
    ) -> None:
        """The request's `KEYS` keys number `group`: an item for each first byte in `starts`."""
        if isinstance(stream.cache, Rows):
            keys = (group * KEYS + first + cute.arch.lane_idx() for first in stream.own_rows())
            places = [(key, find_page(self.params, tile, key)) for key in keys]
            addresses = [key_address(self.params, stream.cache, tile, *place) for place in places]
            for address in addresses if stream.prefetches else ():
                for offset in range(0, len(starts) * stream.width, ROW_BYTES):
                    asm(f"prefetch.global.L2 [$0 + {offset}];", address, when=address != 0)
            for i, start in enumerate(starts):
                stream.gather(addresses, item + i, start)
            return
        # TMA loads a run of keys from one page at a time. Each lane looks up its own key's run.
        key = group * KEYS + 2 * cute.arch.lane_idx()
        page = find_page(self.params, tile, key)
        token, exists = find_token(self.params, tile, key, page)
        count = select(exists, clamp(tile.key_count - key, 0, stream.cache.tokens), 0)
        corners = stream.cache.corner(page, token, count, 0)[1:]
        for start in starts if stream.prefetches else ():
            stream.prefetch_runs(corners, start)
        for i, start in enumerate(starts):
            stream.load_runs(corners, item + i, start)
