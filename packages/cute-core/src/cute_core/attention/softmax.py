"""Online softmax over score tiles. It touches neither the output nor a barrier.

`row_max` is lazy: it need only be near the row's largest score, and moves when a score passes it by
`RESCALE_THRESHOLD`. So most blocks need no exchange between lanes and no rescaling of O. Each row
decides for itself, so its bits do not depend on the rows beside it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeVar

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
from ..ptx import Value, asm
from ..record import Record, Static
from .lse import Lse, rounded_product

#: In log2 units. P stays under 2**RESCALE_THRESHOLD, which any 16-bit type holds.
RESCALE_THRESHOLD = 8.0
#: Folding the subtraction into the scaling FMA rounds `row_max * scale`. Past this size the
#: rounding would show, and in the end overflow, so `row_max` is subtracted first.
FOLD_LIMIT = 1024.0
#: In log2 units. With `moves_down`, `row_max` drops to a block that lies SLACK below it, but never
#: more than _DEPTH below its own highest value, where nothing matters any more.
SLACK = 4.0
_DEPTH = 32.0
#: With `linear`, a P between these sizes is scaled to its type's range.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100
_CHAINS = 2

Row = tuple[Value, ...]
S = TypeVar("S", bound="Softmax")


def _reduce(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce in interleaved chains, which keeps a lone warp's pipeline full."""
    return reduce(combine, (reduce(combine, values[i::_CHAINS]) for i in range(_CHAINS)))


def _max_by_threes(values: Sequence[Value]) -> Value:
    """With Blackwell's maximum of three, in interleaved chains."""

    def chain(own: Sequence[Value]) -> Value:
        largest = own[0]
        for pair in zip(own[1::2], own[2::2], strict=False):
            text = "max.f32 $0, $1, $2, $3;"
            (largest,) = asm(text, largest, *pair, returns=[Float32], pure=True)
        return largest if len(own) % 2 else cute.arch.fmax(largest, own[-1])

    return reduce(cute.arch.fmax, (chain(values[i::_CHAINS]) for i in range(_CHAINS)))


def _any_lane(flags: Sequence[Value]) -> Value:
    return Boolean(cute.arch.vote_any_sync(reduce(operator.or_, flags)))


class Rescale(Record):
    """The factor, for each row, by which the O accumulated so far must be multiplied."""

    needed: bool  # the same in the whole warp
    factors: tuple[float, ...]


class Arithmetic(NamedTuple):
    """How P is computed; the first two options need Blackwell."""

    packed: bool = False  # two float32 operations in one instruction
    # Indices in a row whose pairs emulate exp2 on the FMA units.
    by_polynomial: frozenset[int] = frozenset()
    offset: float = 0.0  # log2 of the P of a score that equals `row_max`
    rescale_threshold: float = RESCALE_THRESHOLD
    moves_down: bool = False  # `row_max` also drops to a block that lies far below it
    linear: bool = False  # no exp: the scores are P, and `row_max` is the log2 of their size
    # No product may be fused into a later sum, so every copy of the code gives the same bits.
    unfused: bool = False

    def for_p_dtype(self, dtype: str, linear: bool = False) -> "Arithmetic":
        """This arithmetic, for a P that is rounded to `dtype`.

        A P that rounds to zero is lost, and many such can outweigh the largest. So in fp16, P is
        raised to the top of the range. That of e4m3, 2**-9 to 448, is too short even then, so there
        `row_max` also moves down.
        """
        if dtype == "float8_e4m3fn":
            return self._replace(offset=5.0, rescale_threshold=3.75, moves_down=True, linear=linear)
        return self._replace(offset=7.0 if dtype == "float16" else 0.0, linear=linear)


class Shifted(Record):
    """Scores, and per row what is left to subtract from them once they are scaled."""

    scores: ScoreTile
    shifts: tuple[float, ...]


