"""The loading warps, on any chip. Key blocks go from last to first."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core import transfers
from cute_core.fast_math import clamp
from cute_core.ptx import Value, asm

from .paged import PagedLoader, Part
from .params import Tile
from .worker import Worker


class Loader(Worker):
    @cute.jit
    def announce(self, tile: Tile, number: Value, step: Value) -> tuple[Value, Value]:
        """Send a tile to the other roles and load its keys. Returns both counts afterwards."""
        while tile.active:
            tile, rest = self.send_segment(tile, number)
            number, step, tile = number + 1, self.load_keys(tile, step), rest
        return number, step

    def send_segment(self, tile: Tile, number: Value) -> tuple[Tile, Tile]:
        """Returns the tile's first segment, which it has sent, and the rest, if that is active."""
        rest = tile.replace(active=False)
        if self.spec.segment_blocks:
            tile, rest = tile.next_segment(self.spec.segment_blocks)
        self.tiles.send(number, tile)
        return tile, rest

    def load_keys(self, tile: Tile, step: Value) -> Value:
        spec = self.spec
        rows = spec.block_keys // spec.ctas  # each CTA of a pair loads half the keys
        part = Part(self.params.k, self.k, rows, self.rank() * rows, spec.qk_dim, 0, self.key_dim())
        return self._load_blocks(tile, part, step)

    def key_dim(self) -> Value:
        return self.params.scheduler.key_dim if self.spec.serves else 0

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
                part = Part(
                    self.params.v,
                    self.v,
                    self.spec.block_keys,
                    0,
                    channels,
                    self.rank() * channels,
                    self.params.value_dim,
                )
                step = self._load_blocks(tile, part, step)
            number += 1
            tile = self.receive(number)
        if const_expr(self.spec.gathers):
            asm("cp.async.wait_all;")

    def _load_queries(self, tile: Tile, number: Value) -> None:
        spec, q = self.spec, self.params.q
        slabs = [self.slab_of(tile, slab) for slab in range(spec.slabs)]
        corners = [q.corner(slab.batch, slab.token, slab.used, slab.head) for slab in slabs]
        # A slab without a spare stage is loaded at the last moment, so save it the trip to DRAM.
        for corner in corners[spec.q_stages - spec.slabs :]:
            transfers.prefetch(q, corner, spec.qk_dim)
        for slab, corner in enumerate(corners):
            transfers.load(q, corner, spec.qk_dim, self.q, number * spec.slabs + slab)

    def _load_blocks(self, tile: Tile, part: Part, step: Value) -> Value:
        if self.spec.serves:
            return PagedLoader(self.spec, self.params.scheduler.pages, tile, part).run(step)
        return self._load_whole_blocks(tile, part, step)

    @cute.jit
    def _load_whole_blocks(self, tile: Tile, part: Part, step: Value) -> Value:
        for block in cutlass.range(tile.blocks.last, tile.blocks.first - 1, -1, unroll=1):
            start = block * self.spec.block_keys + part.first_key
            count = clamp(tile.key_count - start, 0, part.source.tokens)
            corner = part.source.corner(
                tile.key_batch, tile.key_offset + start, count, tile.key_head
            )
            transfers.load(part.source, corner, part.channels, part.ring, step, part.first_channel)
            step += 1
        return step
