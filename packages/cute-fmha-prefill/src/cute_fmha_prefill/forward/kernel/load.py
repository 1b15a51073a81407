"""The loading warps, on any chip. Key blocks go from last to first."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from cute_core.device import transfers
from cute_core.device.pipeline import Pipeline
from cute_core.device.tma import CHUNK
from cute_core.fast_math import clamp
from cute_core.ptx import Value, asm
from cute_core.runtime.tensors import element_bytes

from ..config import ForwardConfig
from ..params import Params, Tile
from .paged import PagedLoader, Part
from .worker import Worker


class Loader(Worker):
    """Each CTA of a pair loads half the keys, and half the channels of the values."""

    wanted: Any  # a ring, if it `schedules_apart`: a tile's keys are nearly all on their way

    @classmethod
    def of(cls: Any, config: ForwardConfig, params: Params, pipelines: dict[str, Pipeline]) -> Any:
        k, v = (pipelines.get(f"raw_{name}", pipelines[name]) for name in ("k", "v"))
        missing, wanted = pipelines["missing"], pipelines.pop("wanted", None)
        return cls(config, params, pipelines["tiles"], pipelines["q"], k, v, missing, wanted)

    @cute.jit
    def announce(self, tile: Tile, number: Value, step: Value) -> tuple[Value, Value]:
        """Send a tile to the other roles and load its keys. Returns both counts afterwards."""
        while tile.active:
            tile, rest = self.send_segment(tile, number)
            if const_expr(not self.config.schedules_apart):
                step = self.load_keys(tile, step)
            number, tile = number + 1, rest
        return number, step

    def send_segment(self, tile: Tile, number: Value) -> tuple[Tile, Tile]:
        """Returns the tile's first segment, which it has sent, and the rest, if that is active."""
        rest = tile.replace(active=False)
        if self.config.segment_blocks:
            tile, rest = tile.next_segment(self.config.segment_blocks)
        self.tiles.send(number, tile)
        return tile, rest

    def load_keys(self, tile: Tile, step: Value, number: Value = 0) -> Value:
        config = self.config
        rows = config.tile_n // config.ctas
        dim = self.params.scheduler.key_dim if config.serves else 0
        part = self._part(self.params.k, self.k, rows, config.qk_dim, dim)
        part = part.replace(first_key=self.rank() * rows)
        return self._load_blocks(tile, part, step, self.wanted, number)[0]

    def load_values(self, tile: Tile, step: Value) -> tuple[Value, Value]:
        """Returns the next step, and whether this lane met a page outside the cache."""
        config, params = self.config, self.params
        part = self._part(
            params.v, self.v, config.tile_n, config.v_dim // config.ctas, params.value_dim
        )
        return self._load_blocks(
            tile, part.replace(first_channel=self.rank() * part.channels), step
        )

    def _part(self, source: Any, pipeline: Pipeline, rows: int, dim: int, own_dim: Value) -> Part:
        """A chunk that will be widened lands where the first of its two results will lie."""
        config, size = self.config, element_bytes(self.config.kv_dtype)
        chunk_bytes = (
            pipeline.place.stage_bytes
            // -(-config.channels(dim) // CHUNK)
            * (1 + config.upconverts)
        )
        return Part(source, pipeline, rows, 0, dim * size // 2, 0, own_dim * size, chunk_bytes)

    @cute.jit
    def follow(self, queries: bool = False, keys: bool = False, values: bool = False) -> None:
        """Load those parts of the tiles that another warp announces; not keys and values both."""
        if const_expr(queries):
            transfers.clear_spare_rows(self.params.q, self.config.tile_m, self.q)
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
        if const_expr(self.config.gathers):
            asm("cp.async.wait_all;")

    def _load_queries(self, tile: Tile, number: Value) -> None:
        config, q, channels = self.config, self.params.q, self.config.channels(self.config.qk_dim)
        q_tiles = [self.q_tile_of(tile, q_tile) for q_tile in range(config.q_tiles)]
        corners = [
            q.corner(q_tile.batch, q_tile.token, q_tile.used, q_tile.head) for q_tile in q_tiles
        ]
        # A slab without a spare stage is loaded at the last moment, so save it the trip to DRAM.
        for corner in corners[config.q_stages - config.q_tiles :]:
            transfers.prefetch(q, corner, channels)
        for q_tile, corner in enumerate(corners):
            transfers.load(q, corner, channels, self.q, number * config.q_tiles + q_tile)

    def _load_blocks(
        self, tile: Tile, part: Part, step: Value, wanted: Pipeline | None = None, number: Value = 0
    ) -> tuple[Value, Value]:
        if self.config.serves:
            loader = PagedLoader(self.config, self.params.scheduler.pages, tile, part)
            return loader.run(step, wanted, number)
        return self._load_whole_blocks(tile, part, step), False

    @cute.jit
    def _load_whole_blocks(self, tile: Tile, part: Part, step: Value) -> Value:
        for block in cutlass.range(tile.blocks.last, tile.blocks.first - 1, -1, unroll=1):
            start = block * self.config.tile_n + part.first_key
            count = clamp(tile.key_count - start, 0, part.source.tokens)
            corner = part.source.corner(
                tile.key_batch, tile.key_offset + start, count, tile.key_head
            )
            transfers.load(
                part.source,
                corner,
                part.channels,
                part.pipeline,
                step,
                part.first_channel,
                part.chunk_bytes,
            )
            step += 1
        return step
