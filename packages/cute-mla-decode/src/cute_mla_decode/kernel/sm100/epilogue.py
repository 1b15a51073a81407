"""A finished output's way from tensor memory to global memory.

A thread holds one row, so its stores would each touch 32 lines. Instead a warp turns 64 bytes of
its rows at a time in the idle buffer of the weights, and four lanes write each row's.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core.device.sm100 import tmem
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, load_global, load_shared, pack_all, store_global, store_shared

from ...params import Tile
from ...sizes import LATENT
from ..rows import Total
from .config import CHUNK_BYTES, ROWS, WIDEST
from .worker import TensorWorker

#: Columns of the output in registers at a time.
PIECE = 32
_WORDS = 16  # of each row, in a turn
_LANES = _WORDS // 4  # that write a row


class Epilogue(TensorWorker):
    def row(self) -> Value:
        return cute.arch.thread_idx()[0] & (ROWS - 1)

    def row_in_tile(self) -> Value:
        return self.rank() * ROWS + self.row()

    def fold(self) -> Value:
        """Which half of each product's columns this warp reaches."""
        return cute.arch.warp_idx() >> 1

    def in_weights(self, row: Value, index: Value) -> Value:
        """The address of a row's 16 bytes number `index`."""
        chunk = self.weights.buffer(0) + (index >> 3) * CHUNK_BYTES
        return chunk + row * ROW_BYTES + (((index ^ row) & 7) << 4)

    def channel(self, column: Value) -> Value:
        if self.config.ctas > 1:  # a fold's columns came from one CTA's values
            return self.fold() * (LATENT // 2) + column
        return column + (column & -(WIDEST // 2)) + self.fold() * (WIDEST // 2)

    @cute.jit
    def store(self, tile: Tile, total: Total) -> None:
        if cute.arch.vote_any_sync(total.address != 0):
            targets = [cute.arch.shuffle_sync(total.address, lane) for lane in self._turned()]
            for column in cutlass.range(0, LATENT // 2, PIECE, unroll=1):
                channel, address = self.channel(column), tmem.own_lanes(self.column("output"))
                values = self._cleared(
                    tmem.load_scaled(address + column, PIECE, total.factor), total
                )
                if tile.earlier >= 0:
                    values = self._with_earlier(values, tile, total, channel)
                if tile.slot >= 0:
                    self._write(values, targets, 4 * channel)
                else:
                    values = self.hooked(
                        tile, self.row_in_tile(), values, (channel, range(PIECE)), total.factor
                    )
                    self._write(pack_all(values, self.config.out_dtype), targets, 2 * channel)

    def _cleared(self, values: list[Value], total: Total) -> list[Value]:
        """Times zero, NaN would have stayed NaN."""
        return [select(total.factor == 0.0, 0.0, value) for value in values]

    def _with_earlier(
        self, values: list[Value], tile: Tile, total: Total, channel: Value
    ) -> list[Value]:
        row = self.row_in_tile()
        start = self.params.partial.out.address(tile.earlier, row, 0) + 4 * channel
        earlier: list[Value] = []
        for i in range(0, PIECE, 4):
            earlier += load_global(start + 4 * i, [Float32(0.0)] * 4, row < tile.used)
        return [value + total.kept * old for value, old in zip(values, earlier, strict=True)]

    def _turned(self) -> list[Value]:
        """The lanes whose rows this one helps to write. Rows four apart use different banks."""
        group = cute.arch.lane_idx() >> 2
        return [first + (group >> 1) + (group & 1) * 4 for first in range(0, WARP_SIZE, 8)]

    def _write(self, words: list[Value], targets: list[Value], offset: Value) -> None:
        first_row, first = self.row() & -WARP_SIZE, self.fold() * _LANES
        index = cute.arch.lane_idx() & (_LANES - 1)
        for start in range(0, len(words), _WORDS):
            for i in range(_LANES):
                store_shared(self.in_weights(self.row(), first + i), words[start + 4 * i :][:4])
            cute.arch.sync_warp()
            for lane, target in zip(self._turned(), targets, strict=True):
                turned = load_shared(self.in_weights(first_row + lane, first + index), [Int32] * 4)
                store_global(target + Int64(offset + 4 * start + 16 * index), turned, target != 0)
            cute.arch.sync_warp()
