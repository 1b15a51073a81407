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
        """The first row of this warp group, in the tile."""
        return 0 if self.config.value_parts > 1 else (self.warp >> 2) * GROUP_ROWS

    def rows(self) -> list[Value]:
        return fragments.rows_of(self.warp & 3 if self.config.value_parts > 1 else self.warp)

    def is_idle(self, tile: Tile) -> Value:
        return tile.used * self.params.pack.value <= self.first_row()

    def promotion(self) -> Promotion:
        threads = self.config.groups * WARP_GROUP * WARP_SIZE
        return Promotion(shared_start() + self.config.warp_layout.spare, self.thread(), threads)

    def reserve_segment_sum(self) -> Any:
        return SegmentSum.reserve(self.config.own_channels // 2 + 4 * self.config.sums_by_mma)

    def store(
        self, tile_idx: Value, softmax: Softmax, out: Registers, segment_sum: SegmentSum
    ) -> None:
        config = self.config
        tile, missing = self.finished_tile(tile_idx)
        if config.promotion_blocks:
            exists = tile.blocks.last - tile.blocks.first >= config.promotion_blocks
            out = self.promotion().restore(softmax, out, exists & ~self.is_idle(tile))
        softmax, out = self.merge_segments(tile, softmax, out, segment_sum)
        leads = fragments.leads_row() & (self.value_part() == 0)
        rows = zip(self.rows(), *softmax.finish(), strict=True)
        totals = [
            finish_row(self.params, tile, row, x, lse, leads, missing) for row, x, lse in rows
        ]
        factors, wanted = map(list, zip(*totals, strict=True))
        write = self.write_partial_or_final if config.split_kv else self.write
        write(tile, fragments.normalise_rows(out, factors), factors, wanted)

    def merge_segments(
        self, tile: Tile, softmax: Any, out: Registers, segment_sum: SegmentSum
    ) -> tuple[Softmax, Registers]:
        if not self.config.sums_by_mma:
            return segment_sum.merge(softmax, out, tile.segment)
        first, second = softmax.rounded_sum  # they merge like further columns of O
        softmax, out = segment_sum.merge(
            softmax, (*out, first, first, second, second), tile.segment
        )
        return softmax.replace(rounded_sum=out[-4::2]), out[:-4]

    def write(self, tile: Tile, out: Registers, factors: list, wanted: list) -> None:
        params = self.params
        rows = self.rows()
        first = self.value_part() * self.config.own_channels

        def apply_output_hook(row: int, values: Any, channels: Any) -> list[Value]:
            place = self.place(tile, rows[row])
            channels = (first + channels[0], channels[1])
            return emit.output(params.variant, tile.place, place, values, channels, factors[row])

        addresses = [
            params.out.address(tile.batch, tile.token + token, tile.head + head) + Int64(2 * first)
            for token, head in map(params.pack.divide, rows)
        ]
        out = fragments.map_rows(out, apply_output_hook)
        fragments.store_rows(
            out, addresses, wanted, params.value_dim - first, self.config.out_dtype
        )

    def write_partial(self, tile: Tile, out: Registers, wanted: list) -> None:
        skipped = Int64(4 * self.value_part() * self.config.own_channels)
        partial = self.params.scheduler.partial.out
        addresses = [partial.address(0, tile.slot + row, 0) + skipped for row in self.rows()]
        fragments.store_float_rows(out, addresses, wanted)

    @cute.jit
    def write_partial_or_final(self, tile: Tile, out: tuple, factors: list, wanted: list) -> None:
        """Write a partial result to the workspace, or a final one to the output."""
        if tile.slot >= 0:
            self.write_partial(tile, out, wanted)
        else:
            self.write(tile, out, factors, wanted)
