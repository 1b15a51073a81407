"""The three loading warps."""

from cutlass import Int32, const_expr, cute

from cute_core.fast_math import clamp
from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.tma import TokenTiles

from ..params import Tile
from .worker import Worker


class Loader(Worker):
    @cute.jit
    def schedule_and_load_keys(self) -> None:
        number, step = Int32(0), Int32(0)
        cursor = self.params.scheduler.first()
        tile = self.params.tile(cursor, self.spec.block_keys)
        self.tiles.send(number, tile)
        while tile.active:
            step = self._load_blocks(tile, self.params.k, self.spec.qk_dim, self.k, step)
            number += 1
            cursor = self.params.scheduler.next(cursor)
            tile = self.params.tile(cursor, self.spec.block_keys)
            self.tiles.send(number, tile)

    @cute.jit
    def load_values(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            step = self._load_blocks(tile, self.params.v, self.spec.v_dim, self.v, step)
            number += 1
            tile = self.receive(number)

    @cute.jit
    def load_queries(self) -> None:
        number = Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            corner = self.params.q.corner(tile.batch, tile.token, tile.used, tile.head)
            if const_expr(self.spec.q_stages == 1 and not self.spec.q_in_registers):
                # The only stage frees up at the last moment, so spare the load the trip to DRAM.
                self.params.q.prefetch(corner, self.spec.qk_dim)
            self.params.q.load(corner, self.spec.qk_dim, self.spec.tile_rows, self.q, number)
            number += 1
            tile = self.receive(number)

    @cute.jit
    def _load_blocks(
        self, tile: Tile, source: TokenTiles, dim: int, ring: Ring, step: Value
    ) -> Value:
        size = self.spec.block_keys
        block = tile.blocks.last
        while block >= tile.blocks.first:
            count = clamp(tile.blocks.end - block * size, 0, size)
            corner = source.corner(
                tile.key_batch, tile.key_offset + block * size, count, tile.key_head
            )
            source.load(corner, dim, size, ring, step)
            block, step = block - 1, step + 1
        return step
