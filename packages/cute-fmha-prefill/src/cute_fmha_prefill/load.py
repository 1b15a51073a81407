"""The loading warps, on any chip. Key blocks go from last to first."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core import transfers
from cute_core.fast_math import clamp
from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.tma import TokenTiles

from .params import Tile
from .worker import Worker


class Loader(Worker):
    @cute.jit
    def schedule_and_load_keys(self) -> None:
        """K's ring holds this warp back, so it asks for a tile a few key blocks before one is due.

        That is early enough to hide the tile's loads, and late enough to keep the CTAs balanced.
        """
        number, step = Int32(0), Int32(0)
        cursor = self.params.scheduler.first()
        tile = self.params.tile(cursor, self.spec.block_keys, self.spec.parts)
        while tile.active:
            rest = tile.replace(active=False)
            if const_expr(self.spec.segment_blocks):
                tile, rest = tile.next_segment(self.spec.segment_blocks)
            self.tiles.send(number, tile)
            first_key = self.rank() * self.params.k.tokens  # each CTA of a pair loads half the keys
            step = self._load_blocks(
                tile, self.params.k, self.k, step, self.spec.qk_dim, first_key, 0
            )
            number, tile = number + 1, rest
            if not tile.active:
                cursor = self.params.scheduler.next(cursor)
                tile = self.params.tile(cursor, self.spec.block_keys, self.spec.parts)
        self.tiles.send(number, tile)

    @cute.jit
    def follow(self, queries: bool, values: bool) -> None:
        """Load the queries or the values, or both, of the tiles that the other warp announces."""
        if const_expr(queries):
            transfers.clear_spare_rows(self.params.q, self.spec.slab_rows, self.q)
        channels = self.spec.v_dim // self.spec.ctas  # and half the values' channels
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            if const_expr(queries):
                self._load_queries(tile, number)
            if const_expr(values):
                first = self.rank() * channels
                step = self._load_blocks(tile, self.params.v, self.v, step, channels, 0, first)
            number += 1
            tile = self.receive(number)

    def _load_queries(self, tile: Tile, number: Value) -> None:
        spec, q = self.spec, self.params.q
        slabs = [self.slab_of(tile, slab) for slab in range(spec.slabs)]
        corners = [q.corner(slab.batch, slab.token, slab.used, slab.head) for slab in slabs]
        # A slab without a spare stage is loaded at the last moment, so save it the trip to DRAM.
        for corner in corners[spec.q_stages - spec.slabs :]:
            transfers.prefetch(q, corner, spec.qk_dim)
        for slab, corner in enumerate(corners):
            transfers.load(q, corner, spec.qk_dim, self.q, number * spec.slabs + slab)

    @cute.jit
    def _load_blocks(
        self,
        tile: Tile,
        source: TokenTiles,
        ring: Ring,
        step: Value,
        channels: int,
        first_key: Value,
        first_channel: Value,
    ) -> Value:
        for block in cutlass.range(tile.blocks.last, tile.blocks.first - 1, -1, unroll=1):
            start = block * self.spec.block_keys + first_key
            count = clamp(tile.key_count - start, 0, source.tokens)
            corner = source.corner(tile.key_batch, tile.key_offset + start, count, tile.key_head)
            transfers.load(source, corner, channels, ring, step, first_channel)
            step += 1
        return step
