"""The softmax of a swap-AB QK, in which all four warps share every row.

A thread has only two scores of each of up to 16 rows, so work that is done per row is dear. One
thread therefore keeps each `row_max`. The others hold only what to subtract, and meet that thread
in shared memory when a `row_max` moves, and at the end.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from cutlass import Boolean, Float32, Int32, cute

from cute_core import Record
from cute_core.attention.lse import Lse
from cute_core.attention.softmax import Shifted, Softmax
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import transposed
from cute_core.fast_math import exp2, maximum, select
from cute_core.ptx import Value, asm, load_shared, store_shared

from .worker import group_thread, sync_qk_group

_ROW_BYTES = 16  # of an exchange: four floats


def _vote(flag: Value) -> Value:
    """Whether any in the group raises it. It also waits until no MMA reads the rotary chunk."""
    return asm("bar.red.or.pred $0, 1, 128, $1;", Boolean(flag), returns=[Boolean])[0]


class KeptRow(Softmax):
    """The softmax of one row, in the thread that keeps it."""

    def is_unsettled(self) -> Value:
        """Whether it has seen no key, or a `row_max` that no FMA can subtract."""
        return self._too_large()[0]

    def subtrahends(self) -> tuple[Value, Value]:
        """What to subtract from a score before it is scaled, and after."""
        (row_max,), apart = self.row_max, self.is_unsettled()
        (shift,) = self._lowered((select(apart, 0.0, self._folded()[0]),))
        return select(apart & (row_max > -math.inf), row_max, 0.0), shift

    @property
    def exponent_limit(self) -> float:
        return self.arithmetic.rescale_threshold + self.arithmetic.offset

    def outgrows(self, block_max: Value, shift: Value) -> Value:
        return cute.math.fma(block_max, self.scale, -shift) > self.exponent_limit

    def moved_to(self, block_max: Value) -> tuple["KeptRow", Value]:
        softmax, (factor,) = self._moved([block_max])
        return self.replace(row_max=softmax.row_max), factor

    def _risen(self, block_max: Sequence[Value]) -> list[Value]:
        """By the test on which the group votes, or a row's bits would depend on its neighbours."""
        apart, (risen,) = self.is_unsettled(), super()._risen(block_max)
        return [apart & risen | ~apart & self.outgrows(block_max[0], self.subtrahends()[1])]


