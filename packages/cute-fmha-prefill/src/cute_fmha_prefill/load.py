"""The loading warps, on any chip. Key blocks go from last to first."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from cute_core import transfers
from cute_core.fast_math import clamp
from cute_core.pipeline import Ring
from cute_core.ptx import Value, asm
from cute_core.tensors import element_bytes
from cute_core.tma import CHUNK

from .paged import PagedLoader, Part
from .params import Params, Tile
from .spec import PrefillSpec
from .worker import Worker


class Loader(Worker):
    """Each CTA of a pair loads half the keys, and half the channels of the values."""

    wanted: Any  # a ring, if it `schedules_apart`: a tile's keys are nearly all on their way

    @classmethod
    def of(cls: Any, spec: PrefillSpec, params: Params, rings: dict[str, Ring]) -> Any:
        k, v = (rings.get(f"raw_{name}", rings[name]) for name in ("k", "v"))
        missing, wanted = rings["missing"], rings.pop("wanted", None)
        return cls(spec, params, rings["tiles"], rings["q"], k, v, missing, wanted)

    @cute.jit
    def announce(self, tile: Tile, number: Value, step: Value) -> tuple[Value, Value]:
        """Send a tile to the other roles and load its keys. Returns both counts afterwards."""
        while tile.active:
            tile, rest = self.send_segment(tile, number)
            if const_expr(not self.spec.schedules_apart):
                step = self.load_keys(tile, step)
            number, tile = number + 1, rest
        return number, step

    def send_segment(self, tile: Tile, number: Value) -> tuple[Tile, Tile]:
        """Returns the tile's first segment, which it has sent, and the rest, if that is active."""
        rest = tile.replace(active=False)
        if self.spec.segment_blocks:
            tile, rest = tile.next_segment(self.spec.segment_blocks)
        self.tiles.send(number, tile)
        return tile, rest

    def load_keys(self, tile: Tile, step: Value, number: Value = 0) -> Value:
        spec = self.spec
        rows = spec.block_keys // spec.ctas
        dim = self.params.scheduler.key_dim if spec.serves else 0
        part = self._part(self.params.k, self.k, rows, spec.qk_dim, dim)
        part = part.replace(first_key=self.rank() * rows)
        return self._load_blocks(tile, part, step, self.wanted, number)[0]

    def load_values(self, tile: Tile, step: Value) -> tuple[Value, Value]:
        """Returns the next step, and whether this lane met a page outside the cache."""
        spec, params = self.spec, self.params
        part = self._part(
            params.v, self.v, spec.block_keys, spec.v_dim // spec.ctas, params.value_dim
        )
        return self._load_blocks(
            tile, part.replace(first_channel=self.rank() * part.channels), step
        )

    def _part(self, source: Any, ring: Ring, rows: int, dim: int, own_dim: Value) -> Part:
        """A chunk that will be widened lands where the first of its two results will lie."""
        spec, size = self.spec, element_bytes(self.spec.kv_dtype)
        chunk_bytes = ring.place.stage_bytes // -(-spec.channels(dim) // CHUNK) * (1 + spec.widens)
        return Part(source, ring, rows, 0, dim * size // 2, 0, own_dim * size, chunk_bytes)

    @cute.jit
    def follow(self, queries: bool = False, keys: bool = False, values: bool = False) -> None:
        """Load those parts of the tiles that another warp announces; not keys and values both."""
        if const_expr(queries):
            transfers.clear_spare_rows(self.params.q, self.spec.slab_rows, self.q)
        number, step, missing = Int32(0), Int32(0), Boolean(False)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            if const_expr(queries):
                self._load_queries(tile, number)
            if const_expr(keys):
                step = self.load_keys(tile, step, number)
            if const_expr(values):
                step, found = self.load_values(tile, step)
                # Here, as the scheduling warp has no time for it.
                missing = self.params.overflows(tile) | found | missing & (tile.segment > 1)
                self.missing.send_flag(number, missing)
            number += 1
            tile = self.receive(number)
        if const_expr(self.spec.gathers):
            asm("cp.async.wait_all;")

    def _load_queries(self, tile: Tile, number: Value) -> None:
        spec, q, channels = self.spec, self.params.q, self.spec.channels(self.spec.qk_dim)
        slabs = [self.slab_of(tile, slab) for slab in range(spec.slabs)]
        corners = [q.corner(slab.batch, slab.token, slab.used, slab.head) for slab in slabs]
        # A slab without a spare stage is loaded at the last moment, so save it the trip to DRAM.
        for corner in corners[spec.q_stages - spec.slabs :]:
            transfers.prefetch(q, corner, channels)
        for slab, corner in enumerate(corners):
            transfers.load(q, corner, channels, self.q, number * spec.slabs + slab)

    def _load_blocks(
        self, tile: Tile, part: Part, step: Value, wanted: Ring | None = None, number: Value = 0
    ) -> tuple[Value, Value]:
        if self.spec.serves:
            loader = PagedLoader(self.spec, self.params.scheduler.pages, tile, part)
            return loader.run(step, wanted, number)
        return self._load_whole_blocks(tile, part, step), False

    @cute.jit
    def _load_whole_blocks(self, tile: Tile, part: Part, step: Value) -> Value:
        for block in cutlass.range(tile.blocks.last, tile.blocks.first - 1, -1, unroll=1):
            start = block * self.spec.block_keys + part.first_key
            count = clamp(tile.key_count - start, 0, part.source.tokens)
            corner = part.source.corner(
                tile.key_batch, tile.key_offset + start, count, tile.key_head
            )
            transfers.load(
                part.source,
                corner,
                part.channels,
                part.ring,
                step,
                part.first_channel,
                part.chunk_bytes,
            )
            step += 1
        return step
