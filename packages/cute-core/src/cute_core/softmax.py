"""Online softmax over score tiles. It touches neither the output nor a barrier.

A row's reference need not be its largest score, only near it. It moves when a score passes it by
`HEADROOM`, so most blocks need no exchange between lanes and no rescaling of the output. Each row
decides for itself: its bits do not depend on the rows beside it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from cutlass import Boolean, Float32, cute

from .fast_math import LOG2_E, exp2, log2, select, warp_max, warp_sum
from .ptx import Value
from .record import Record, Static
from .scores import ScoreTile

#: In log2 units; weights stay under 2**HEADROOM, which any 16-bit type holds.
HEADROOM = 8.0
#: Folding the subtraction into the scaling FMA rounds `reference * scale`. Past this size the
#: rounding would show, and in the end overflow, so the reference is subtracted first.
FOLD_LIMIT = 1024.0
_CHAINS = 2


def _fold(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce in interleaved chains, which keeps a lone warp's pipeline full."""
    return reduce(combine, (reduce(combine, values[i::_CHAINS]) for i in range(_CHAINS)))


def _any_lane(flags: Sequence[Value]) -> Value:
    return Boolean(cute.arch.vote_any_sync(reduce(operator.or_, flags)))


class Rescale(Record):
    """What the output so far must be multiplied by, per row."""

    needed: bool  # the same in the whole warp
    factors: tuple[float, ...]


class Softmax(Record):
    references: tuple[float, ...]  # per row, an unscaled score; -inf until it has seen a key
    sums: tuple[float, ...]  # of this thread's weights only
    scale: float  # times log2(e); positive
    sharers: Static[int]

    @classmethod
    def start(cls, scores: ScoreTile, scale: Value) -> tuple["Softmax", ScoreTile]:
        """The state after a tile's first block, and that block's weights."""
        references = tuple(warp_max(peak, scores.sharers) for peak in _peaks(scores))
        softmax = cls(references, (), scale, scores.sharers)
        weights = softmax._weights(*softmax._shift(scores))
        sums = tuple(_fold(operator.add, row) for row in weights.values)
        return softmax.replace(sums=sums), weights

    @cute.jit
    def update(self, scores: ScoreTile) -> tuple["Softmax", ScoreTile, Rescale]:
        """The state after one more block, that block's weights, and the output's rescaling."""
        peaks, shifts, softmax = _peaks(scores), self._folded(), self
        factors = tuple([Float32(1.0) for peak in peaks])
        needed = _any_lane(self._outgrown(peaks) + self._too_large())
        if needed:
            softmax, factors = self._moved(peaks)
            scores, shifts = softmax._shift(scores)
        weights = softmax._weights(scores, shifts)
        return softmax._added(weights), weights, Rescale(needed, factors)

    def finish(self) -> tuple[list[Value], list[Value]]:
        """Per row, the factor that normalises the output (0 if it saw no key), and the LSE."""
        sums = [warp_sum(total, self.sharers) for total in self.sums]
        inverses = [select(total == 0.0, 0.0, cute.arch.rcp_approx(total)) for total in sums]
        logs = zip(self._folded(), sums, strict=True)
        return inverses, [(shift + log2(total)) * (1 / LOG2_E) for shift, total in logs]

    def _folded(self) -> tuple[Value, ...]:
        return tuple(reference * self.scale for reference in self.references)

    def _too_large(self) -> list[Value]:
        return [cute.math.abs(shift) > FOLD_LIMIT for shift in self._folded()]

    def _outgrown(self, peaks: Sequence[Value]) -> list[Value]:
        pairs = zip(peaks, self.references, strict=True)
        return [(peak - reference) * self.scale > HEADROOM for peak, reference in pairs]

    def _moved(self, peaks: Sequence[Value]) -> tuple["Softmax", tuple[Value, ...]]:
        peaks = [warp_max(peak, self.sharers) for peak in peaks]
        rows = list(zip(self._outgrown(peaks), self.references, peaks, strict=True))
        references = tuple(select(moves, new, old) for moves, old, new in rows)
        factors = tuple(
            select(moves, exp2((old - new) * self.scale), 1.0) for moves, old, new in rows
        )
        sums = tuple(map(operator.mul, self.sums, factors))
        return self.replace(references=references, sums=sums), factors

    @cute.jit
    def _shift(self, scores: ScoreTile) -> tuple[ScoreTile, Any]:
        """Scores, and what is left to subtract from them once they are scaled."""
        shifts, large = self._folded(), self._too_large()
        if _any_lane(large):
            scores, shifts = self._subtracted(scores, large)
        return scores, shifts

    def _subtracted(self, scores: ScoreTile, large: list[Value]) -> tuple[ScoreTile, Any]:
        rows = list(zip(large, self.references, self._folded(), strict=True))
        first = [select(is_large & (ref > -math.inf), ref, 0.0) for is_large, ref, _ in rows]
        shifts = tuple(select(is_large, 0.0, shift) for is_large, _, shift in rows)
        return scores.map(lambda score, row, _: score - first[row]), shifts

    def _weights(self, scores: ScoreTile, shifts: Sequence[Value]) -> ScoreTile:
        negated = [-shift for shift in shifts]
        return scores.map(
            lambda score, row, _: exp2(cute.math.fma(score, self.scale, negated[row]))
        )

    def _added(self, weights: ScoreTile) -> "Softmax":
        rows = zip(self.sums, weights.values, strict=True)
        return self.replace(sums=tuple(_fold(operator.add, (total, *row)) for total, row in rows))


def _peaks(scores: ScoreTile) -> list[Value]:
    return [_fold(cute.arch.fmax, row) for row in scores.values]