class Softmax(Record):
    """The online softmax of a thread's rows.

    For each key block, call `update_max` (or `start` for the first), then `probabilities`.
    """

    row_max: tuple[float, ...]  # per row, an unscaled score; -inf until it has seen a key
    row_sum: tuple[float, ...]  # per row, over this thread's columns only
    scale: float  # times log2(e); positive
    lanes_per_row: Static[int]
    arithmetic: Static[Arithmetic] = Arithmetic()
    # Per row, the highest `row_max` yet; only with `moves_down`.
    highest_max: tuple[float, ...] | None = None

    @classmethod
    def empty(
        cls: type[S], rows: int, scale: Value, lanes_per_row: int, arithmetic: Arithmetic
    ) -> S:
        """The state before any key; with it, `update_max` also serves for the first block."""
        unseen = (Float32(-math.inf),) * rows
        highest_max = unseen if arithmetic.moves_down else None
        return cls(unseen, (Float32(0.0),) * rows, scale, lanes_per_row, arithmetic, highest_max)

    @classmethod
    def start(
        cls: type[S], scores: ScoreTile, scale: Value, arithmetic: Arithmetic
    ) -> tuple[S, Shifted]:
        softmax = cls.empty(len(scores.values), scale, scores.lanes_per_row, arithmetic)
        row_max = tuple(softmax._reduce_block_max(softmax.block_max(scores)))
        softmax = softmax.replace(row_max=row_max, highest_max=softmax.highest_max and row_max)
        return softmax, softmax._shift(scores)

    def update_max(self, scores: ScoreTile) -> tuple["Softmax", Shifted, Rescale]:
        """Move the `row_max` of each row that this block outgrows."""
        return self.update_max_to(scores, self.block_max(scores))

    def block_max(self, scores: ScoreTile) -> list[Value]:
        """Each row's maximum over the thread's own columns."""
        if not self.arithmetic.linear:
            largest = _max_by_threes if self.arithmetic.packed else partial(_reduce, cute.arch.fmax)
            return [largest(row) for row in scores.values]
        sizes = (_reduce(cute.arch.fmax, list(map(cute.math.abs, row))) for row in scores.values)
        return [select(size > 0.0, _exponent(size), -math.inf) for size in sizes]

    @cute.jit
    def update_max_to(
        self, scores: ScoreTile, block_max: list[Value]
    ) -> tuple["Softmax", Shifted, Rescale]:
        """`update_max`, for warps that share rows and have agreed on `block_max`."""
        softmax = self
        shifted = Shifted(scores, self._folded())
        factors = tuple([Float32(1.0) for _ in block_max])
        needed = self._any_in_row(self._too_large() + self._risen(block_max))
        if const_expr(self.arithmetic.moves_down):
            needed |= self._any_whole_row(self._fallen(block_max))
        if needed:
            softmax, factors = softmax._moved(block_max)
            shifted = softmax._shift(scores)
        return softmax, shifted, Rescale(needed, factors)

    def probabilities(
        self, shifted: Shifted, columns: range | None = None
    ) -> tuple["Softmax", ScoreTile]:
        """The new state, and `P = exp(S - row_max)` for all or some `columns`."""
        scores = shifted.scores
        columns = columns or range(len(shifted.scores.values[0]))
        row_p = self._packed_row if self.arithmetic.packed else self._row
        row_p = _linear_row if self.arithmetic.linear else row_p
        rows = zip(scores.values, self._lowered(shifted.shifts), self.row_sum, strict=True)
        p, row_sum = zip(*(row_p(row, columns, -s, t) for row, s, t in rows), strict=True)
        return self.replace(row_sum=row_sum), scores.replace(values=p)

    def finish(self) -> tuple[list[Value], list[Lse]]:
        """Per row, the factor that normalises the output (0 if it saw no key), and the LSE.

        With `linear`, the factor only undoes the scaling of P, and the LSE is 0 or -inf.
        """
        if self.arithmetic.linear:
            factors = [exp2(shift) for shift in self._lowered(self.row_max)]
            return factors, [Lse(select(x == -math.inf, x, 0.0)) for x in self.row_max]
        row_sum = [warp_sum(total, self.lanes_per_row) for total in self.row_sum]
        inverses = [select(total == 0.0, 0.0, cute.arch.rcp_approx(total)) for total in row_sum]
        # In log2 units, a score that is nearly the lowest float would overflow.
        logs = zip(self.row_max, self._lowered(tuple(map(log2, row_sum))), strict=True)
        natural = self.scale * (1 / LOG2_E)
        return inverses, [Lse.of(rounded_product(x, natural), log) for x, log in logs]

    def _any_in_row(self, flags: Sequence[Value]) -> Value:
        """Whether any flag is raised. All threads that share a row get the same answer."""
        return _any_lane(flags)

    def _any_whole_row(self, flags: Sequence[Value]) -> Value:
        """Whether, in any of the warp's rows, every lane raises its flag. Votes beat shuffles."""
        lanes = (Int32(cute.arch.vote_ballot_sync(flag)) for flag in flags)
        lowest = (2**WARP_SIZE - 1) // (2**self.lanes_per_row - 1)
        lower = lowest * (2 ** (self.lanes_per_row - 1) - 1)
        # If all of a row's lower lanes are set, adding one carries into its highest.
        whole = lanes if not lower else (((x & lower) + lowest) & x & ~lower for x in lanes)
        return reduce(operator.or_, whole) != 0

    def _reduce_block_max(self, block_max: Sequence[Value]) -> list[Value]:
        return [warp_max(own_max, self.lanes_per_row) for own_max in block_max]

    def _product(self, a: Value, b: Value) -> Value:
        return rounded_product(a, b) if self.arithmetic.unfused else a * b

    def _lowered(self, shifts: Row) -> Row:
        """Subtract `Arithmetic.offset`, which scales P up."""
        offset = self.arithmetic.offset
        return tuple(shift - offset for shift in shifts) if offset else shifts

    def _folded(self) -> tuple[Value, ...]:
        """`row_max * scale`, which the scaling FMA subtracts."""
        return tuple(self._product(row_max, self.scale) for row_max in self.row_max)

    def _too_large(self) -> list[Value]:
        return [cute.math.abs(shift) > FOLD_LIMIT for shift in self._folded()]

    def _unscaled(self, distance: float) -> Value:
        return self._product(distance, cute.arch.rcp_approx(self.scale))

    def _risen(self, block_max: Sequence[Value]) -> list[Value]:
        """Which rows must move up. The limits do not depend on `block_max`, so are ready first."""
        threshold = self._unscaled(self.arithmetic.rescale_threshold)
        return [x > row_max + threshold for x, row_max in zip(block_max, self.row_max, strict=True)]

    def _floors(self) -> list[Value]:
        return [x - self._unscaled(_DEPTH) for x in self.highest_max or ()]

    def _fallen(self, block_max: Sequence[Value]) -> list[Value]:
        """Which rows may move down."""
        limits = (row_max - self._unscaled(SLACK) for row_max in self.row_max)
        rows = zip(block_max, limits, self._floors(), strict=True)
        return [(floor < limit) & (own_max < limit) for own_max, limit, floor in rows]

    def _moved(self, block_max: Sequence[Value]) -> tuple["Softmax", tuple[Value, ...]]:
        """The softmax with its new `row_max`, and the factors that rescale O."""
        block_max = self._reduce_block_max(block_max)
        moving = self._risen(block_max)
        if self.arithmetic.moves_down:
            # A wholly masked block must change nothing, or bits would depend on a row's tile.
            each = zip(moving, self._fallen(block_max), block_max, strict=True)
            moving = [up | down & (own_max > -math.inf) for up, down, own_max in each]
            block_max = list(map(cute.arch.fmax, block_max, self._floors()))
        return self._moved_to(block_max, moving)

    def _moved_to(self: S, targets: Sequence[Value], moving: Sequence[Value]) -> tuple[S, Row]:
        rows = list(zip(moving, self.row_max, targets, strict=True))
        row_max = tuple(select(moves, new, old) for moves, old, new in rows)
        factors = tuple(
            select(moves, exp2((old - new) * self.scale), 1.0) for moves, old, new in rows
        )
        row_sum = tuple(map(self._product, self.row_sum, factors))
        highest_max = self.highest_max and tuple(map(cute.arch.fmax, self.highest_max, row_max))
        return self.replace(row_max=row_max, row_sum=row_sum, highest_max=highest_max), factors

    @cute.jit
    def _shift(self, scores: ScoreTile) -> Shifted:
        """Subtract `row_max` from the scores now if it is too large to fold into the FMA."""
        shifted = Shifted(scores, self._folded())
        large = self._too_large()
        if _any_lane(large):
            shifted = self._subtracted(scores, large)
        return shifted

    def _subtracted(self, scores: ScoreTile, large: list[Value]) -> Shifted:
        rows = list(zip(large, self.row_max, self._folded(), strict=True))
        first = [
            select(is_large & (row_max > -math.inf), row_max, 0.0) for is_large, row_max, _ in rows
        ]
        shifts = tuple(select(is_large, 0.0, shift) for is_large, _, shift in rows)
        return Shifted(scores.map(lambda score, row, _: score - first[row]), shifts)

    def _row(self, scores: Row, columns: range, addend: Value, total: Value) -> tuple[Row, Value]:
        p = tuple(exp2(cute.math.fma(scores[i], self.scale, addend)) for i in columns)
        return p, _reduce(operator.add, (total, *p))

    def _packed_row(
        self, scores: Row, columns: range, addend: Value, total: Value
    ) -> tuple[Row, Value]:
        pairs = []
        for i in columns[::2]:
            x = cute.arch.fma_packed_f32x2(scores[i : i + 2], (self.scale,) * 2, (addend,) * 2)
            polynomial = i in self.arithmetic.by_polynomial
            pairs.append(exp2_pair_by_polynomial(x) if polynomial else tuple(map(exp2, x)))
        low, high = reduce(cute.arch.add_packed_f32x2, pairs)
        return sum(pairs, ()), total + (low + high)


def _exponent(size: Value) -> Value:
    """`ceil(log2(size))`. Scaling by a power of two is exact, so a P of 1 stays exact."""
    bits = cute.arch.fmin(cute.arch.fmax(size, _SMALLEST), _LARGEST).bitcast(Int32)
    return Float32(((bits + ((1 << 23) - 1)) >> 23) - 127)


def _linear_row(scores: Row, columns: range, addend: Value, total: Value) -> tuple[Row, Value]:
    factor = exp2(addend)
    return tuple(scores[i] * factor for i in columns), total
