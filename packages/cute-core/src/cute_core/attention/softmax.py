"""Online softmax over score tiles. It touches neither the output nor a barrier.

A row's reference need not be its largest score, only near it. It moves when a score passes it by
`HEADROOM`, so most blocks need no exchange between lanes and no rescaling of the output. Each row
decides for itself: its bits do not depend on the rows beside it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, const_expr, cute

from ..device.score_tile import ScoreTile
from ..fast_math import (
    LOG2_E,
    WARP_SIZE,
    exp2,
    exp2_pair_by_polynomial,
    log2,
    select,
    warp_max,
    warp_sum,
)
from ..ptx import Value
from ..record import Record, Static
from .lse import Lse, rounded_product

#: In log2 units; weights stay under 2**HEADROOM, which any 16-bit type holds.
HEADROOM = 8.0
#: Folding the subtraction into the scaling FMA rounds `reference * scale`. Past this size the
#: rounding would show, and in the end overflow, so the reference is subtracted first.
FOLD_LIMIT = 1024.0
#: In log2 units: a reference that `follows` moves down to a block that lies this far below it, but
#: no further than that below its own highest value, where nothing matters any more.
_SLACK, _DEPTH = 4.0, 32.0
#: Linear weights between these sizes are scaled to their type's range.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100
_CHAINS = 2

Row = tuple[Value, ...]


def _fold(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce in interleaved chains, which keeps a lone warp's pipeline full."""
    return reduce(combine, (reduce(combine, values[i::_CHAINS]) for i in range(_CHAINS)))


def _any_lane(flags: Sequence[Value]) -> Value:
    return Boolean(cute.arch.vote_any_sync(reduce(operator.or_, flags)))


class Rescale(Record):
    """What the output so far must be multiplied by, per row."""

    needed: bool  # the same in the whole warp
    factors: tuple[float, ...]


class Arithmetic(NamedTuple):
    """How the weights are computed; the first two options need Blackwell."""

    packed: bool = False  # two float32 operations in one instruction
    by_polynomial: frozenset[int] = frozenset()  # indices in a row whose pairs avoid the exp unit
    offset: float = 0.0  # log2 of the reference's own weight
    headroom: float = HEADROOM
    follows: bool = False  # the reference also moves down, to a block that lies far below it
    linear: bool = False  # the scores are the weights; a reference is then the log2 of a size

    def for_p_dtype(self, dtype: str, linear: bool = False) -> "Arithmetic":
        """A weight that rounds to zero is lost, and many such can outweigh the largest.

        So fp16 weights are raised to the top of their range. That of e4m3, 2**-9 to 448, is too
        short even then, so its reference follows the blocks.
        """
        if dtype == "float8_e4m3fn":
            return self._replace(offset=5.0, headroom=3.75, follows=True, linear=linear)
        return self._replace(offset=7.0 if dtype == "float16" else 0.0, linear=linear)


class Shifted(Record):
    """Scores, and per row what is left to subtract from them once they are scaled."""

    scores: ScoreTile
    shifts: tuple[float, ...]


