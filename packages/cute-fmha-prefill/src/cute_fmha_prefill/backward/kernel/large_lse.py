"""P for the rare queries whose LSE is large, as when a mask adds -1e9 to their whole row.

Folding such an LSE into the scaling FMA would round away the log of the sum. So a score is rounded
as the forward kernel rounded the row's maximum; then come the LSE and its residual, in turn.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

from cutlass import Boolean, Float32, Int32, cute

from cute_core import Long, Record
from cute_core.attention.lse import rounded_product
from cute_core.device.score_tile import ScoreTile
from cute_core.fast_math import LOG2_E, exp2, minimum, select
from cute_core.ptx import Value, load_global, load_shared

from ..scratch import LARGE_MARK, STATISTICS_BYTES


def load_marks(marks: Value, queries: int) -> tuple[Value, ...]:
    """Four of a step's LSEs in shared memory, as bits. A warp's lanes have them all."""
    return load_shared(marks + 16 * minimum(cute.arch.lane_idx(), queries // 4 - 1), [Int32] * 4)


def any_marked(marks: Sequence[Value]) -> Value:
    return Boolean(cute.arch.vote_any_sync(reduce(minimum, marks) == LARGE_MARK))


class LargeLses(Record):
    """The large LSEs of one step. In its score tiles, a column is a query."""

    marks: int  # the step's LSEs in shared memory
    start: Long  # the step's large LSEs and their residuals, in the scratch
    log2_scale: float

    def centred(self, scores: ScoreTile) -> ScoreTile:
        """Subtract the large LSEs from the unscaled scores; the usual path then does the rest."""
        inverse = cute.arch.rcp_approx(self._scale())
        columns = [
            [select(_is_marked(lse), gap * inverse, score) for score, gap in pairs]
            for lse, pairs in self._columns(scores)
        ]
        return scores.replace(values=tuple(zip(*columns, strict=True)))

    def probabilities(self, scores: ScoreTile) -> ScoreTile:
        """P for all queries, whether their LSE is large or not."""
        columns = [
            [
                exp2(select(_is_marked(lse), gap * LOG2_E, x * self.log2_scale - lse))
                for x, gap in pairs
            ]
            for lse, pairs in self._columns(scores)
        ]
        return scores.replace(values=tuple(zip(*columns, strict=True)))

    def _scale(self) -> Value:
        return self.log2_scale * (1 / LOG2_E)

    def _columns(self, scores: ScoreTile) -> Iterator[tuple[Value, list[tuple[Value, Value]]]]:
        """For each query: its LSE in shared memory, and each (score, score - large LSE)."""
        marks = self.marks + 4 * scores.column
        start = self.start + STATISTICS_BYTES * scores.column
        for i, column in enumerate(zip(*scores.values, strict=True)):
            (lse,) = load_shared(marks + 4 * scores.offset(i), [Float32])
            address = start + STATISTICS_BYTES * scores.offset(i)
            large, residual = load_global(address, [Float32(0.0)] * 2, _is_marked(lse))
            gaps = ((rounded_product(x, self._scale()) - large) - residual for x in column)
            capped = (select(gap > 0.0, 0.0, gap) for gap in gaps)  # P is at most 1
            yield lse, list(zip(column, capped, strict=True))
            cute.arch.sync_warp()  # or the assembler loads all columns at once, and spills


def _is_marked(lse: Value) -> Value:
    return lse.bitcast(Int32) == LARGE_MARK
