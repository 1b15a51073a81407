"""The two loading warps, on any chip."""

from cutlass import Int32, cute

from cute_core.device import transfers
from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.fast_math import WARP_SIZE, clamp, minimum, select
from cute_core.ptx import Value, asm
from cute_schedulers import Cursor
from cute_schedulers.tickets import draw
from cute_schedulers.tiles import START

from ..params import Step, Tile
from .worker import Worker


class Loader(Worker):
    @cute.jit
    def load_queries(self) -> None:
        """Find the tiles, and load each step's Q, dO and statistics.

        The pipelines hold this warp back until the next tile is nearly due.
        """
        tile_idx = Int32(0)
        step_idx = Int32(0)
        cursor = self.take(START)
        while cursor.active:
            tile = self.tile(cursor)
            self.tiles.send(tile_idx, tile)
            step = tile.first_step()
            while step.head < tile.end_head:
                self.load_step(tile, step, step_idx)
                step = tile.after(step)
                step_idx += 1
            tile_idx += 1
            cursor = self.take(cursor)
        self.tiles.send(tile_idx, self.tile(cursor).replace(active=False))
        asm("cp.async.wait_all;")

    @cute.jit
    def take(self, cursor: Cursor) -> Cursor:
        """Draw a tile from the counter.

        Even a CTA's first tile is drawn, so any tile that it may wait for has been started.
        """
        index = draw(self.params.scratch.counters)
        if self.params.keys.is_ragged:
            cursor = self.params.ragged_order.locate(index, cursor)
        else:
            cursor = self.params.dense_order.locate(index, cursor)
        return cursor

    def tile(self, cursor: Cursor) -> Tile:
        sizes = self.config.tile_n, self.config.tile_m
        return self.params.tile(cursor.tile, cursor.covered, *sizes)

    def load_step(self, tile: Tile, step: Step, step_idx: Value) -> None:
        config = self.config
        params = self.params
        queries = tile.queries
        first = step.block * config.tile_m
        used = minimum(queries.length - first, config.tile_m)
        at = queries.batch, queries.offset + first, used, step.head
        transfers.load(params.q, params.q.corner(*at), config.qk_dim, self.q, step_idx)
        self.load_statistics(step.head, tile.row + first, used, step_idx)
        corner = params.grad_out.corner(*at)
        transfers.load(params.grad_out, corner, config.v_dim, self.grad_out, step_idx)

    def load_statistics(self, head: Value, row: Value, used: Value, step_idx: Value) -> None:
        """Load LSE and delta by `cp.async`, as they are unaligned. Rows past the end get 0."""
        size = self.config.tile_m
        start = self.params.scratch.statistics_at(head, row)
        for first in range(0, 2 * size, WARP_SIZE):
            index = first + cute.arch.lane_idx()
            exists = index >> 1 < used
            target = self.statistics.buffer(step_idx) + 4 * ((index & 1) * size + (index >> 1))
            source = start + select(exists, 4 * index, 0)
            asm(
                "cp.async.ca.shared.global [$0], [$1], 4, $2;", target, source, select(exists, 4, 0)
            )
        self.statistics.publish_copies(step_idx)

    @cute.jit
    def load_keys(self) -> None:
        tile_idx = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            self.load_tile(tile, tile_idx)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def load_tile(self, tile: Tile, tile_idx: Value) -> None:
        config = self.config
        params = self.params
        keys = tile.keys
        used = select(tile.end_head > tile.head, clamp(keys.length - tile.key, 0, config.tile_n), 0)
        at = keys.batch, keys.offset + tile.key, used, tile.key_head
        sides = (params.v, self.v), (params.k, self.k)  # the values are free first
        widths = [
            pipeline.place.stage_bytes // tile_bytes(config.tile_n, 1) * CHUNK
            for _, pipeline in sides
        ]
        # Without a spare stage they are loaded at the last moment, so prefetch them into L2.
        for (tiles, _), width in zip(sides, widths, strict=True) if config.kv_stages == 1 else ():
            transfers.prefetch(tiles, tiles.corner(*at), width)
        for (tiles, pipeline), width in zip(sides, widths, strict=True):
            transfers.load(tiles, tiles.corner(*at), width, pipeline, tile_idx)
