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
        """And find the tiles: the rings hold this warp back until the next one is nearly due."""
        number, count = Int32(0), Int32(0)
        cursor = self.take(START)
        while cursor.active:
            tile = self.tile(cursor)
            self.tiles.send(number, tile)
            step = tile.first_step()
            while step.head < tile.end_head:
                self.load_step(tile, step, count)
                step, count = tile.after(step), count + 1
            number, cursor = number + 1, self.take(cursor)
        self.tiles.send(number, self.tile(cursor).replace(active=False))
        asm("cp.async.wait_all;")

    @cute.jit
    def take(self, cursor: Cursor) -> Cursor:
        """Even a CTA's first tile is drawn, so whichever tile it may wait for has been started."""
        index = draw(self.params.scratch.counters)
        if self.params.keys.is_ragged:
            cursor = self.params.ragged_order.locate(index, cursor)
        else:
            cursor = self.params.dense_order.locate(index, cursor)
        return cursor

    def tile(self, cursor: Cursor) -> Tile:
        sizes = self.config.tile_n, self.config.tile_m
        return self.params.tile(cursor.tile, cursor.covered, *sizes)

    def load_step(self, tile: Tile, step: Step, count: Value) -> None:
        config, params, queries = self.config, self.params, tile.queries
        first = step.block * config.tile_m
        used = minimum(queries.length - first, config.tile_m)
        at = queries.batch, queries.offset + first, used, step.head
        transfers.load(params.q, params.q.corner(*at), config.qk_dim, self.q, count)
        self.load_statistics(step.head, tile.row + first, used, count)
        corner = params.grad_out.corner(*at)
        transfers.load(params.grad_out, corner, config.v_dim, self.grad_out, count)

    def load_statistics(self, head: Value, row: Value, used: Value, count: Value) -> None:
        """Rows start anywhere, which a bulk copy cannot. Those past the end get zeros."""
        size, start = self.config.tile_m, self.params.scratch.statistics_at(head, row)
        for first in range(0, 2 * size, WARP_SIZE):
            index = first + cute.arch.lane_idx()
            exists = index >> 1 < used
            target = self.statistics.buffer(count) + 4 * ((index & 1) * size + (index >> 1))
            source = start + select(exists, 4 * index, 0)
            asm(
                "cp.async.ca.shared.global [$0], [$1], 4, $2;", target, source, select(exists, 4, 0)
            )
        self.statistics.publish_copies(count)

    @cute.jit
    def load_keys(self) -> None:
        number = Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            self.load_tile(tile, number)
            number += 1
            tile = self.receive(number)

    def load_tile(self, tile: Tile, number: Value) -> None:
        config, params, keys = self.config, self.params, tile.keys
        used = select(tile.end_head > tile.head, clamp(keys.length - tile.key, 0, config.tile_n), 0)
        at = keys.batch, keys.offset + tile.key, used, tile.key_head
        sides = (params.v, self.v), (params.k, self.k)  # the values are free first
        widths = [
            pipeline.place.stage_bytes // tile_bytes(config.tile_n, 1) * CHUNK
            for _, pipeline in sides
        ]
        # Without a spare stage they are loaded at the last moment, so save them the trip to DRAM.
        for (tiles, _), width in zip(sides, widths, strict=True) if config.kv_stages == 1 else ():
            transfers.prefetch(tiles, tiles.corner(*at), width)
        for (tiles, pipeline), width in zip(sides, widths, strict=True):
            transfers.load(tiles, tiles.corner(*at), width, pipeline, number)
