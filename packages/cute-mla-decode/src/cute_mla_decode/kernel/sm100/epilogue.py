"""A finished output's way from tensor memory to global memory.

A thread holds one row, so its stores would each touch 32 cache lines. Instead a warp transposes 64
bytes of its rows at a time through the idle P buffer, and four lanes write each row's.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core.device.sm100 import tmem
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, load_global, load_shared, pack_all, store_global, store_shared

from ...params import Tile
from ..rows import RowOutput
from .config import CHUNK_BYTES, ROWS, WIDEST
from .worker import TensorWorker

#: Columns of the output in registers at a time.
COLUMNS_AT_ONCE = 32
_WORDS = 16  # words of each row that are transposed at a time
_LANES = _WORDS // 4  # lanes that write a row


class Epilogue(TensorWorker):
    def row(self) -> Value:
        return cute.arch.thread_idx()[0] & (ROWS - 1)

    def row_in_tile(self) -> Value:
        return self.rank() * ROWS + self.row()

    def fold(self) -> Value:
        """Which half of each MMA's columns this warp reaches; see `TensorCores`."""
        return cute.arch.warp_idx() >> 1

    def in_p_buffer(self, row: Value, index: Value) -> Value:
        """The address of a row's 16-byte vector number `index`, in the P buffer."""
        chunk = self.p.buffer(0) + (index >> 3) * CHUNK_BYTES
        return chunk + row * ROW_BYTES + (((index ^ row) & 7) << 4)

    def channel(self, column: Value) -> Value:
        if self.config.ctas > 1:  # a fold's columns came from one CTA's values
            return self.fold() * (self.config.latent // 2) + column
        return column + (column & -(WIDEST // 2)) + self.fold() * (WIDEST // 2)

    @cute.jit
    def store(self, tile: Tile, row_output: RowOutput) -> None:
        if cute.arch.vote_any_sync(row_output.address != 0):
            targets = self.targets(row_output)
            for column in cutlass.range(0, self.config.latent // 2, COLUMNS_AT_ONCE, unroll=1):
                values, channel = self.load_output(column, row_output.factor)
                self.store_run(tile, self.row_in_tile(), row_output, targets, values, channel)

    @cute.jit
    def store_run(
        self,
        tile: Tile,
        row: Value,
        row_output: RowOutput,
        targets: list[Value],
        values: list[Value],
        channel: Value,
    ) -> None:
        """Store a row's scaled `values`, from `channel` on."""
        values = self._cleared(values, row_output)
        if tile.earlier >= 0:
            values = self._with_earlier(values, tile, row, row_output, channel)
        if tile.slot >= 0:
            self.write(values, targets, 4 * channel)
        else:
            channels = channel, range(len(values))
            values = self.apply_output_hook(tile, row, values, channels, row_output.factor)
            self.write(pack_all(values, self.config.out_dtype), targets, 2 * channel)

    def load_output(self, column: Value, factor: Value) -> tuple[list[Value], Value]:
        """The thread's part of `COLUMNS_AT_ONCE` columns, times `factor`, and its first channel."""
        address = tmem.own_lanes(self.column("output")) + column
        return tmem.load_scaled(address, COLUMNS_AT_ONCE, factor), self.channel(column)

    def targets(self, row_output: RowOutput) -> list[Value]:
        """The addresses of the rows that this thread helps to write."""
        lanes = self._transposed_lanes()
        return [cute.arch.shuffle_sync(row_output.address, lane) for lane in lanes]

    def _cleared(self, values: list[Value], row_output: RowOutput) -> list[Value]:
        """Zeros for a factor of zero, as 0 * NaN is NaN."""
        return [select(row_output.factor == 0.0, 0.0, value) for value in values]

    def _with_earlier(
        self, values: list[Value], tile: Tile, row: Value, row_output: RowOutput, channel: Value
    ) -> list[Value]:
        start = self.params.partial.out.address(tile.earlier, row, 0) + 4 * channel
        earlier: list[Value] = []
        for i in range(0, len(values), 4):
            earlier += load_global(start + 4 * i, [Float32(0.0)] * 4, row < tile.used)
        return [
            cute.math.fma(old, row_output.earlier_factor, value)
            for value, old in zip(values, earlier, strict=True)
        ]

    def _transposed_lanes(self) -> list[Value]:
        """The lanes whose rows this one helps to write. Rows four apart use different banks."""
        group = cute.arch.lane_idx() >> 2
        return [first + (group >> 1) + (group & 1) * 4 for first in range(0, WARP_SIZE, 8)]

    def write_directly(self, words: list[Value], targets: list[Value], offset: Value) -> None:
        """`write`, where a quad has adjacent channels of a row, so that nothing is transposed."""
        (target,) = targets
        for i in range(0, len(words), 4):
            store_global(target + Int64(offset + 4 * i), words[i : i + 4], target != 0)

    def write(self, words: list[Value], targets: list[Value], offset: Value) -> None:
        first_row = self.row() & -WARP_SIZE
        first = self.fold() * _LANES
        index = cute.arch.lane_idx() & (_LANES - 1)
        for start in range(0, len(words), _WORDS):
            for i in range(_LANES):
                store_shared(self.in_p_buffer(self.row(), first + i), words[start + 4 * i :][:4])
            cute.arch.sync_warp()
            for lane, target in zip(self._transposed_lanes(), targets, strict=True):
                vector = load_shared(self.in_p_buffer(first_row + lane, first + index), [Int32] * 4)
                store_global(target + Int64(offset + 4 * start + 16 * index), vector, target != 0)
            cute.arch.sync_warp()
