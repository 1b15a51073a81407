"""The compute warp groups of a batch-invariant kernel: the usual loop, with another epilogue."""

from typing import Any

from cutlass import Boolean, cute

from cute_core.attention.invariant.fold import add_earlier, without_negative_zeros
from cute_core.attention.invariant.kept import Kept
from cute_core.attention.lse import rounded_product
from cute_core.attention.softmax import Softmax
from cute_core.attention.variants.program import parse
from cute_core.device.sm90 import fragments
from cute_core.ptx import Value

from ...params import Tile
from ..invariant import RowFactors, fold_row
from .compute import Compute
from .epilogue import Registers

_DENOMINATOR_FLOATS = 4  # kept for each of the thread's two rows, after O
_AT_ONCE = 32  # kept floats in registers at a time


class InvariantCompute(Compute):
    def reserve_segment_sum(self) -> Kept:
        return Kept.reserve("kept", self.config.own_channels // 2 + 2 * _DENOMINATOR_FLOATS)

    def store(self, tile_idx: Value, softmax: Softmax, out: Registers, segment_sum: Any) -> None:
        tile, missing = self.finished_tile(tile_idx)
        leads = fragments.leads_row() & (self.value_part() == 0)
        factors = tuple(
            fold_row(
                self.params,
                tile,
                row,
                inverse,
                lse,
                kept=segment_sum.moved(len(out) + i * _DENOMINATOR_FLOATS),
                writes=leads,
                missing=missing,
            )
            for i, (row, inverse, lse) in enumerate(
                zip(self.rows(), *softmax.finish(), strict=True)
            )
        )
        wanted = [self.params.pack.divide(row)[0] < tile.capacity for row in self.rows()]
        self.write_segment(tile, out, factors, wanted, segment_sum)

    @cute.jit
    def write_segment(
        self, tile: Tile, out: tuple, factors: tuple, wanted: list, kept: Kept
    ) -> None:
        if tile.slot >= 0:
            self.write_partial(tile, out, wanted)
        else:
            total = self.folded(tile, out, factors, kept)
            if ~Boolean(tile.is_kept):
                self.write(tile, self.closed(total, factors), [x.closing for x in factors], wanted)

    def folded(
        self, tile: Tile, out: Registers, factors: tuple[RowFactors, ...], kept: Kept
    ) -> Registers:
        """O folded into the earlier segments. Threads without rows spare the memory."""
        is_used = self.params.pack.divide(self.rows()[0])[0] < tile.used
        own = fragments.normalise_rows(out, [x.own for x in factors])
        total: list[Value] = []
        for first in range(0, len(out), _AT_ONCE):
            part = kept.moved(first)
            earlier = part.load(min(_AT_ONCE, len(out) - first), is_used & (tile.segment > 1))
            total += [
                add_earlier(own[i], x, factors[fragments.row_of(i)].earlier)
                for i, x in enumerate(earlier, first)
            ]
            part.store(total[first:], is_used & tile.is_kept)
        return tuple(total)

    def closed(self, total: Registers, factors: tuple[RowFactors, ...]) -> Registers:
        if parse(self.config.variant).changes_merging:
            closing = [factors[fragments.row_of(i)].closing for i in range(len(total))]
            total = tuple(map(rounded_product, total, closing))
        return tuple(without_negative_zeros(total))