class GroupSoftmax(Record):
    """For each key block, the whole group calls `update_max`, then `probabilities`."""

    kept: KeptRow  # of row `kept_row`; its `row_sum` is not used
    shifts: tuple[float, ...]  # this and the next are for each of `transposed.rows`
    row_sum: tuple[float, ...]
    exchanges: int  # the address of three, each with `_ROW_BYTES` for a row

    @classmethod
    def empty(cls, kept: KeptRow, rows: int, exchanges: Value) -> "GroupSoftmax":
        zeros = (Float32(0.0),) * (rows // 4)
        return cls(kept, zeros, zeros, exchanges)

    @property
    def rows(self) -> int:
        return 4 * len(self.shifts)

    def kept_row(self) -> tuple[Value, Value]:
        """The thread's row, and whether it is the first of the threads that keep that."""
        return group_thread() & (self.rows - 1), group_thread() < self.rows

    def block_max(self, scores: ScoreTile) -> list[Value]:
        return self.kept.block_max(scores)

    @cute.jit
    def update_max(self, scores: ScoreTile) -> tuple["GroupSoftmax", Shifted, Value]:
        """It also returns the factor that rescales O in the `kept_row`."""
        softmax = self
        factor = Float32(1.0)
        if self._any_must_move(scores):
            softmax, scores, factor = self._moved(scores)
        return softmax, Shifted(scores, softmax.shifts), factor

    def probabilities(self, shifted: Shifted) -> tuple["GroupSoftmax", ScoreTile]:
        arithmetic = self.kept.arithmetic._replace(offset=0.0)  # the shifts have it already
        rows = self.kept.replace(row_sum=self.row_sum, arithmetic=arithmetic)
        summed, p = rows.probabilities(shifted)
        return self.replace(row_sum=summed.row_sum), p

    @cute.jit
    def update_by_exponents(self, scores: ScoreTile) -> tuple["GroupSoftmax", ScoreTile, Value]:
        """`update_max` and `probabilities` in fewer instructions, as the vote shares exp2's FMAs.

        The bits are the same. It returns the softmax, P and the factor.
        """
        softmax = self
        factor = Float32(1.0)
        exponents = self._exponents(scores)
        if self._any_exceeds_limit(exponents):
            softmax, scores, factor = self._moved(scores)
            exponents = softmax._exponents(scores)
        p = exponents.map(lambda exponent, row, i: exp2(exponent))
        return softmax._summed(p), p, factor

    def finish(self) -> tuple[Value, Lse]:
        """`Softmax.finish` for the `kept_row`."""
        row_sum = self._reduce(self.row_sum, operator.add, exchange=2)
        (inverse,), (lse,) = self.kept.replace(row_sum=(row_sum,)).finish()
        return inverse, lse

    def _any_must_move(self, scores: ScoreTile) -> Value:
        flags = map(self.kept.outgrows, self.block_max(scores), self.shifts)
        return _vote(reduce(operator.or_, flags, self.kept.is_unsettled()))

    def _any_exceeds_limit(self, exponents: ScoreTile) -> Value:
        """As integers, which have a maximum of three. The limit is positive, so the order holds."""
        bits = [Float32(x).bitcast(Int32) for row in exponents.values for x in row]
        largest = reduce(maximum, (reduce(maximum, bits[i::3]) for i in range(3)))
        limit = Float32(self.kept.exponent_limit).bitcast(Int32)
        return _vote(self.kept.is_unsettled() | (largest > limit))

    def _exponents(self, scores: ScoreTile) -> ScoreTile:
        return scores.map(lambda x, row, _: cute.math.fma(x, self.kept.scale, -self.shifts[row]))

    def _summed(self, p: ScoreTile) -> "GroupSoftmax":
        rows = zip(self.row_sum, p.values, strict=True)
        return self.replace(row_sum=tuple(total + b + a for total, (a, b) in rows))

    def _moved(self, scores: ScoreTile) -> tuple["GroupSoftmax", ScoreTile, Value]:
        block_max = self._reduce(self.block_max(scores), cute.arch.fmax, exchange=0)
        kept, factor = self.kept.moved_to(block_max)
        row, leads = self.kept_row()
        places = [self._at(1, 0) + 4 * i * self.rows for i in range(3)]
        for place, value in zip(places, (factor, *kept.subtrahends()), strict=True):
            store_shared(place + 4 * row, [value], leads)
        sync_qk_group()
        row_sum = tuple(map(kept._product, self.row_sum, self._read_rows(places[0])))
        firsts = self._read_rows(places[1])
        scores = scores.map(lambda score, row, _: score - firsts[row])
        shifts = self._read_rows(places[2])
        return self.replace(kept=kept, shifts=shifts, row_sum=row_sum), scores, factor

    def _read_rows(self, floats: Value) -> tuple[Value, ...]:
        pairs = (
            load_shared(floats + 4 * x, [Float32] * 2) for x in transposed.rows(self.rows)[::2]
        )
        return sum(pairs, ())

    def _at(self, exchange: int, row: Value) -> Value:
        return self.exchanges + _ROW_BYTES * (exchange * self.rows + row)

    def _reduce(
        self, values: Sequence[Value], combine: Callable[[Value, Value], Value], exchange: int
    ) -> Value:
        """Reduce a value for each of the thread's rows over the group; return the `kept_row`'s.

        In each round a lane passes on half of its rows, so the shuffles are few.
        """
        lane = cute.arch.lane_idx()
        index, writes = 0, None  # into `transposed.rows`, of the first of the values
        for distance in (16, 8, 4):
            upper, half = lane & distance != 0, len(values) // 2
            if half:
                pairs = list(zip(values[:half], values[half:], strict=True))
                kept = [select(upper, high, low) for low, high in pairs]
                passed = [select(upper, low, high) for low, high in pairs]
                index = index + select(upper, half, 0)
            else:
                kept, passed, writes = list(values), list(values), ~upper
            received = (cute.arch.shuffle_sync_bfly(x, distance) for x in passed)
            values = list(map(combine, kept, received))
        row = 2 * (lane & 3) + 8 * (index >> 1) + (index & 1)
        for i, value in enumerate(values):
            store_shared(self._at(exchange, row + i) + 4 * (group_thread() >> 5), [value], writes)
        sync_qk_group()
        return reduce(combine, load_shared(self._at(exchange, self.kept_row()[0]), [Float32] * 4))