class Softmax(Record):
    """A block takes `advance`, or `start` if it is the first, then `weigh`, whole or in pieces."""

    references: tuple[float, ...]  # per row, an unscaled score; -inf until it has seen a key
    sums: tuple[float, ...]  # of this thread's weights only
    scale: float  # times log2(e); positive
    sharers: Static[int]
    arithmetic: Static[Arithmetic] = Arithmetic()
    tops: tuple[float, ...] | None = (
        None  # per row, the highest reference yet, if the reference `follows`
    )

    @classmethod
    def empty(cls, rows: int, scale: Value, sharers: int, arithmetic: Arithmetic) -> "Softmax":
        """The state before any key; with it, `advance` also serves for the first block."""
        unseen = (Float32(-math.inf),) * rows
        tops = unseen if arithmetic.follows else None
        return cls(unseen, (Float32(0.0),) * rows, scale, sharers, arithmetic, tops)

    @classmethod
    def start(
        cls, scores: ScoreTile, scale: Value, arithmetic: Arithmetic
    ) -> tuple["Softmax", Shifted]:
        softmax = cls.empty(len(scores.values), scale, scores.sharers, arithmetic)
        references = tuple(softmax._row_peaks(softmax.peaks(scores)))
        softmax = softmax.replace(references=references, tops=softmax.tops and references)
        return softmax, softmax._shift(scores)

    def advance(self, scores: ScoreTile) -> tuple["Softmax", Shifted, Rescale]:
        """Move the references that this block outgrows."""
        return self.advance_to(scores, self.peaks(scores))

    def peaks(self, scores: ScoreTile) -> list[Value]:
        """Of the thread's own part of each row."""
        if not self.arithmetic.linear:
            return [_fold(cute.arch.fmax, row) for row in scores.values]
        sizes = (_fold(cute.arch.fmax, list(map(cute.math.abs, row))) for row in scores.values)
        return [select(size > 0.0, _exponent(size), -math.inf) for size in sizes]

    @cute.jit
    def advance_to(
        self, scores: ScoreTile, peaks: list[Value]
    ) -> tuple["Softmax", Shifted, Rescale]:
        """`advance` for warps that share rows, and so must agree on their `peaks`."""
        softmax, shifted = self, Shifted(scores, self._folded())
        factors = tuple([Float32(1.0) for peak in peaks])
        needed = self._any_sharer(self._too_large() + self._risen(peaks))
        if const_expr(self.arithmetic.follows):
            needed |= self._any_whole_row(self._fallen(peaks))
        if needed:
            softmax, factors = softmax._moved(peaks)
            shifted = softmax._shift(scores)
        return softmax, shifted, Rescale(needed, factors)

    def weigh(self, shifted: Shifted, piece: range | None = None) -> tuple["Softmax", ScoreTile]:
        """The weights of all of each row or of a piece, and the state with them in its sums."""
        scores, piece = shifted.scores, piece or range(len(shifted.scores.values[0]))
        weigh_row = self._packed_row if self.arithmetic.packed else self._row
        weigh_row = _linear_row if self.arithmetic.linear else weigh_row
        rows = zip(scores.values, self._lowered(shifted.shifts), self.sums, strict=True)
        weights, sums = zip(*(weigh_row(row, piece, -s, t) for row, s, t in rows), strict=True)
        return self.replace(sums=sums), scores.replace(values=weights)

    def finish(self) -> tuple[list[Value], list[Lse]]:
        """Per row, the factor that normalises the output (0 if it saw no key), and the LSE.

        For `linear` weights, the factor only undoes their scaling, and the LSE is 0 or -inf.
        """
        if self.arithmetic.linear:
            factors = [exp2(shift) for shift in self._lowered(self.references)]
            return factors, [Lse(select(x == -math.inf, x, 0.0)) for x in self.references]
        sums = [warp_sum(total, self.sharers) for total in self.sums]
        inverses = [select(total == 0.0, 0.0, cute.arch.rcp_approx(total)) for total in sums]
        # In log2 units, a score that is nearly the lowest float would overflow.
        logs = zip(self.references, self._lowered(tuple(map(log2, sums))), strict=True)
        natural = self.scale * (1 / LOG2_E)
        return inverses, [Lse.of(rounded_product(top, natural), log) for top, log in logs]

    def _any_sharer(self, flags: Sequence[Value]) -> Value:
        """The same in all threads that share a row."""
        return _any_lane(flags)

    def _any_whole_row(self, flags: Sequence[Value]) -> Value:
        """Whether all the sharers of any of the warp's rows raise its flag. Votes beat shuffles."""
        lanes = (Int32(cute.arch.vote_ballot_sync(flag)) for flag in flags)
        lowest = (2**WARP_SIZE - 1) // (2**self.sharers - 1)
        lower = lowest * (2 ** (self.sharers - 1) - 1)
        # If all of a row's lower lanes are set, adding one carries into its highest.
        whole = lanes if not lower else (((x & lower) + lowest) & x & ~lower for x in lanes)
        return reduce(operator.or_, whole) != 0

    def _row_peaks(self, peaks: Sequence[Value]) -> list[Value]:
        return [warp_max(peak, self.sharers) for peak in peaks]

    def _lowered(self, shifts: Row) -> Row:
        offset = self.arithmetic.offset
        return tuple(shift - offset for shift in shifts) if offset else shifts

    def _folded(self) -> tuple[Value, ...]:
        return tuple(reference * self.scale for reference in self.references)

    def _too_large(self) -> list[Value]:
        return [cute.math.abs(shift) > FOLD_LIMIT for shift in self._folded()]

    def _unscaled(self, distance: float) -> Value:
        return distance * cute.arch.rcp_approx(self.scale)

    def _risen(self, peaks: Sequence[Value]) -> list[Value]:
        """The limits are ready before the peaks are, so these wait for one comparison only."""
        capacity = self._unscaled(self.arithmetic.headroom)
        return [
            x > reference + capacity for x, reference in zip(peaks, self.references, strict=True)
        ]

    def _floors(self) -> list[Value]:
        return [top - self._unscaled(_DEPTH) for top in self.tops or ()]

    def _fallen(self, peaks: Sequence[Value]) -> list[Value]:
        limits = (reference - self._unscaled(_SLACK) for reference in self.references)
        rows = zip(peaks, limits, self._floors(), strict=True)
        return [(floor < limit) & (peak < limit) for peak, limit, floor in rows]

    def _moved(self, peaks: Sequence[Value]) -> tuple["Softmax", tuple[Value, ...]]:
        peaks = self._row_peaks(peaks)
        moving = self._risen(peaks)
        if self.arithmetic.follows:
            # A wholly masked block must change nothing, or bits would depend on a row's tile.
            each = zip(moving, self._fallen(peaks), peaks, strict=True)
            moving = [up | down & (peak > -math.inf) for up, down, peak in each]
            peaks = list(map(cute.arch.fmax, peaks, self._floors()))
        rows = list(zip(moving, self.references, peaks, strict=True))
        references = tuple(select(moves, new, old) for moves, old, new in rows)
        factors = tuple(
            select(moves, exp2((old - new) * self.scale), 1.0) for moves, old, new in rows
        )
        sums = tuple(map(operator.mul, self.sums, factors))
        tops = self.tops and tuple(map(cute.arch.fmax, self.tops, references))
        return self.replace(references=references, sums=sums, tops=tops), factors

    @cute.jit
    def _shift(self, scores: ScoreTile) -> Shifted:
        shifted, large = Shifted(scores, self._folded()), self._too_large()
        if _any_lane(large):
            shifted = self._subtracted(scores, large)
        return shifted

    def _subtracted(self, scores: ScoreTile, large: list[Value]) -> Shifted:
        rows = list(zip(large, self.references, self._folded(), strict=True))
        first = [select(is_large & (ref > -math.inf), ref, 0.0) for is_large, ref, _ in rows]
        shifts = tuple(select(is_large, 0.0, shift) for is_large, _, shift in rows)
        return Shifted(scores.map(lambda score, row, _: score - first[row]), shifts)

    def _row(self, scores: Row, piece: range, addend: Value, total: Value) -> tuple[Row, Value]:
        weights = tuple(exp2(cute.math.fma(scores[i], self.scale, addend)) for i in piece)
        return weights, _fold(operator.add, (total, *weights))

    def _packed_row(
        self, scores: Row, piece: range, addend: Value, total: Value
    ) -> tuple[Row, Value]:
        pairs = []
        for i in piece[::2]:
            x = cute.arch.fma_packed_f32x2(scores[i : i + 2], (self.scale,) * 2, (addend,) * 2)
            polynomial = i in self.arithmetic.by_polynomial
            pairs.append(exp2_pair_by_polynomial(x) if polynomial else tuple(map(exp2, x)))
        low, high = reduce(cute.arch.add_packed_f32x2, pairs)
        return sum(pairs, ()), total + (low + high)


def _exponent(size: Value) -> Value:
    """Its log2, rounded up. Scaling by a power of two is exact, so a weight of 1 stays exact."""
    bits = cute.arch.fmin(cute.arch.fmax(size, _SMALLEST), _LARGEST).bitcast(Int32)
    return Float32(((bits + ((1 << 23) - 1)) >> 23) - 127)


def _linear_row(scores: Row, piece: range, addend: Value, total: Value) -> tuple[Row, Value]:
    factor = exp2(addend)
    return tuple(scores[i] * factor for i in piece), total
