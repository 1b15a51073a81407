"""Which part of the output a compute thread holds, and its way to global memory."""

from typing import Any

from cutlass import Int64, cute

from cute_core import Static
from cute_core.attention.sm90.promotion import Promotion
from cute_core.attention.sm90.segments import SegmentSum
from cute_core.attention.softmax import Softmax
from cute_core.attention.variants import emit
from cute_core.device.pipeline import shared_start
from cute_core.device.sm90 import fragments
from cute_core.device.warp_layout import WARP_GROUP
from cute_core.fast_math import WARP_SIZE
from cute_core.ptx import Value

from ...params import Tile
from ..rows import finish_row
from ..worker import Worker
from .config import GROUP_ROWS, ForwardSm90

Registers = tuple[Value, ...]


class Epilogue(Worker):
    config: Static[ForwardSm90]
    warp: int  # among the compute warps

    def thread(self) -> Value:
        return self.warp * WARP_SIZE + cute.arch.lane_idx()

    def value_part(self) -> Value:
        return self.warp >> 2 if self.config.value_parts > 1 else 0

    def first_row(self) -> Value:
        """Of the group."""
        return 0 if self.config.value_parts > 1 else (self.warp >> 2) * GROUP_ROWS

    def rows(self) -> list[Value]:
        return fragments.rows_of(self.warp & 3 if self.config.value_parts > 1 else self.warp)

    def is_idle(self, tile: Tile) -> Value:
        return tile.used * self.params.pack.value <= self.first_row()

    def carry(self) -> Promotion:
        threads = self.config.groups * WARP_GROUP * WARP_SIZE
        return Promotion(shared_start() + self.config.warp_layout.spare, self.thread(), threads)

    def store(self, number: Value, softmax: Softmax, out: Registers, subtotal: SegmentSum) -> None:
        config = self.config
        tile, missing = self.finished_tile(number)
        if config.promotion_blocks:
            exists = tile.blocks.last - tile.blocks.first >= config.promotion_blocks
            out = self.carry().give_back(softmax, out, exists & ~self.is_idle(tile))
        softmax, out = subtotal.merge(softmax, out, tile.segment)
        leads = fragments.leads_row() & (self.value_part() == 0)
        rows = zip(self.rows(), *softmax.finish(), strict=True)
        totals = [
            finish_row(self.params, tile, row, x, lse, leads, missing) for row, x, lse in rows
        ]
        factors, wanted = map(list, zip(*totals, strict=True))
        write = self.write_either if config.serves else self.write
        write(tile, fragments.normalise_rows(out, factors), factors, wanted)

    def write(self, tile: Tile, out: Registers, factors: list, wanted: list) -> None:
        params, rows, first = self.params, self.rows(), self.value_part() * self.config.own_channels

        def hooked(row: int, values: Any, channels: Any) -> list[Value]:
            place, channels = self.place(tile, rows[row]), (first + channels[0], channels[1])
            return emit.output(params.variant, tile.place, place, values, channels, factors[row])

        addresses = [
            params.out.address(tile.batch, tile.token + token, tile.head + head) + Int64(2 * first)
            for token, head in map(params.pack.divide, rows)
        ]
        out = fragments.map_rows(out, hooked)
        fragments.store_rows(
            out, addresses, wanted, params.value_dim - first, self.config.out_dtype
        )

    def write_partial(self, tile: Tile, out: Registers, wanted: list) -> None:
        skipped = Int64(4 * self.value_part() * self.config.own_channels)
        partial = self.params.scheduler.partial.out
        addresses = [partial.address(0, tile.slot + row, 0) + skipped for row in self.rows()]
        fragments.store_float_rows(out, addresses, wanted)

    @cute.jit
    def write_either(self, tile: Tile, out: tuple, factors: list, wanted: list) -> None:
        if tile.slot >= 0:
            self.write_partial(tile, out, wanted)
        else:
            self.write(tile, out, factors, wanted)
