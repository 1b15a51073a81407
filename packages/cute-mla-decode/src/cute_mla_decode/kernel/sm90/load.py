"""The loading warps. They share out a block's rows if they gather it, else its channels."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.gather import Part, gather_parts, streaming
from cute_core.device.pipeline import Pipeline
from cute_core.device.tma import CHUNK, ROW_BYTES, TokenTiles, tile_bytes
from cute_core.fast_math import clamp, select
from cute_core.ptx import Value, asm

from ...params import Tile
from ..addresses import find_page, find_token, key_address, query_address
from .config import CHUNK_BYTES, KEYS
from .worker import GroupWorker


class Loader(GroupWorker):
    member: int  # among the loading warps

    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        item = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            page = find_page(self.params, tile, self.own_key(tile.last))
            self.load_queries(tile, tile_idx, item)
            item += int(not self.config.swaps_qk)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                own = self.reread(tile_idx)
                now = page
                page = find_page(self.params, own, self.own_key(block - 1))  # it may be in DRAM
                if const_expr(self.config.upconverts_64_rows):  # noqa: SIM102
                    if item == 1:  # or a late CTA's Q would queue behind the others' keys
                        self.queries.wait(tile_idx)
                if const_expr(self.config.gathers):
                    self.gather_keys(own, self.own_key(block), now, item)
                else:
                    self.load_part(own, self.own_key(block), now, item)
                item += 1
            self.tiles.done(tile_idx)
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    def own_rows(self, rows: int) -> tuple[Value, Value]:
        """The first of this warp's rows, and how many they are."""
        each = -(-rows // (8 * self.config.loaders)) * 8
        return self.member * each, clamp(rows - self.member * each, 0, each)

    def own_key(self, block: Value) -> Value:
        """The key that this lane looks up: one of its warp's, or for TMA every other one."""
        lane = cute.arch.lane_idx()
        if self.config.gathers:
            return block * KEYS + self.own_rows(KEYS)[0] + lane
        return block * KEYS + 2 * lane

    def load_queries(self, tile: Tile, tile_idx: Value, item: Value) -> None:
        params = self.params
        swaps_qk = self.config.swaps_qk
        rows, pipeline, item = (
            (self.config.tile_m, self.queries, tile_idx) if swaps_qk else (KEYS, self.keys, item)
        )
        row = self.own_rows(rows)[0] + cute.arch.lane_idx()
        addresses = [query_address(params, q, tile, row) for q in params.q_parts]
        self.gather(addresses, rows, self.config.element_bytes, pipeline, item)

    def gather_keys(self, tile: Tile, key: Value, page: Value, item: Value) -> None:
        parts = self.params.cache_parts
        addresses = [key_address(self.params, part, tile, key, page) for part in parts]
        self.gather(addresses, KEYS, self.config.key_element_bytes, self.keys, item)

    def gather(
        self,
        addresses: list[Value],
        rows: int,
        size: int,
        pipeline: Pipeline,
        item: Value,
        policy: Value = None,
    ) -> None:
        """Copy this warp's share of the `rows`, whose elements have `size` bytes."""
        first, count = self.own_rows(rows)
        config = self.config
        target = pipeline.buffer(item) + first * ROW_BYTES
        latent = Part(addresses[0], range(config.latent * size), 0, target, policy=policy)
        target += tile_bytes(rows, config.latent * size // 2)
        pipeline.acquire(item)
        rotary = (
            Part(x, range(config.rotary * size), 0, target, policy=policy) for x in addresses[1:]
        )
        unroll = 2 if config.gathers else 1  # Q alone is not worth the code
        gather_parts((latent, *rotary), rows * ROW_BYTES, count, unroll)
        pipeline.publish_copies(item)

    @cute.jit
    def load_part(self, tile: Tile, key: Value, page: Value, item: Value) -> None:
        """By TMA: two warps take half of the latent chunks each, and one the rotary chunk."""
        half = self.config.latent_bytes // CHUNK_BYTES // 2
        token, exists = find_token(self.params, tile, key, page)
        place = (
            page,
            token,
            select(exists, clamp(tile.key_count - key, 0, self.params.latent.tokens), 0),
        )
        if self.member < 2:
            self.load_runs(self.params.latent, place, half, self.member * half, item)
        else:
            if const_expr(self.config.rotary):
                self.load_runs(self.params.rotary, place, 1, 2 * half, item)
            else:
                self.keys.acquire(item)
        self.keys.publish(item)

    @cute.jit
    def load_runs(
        self,
        cache: TokenTiles,
        place: tuple[Value, Value, Value],
        chunks: int,
        first: Value,
        item: Value,
    ) -> None:
        """Load a run of keys from one page at a time, into `chunks` chunks from the `first` on."""
        corner = cache.corner(*place, head=0)[1:]
        channel = select(self.member < 2, first * CHUNK, 0)
        self.keys.acquire(item)
        for row in cutlass.range(0, KEYS, cache.tokens, unroll=1):
            own = [cute.arch.shuffle_sync(x, row >> 1) for x in corner]
            target = self.keys.buffer(item) + first * CHUNK_BYTES + row * ROW_BYTES
            _load_run(cache, (channel, *own), chunks, target, self.keys.ready(item))


def _load_run(cache: TokenTiles, corner: tuple, chunks: int, target: Value, ready: Value) -> None:
    text = "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
    text += ".L2::cache_hint [$0], [$2, {$3, 0, $4, $5, $6}], [$1], $7;"
    with cute.arch.elect_one():
        size = cache.tokens * (chunks * ROW_BYTES)
        asm("mbarrier.expect_tx.shared::cta.b64 [$0], $1;", ready, size)
        for i in range(chunks):
            where = corner[0] + i * CHUNK, *corner[1:]
            asm(text, target + i * CHUNK_BYTES, ready, cache.map, *where, streaming())
