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
from .config import CHUNK_BYTES, KEYS, ROWS, chunks
from .worker import TensorWorker

_BOX = "[$0, {$1, 0, $2, $3, $4}]"


class StageLoader(Record):
    """Fills a pipeline's stages with `width` bytes of `KEYS` keys. Its `warps` share the work."""

    pipeline: Pipeline
    cache: Rows | TokenTiles
    width: Static[int]
    warps: Static[int]
    prefetches: Static[bool]  # into L2, for a pipeline too short to cover DRAM's latency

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
            self._prefetch_run(self._corner(corners, first), skipped)

    @cute.jit
    def load_runs(self, corners: tuple[Value, ...], item: Value, skipped: Value) -> None:
        self.pipeline.acquire(item)
        for first in cutlass.range(0, KEYS, self.tiles.tokens, unroll=1):
            self._load_run(self._corner(corners, first), first, item, skipped)
        self.pipeline.publish(item)

    @cute.jit
    def _corner(self, corners: tuple[Value, ...], key: Value) -> tuple[Value, ...]:
        """That of the run which starts at `key`. If there is only one, every lane has it."""
        if self.tiles.tokens < KEYS:
            corners = _from_lane(corners, key >> 1)
        return corners

    def _prefetch_run(self, corner: tuple[Value, ...], skipped: Value) -> None:
        text = f"cp.async.bulk.prefetch.tensor.5d.L2.global.tile {_BOX};"
        with cute.arch.elect_one():
            for _, channel in self.own_chunks(skipped):
                asm(text, self.tiles.map, channel, *corner)

    def _load_run(
        self, corner: tuple[Value, ...], first: Value, item: Value, skipped: Value
    ) -> None:
        own = self.own_chunks(skipped)
        ready = self.pipeline.ready(item)
        text = "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        text += f".L2::cache_hint [$5], {_BOX}, [$6], $7;"
        with cute.arch.elect_one():
            size = self.tiles.tokens * (len(own) * self.tiles.swizzle)
            asm("mbarrier.expect_tx.shared::cta.b64 [$0], $1;", ready, size)
            for chunk, channel in own:
                target = (
                    self.pipeline.buffer(item) + chunk * CHUNK_BYTES + first * self.tiles.swizzle
                )
                asm(text, self.tiles.map, channel, *corner, target, ready, streaming())


def _from_lane(values: tuple[Value, ...], lane: Value) -> tuple[Value, ...]:
    return tuple(cute.arch.shuffle_sync(x, lane) for x in values)


class Loader(TensorWorker):
    @cute.jit
    def load_latent(self) -> None:
        config = self.config
        params = self.params
        loader = StageLoader(
            self.latent, params.latent, width=config.part_bytes, warps=2, prefetches=config.ctas > 1
        )
        starts = range(0, config.latent_bytes, config.part_bytes)
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            if const_expr(config.q_items):
                addresses = [self._query(params.q_latent, tile)]
                for part in range_constexpr(config.parts):
                    loader.gather(addresses, self.latent_item(tile_idx, step, part), starts[part])
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                item = self.latent_item(tile_idx + 1, step, 0)
                self._load(loader, tile, block * config.ctas + self.rank(), item, starts)
                step += 1
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    @cute.jit
    def load_rotary(self) -> None:
        config = self.config
        is_short = self.rotary.place.stages < 3
        loader = StageLoader(
            self.rotary, self.params.rotary, width=config.rotary_bytes, warps=1, prefetches=is_short
        )
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                self._load(loader, tile, block * config.ctas + self.rank(), step, [0])
                step += 1
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    @cute.jit
    def load_queries_and_values(self) -> None:
        """Load Q, and a pair's V. V is needed last, so its warps can best afford to wait for Q."""
        width = self.config.latent_bytes // 2
        loader = StageLoader(
            self.values, self.params.latent, width=width, warps=2, prefetches=False
        )
        tile_idx = Int32(0)
        item = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            self._load_queries(tile, tile_idx)
            if const_expr(self.config.ctas > 1):
                for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                    for half in cutlass.range(2, unroll=1):
                        self._load(loader, tile, 2 * block + half, item, [self.rank() * width])
                        item += 1
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    def _query(self, rows: Rows, tile: Tile) -> Value:
        """The address of the thread's row, in a role of two warps."""
        row = self.rank() * ROWS + (cute.arch.thread_idx()[0] & (ROWS - 1))
        return query_address(self.params, rows, tile, row)

    def _load_queries(self, tile: Tile, tile_idx: Value) -> None:
        """Load the part of Q that stays in shared memory."""
        config = self.config
        params = self.params
        latent, *rotary = (self._query(rows, tile) for rows in params.q_parts)
        target = self.q.buffer(0) + (cute.arch.warp_idx() & 1) * (WARP_SIZE * ROW_BYTES)
        self.q.acquire(tile_idx)
        if rest := config.latent_bytes - config.held_bytes:
            gather(latent, range(rest), config.held_bytes, target, CHUNK_BYTES)
        target += chunks(rest) * CHUNK_BYTES
        for address in rotary:
            gather(address, range(config.rotary_bytes), 0, target, CHUNK_BYTES)
        self.q.publish_copies(tile_idx)

    def _load(
        self, loader: StageLoader, tile: Tile, group: Value, item: Value, starts: Sequence[Value]
    ) -> None:
        """Load the `KEYS` keys from `group * KEYS` on, as one item for each byte in `starts`."""
        if isinstance(loader.cache, Rows):
            keys = (group * KEYS + first + cute.arch.lane_idx() for first in loader.own_rows())
            places = [(key, find_page(self.params, tile, key)) for key in keys]
            addresses = [key_address(self.params, loader.cache, tile, *place) for place in places]
            for address in addresses if loader.prefetches else ():
                for offset in range(0, len(starts) * loader.width, ROW_BYTES):
                    asm(f"prefetch.global.L2 [$0 + {offset}];", address, when=address != 0)
            for i, start in enumerate(starts):
                loader.gather(addresses, item + i, start)
            return
        # TMA loads a run of keys from one page at a time. Each lane looks up its own key's run.
        key = group * KEYS + (2 * cute.arch.lane_idx() & -loader.cache.tokens)
        page = find_page(self.params, tile, key)
        token, exists = find_token(self.params, tile, key, page)
        count = select(exists, clamp(tile.key_count - key, 0, loader.cache.tokens), 0)
        corners = loader.cache.corner(page, token, count, 0)[1:]
        for start in starts if loader.prefetches else ():
            loader.prefetch_runs(corners, start)
        for i, start in enumerate(starts):
            loader.load_runs(corners, item + i, start)
