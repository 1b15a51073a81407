"""The softmax of Hopper's FP8 prefill. The chip runs at its power limit, so instructions count.

`row_max` rises as usual, but drops only once in a *period* of many key blocks, to the largest score
of that period. With sharp scores, a single block's largest score would move it in most blocks. A
lone large score must not cost a period its small weights, so a row may also drop right after a
leap, and after its first block.
"""

import math
from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from ...device.score_tile import ScoreTile
from ...fast_math import select
from ...ptx import Value, asm
from ...record import Static
from ..lse import Lse
from ..softmax import SLACK, Rescale, Row, Shifted, Softmax

#: In log2 units. A `row_max` that rises by more may drop again at the very next block.
_LEAP = 6.0
#: The `recent_max` that says so. It passes any limit, so the usual test finds it for free.
_DUE = math.inf


def _reduce_bits(instruction: str, row: Row) -> Value:
    """Reduce the floats' bits as integers. The assembler makes one instruction of each two."""
    text = f"{{\n.reg .b32 t;\n{instruction} t, $1, $2;\n{instruction} $0, t, $3;\n}}"
    left = [x.bitcast(Int32) for x in row]
    while len(left) > 1:
        left = [*left[3:], *asm(text, *(2 * left)[:3], returns=[Int32], pure=True)]
    return left[0]


def _if_negative(bits: Value, row: Row) -> Value:
    return select(bits < 0, _reduce_bits("min.u32", row), bits)


@cute.jit
def _max_as_integers(rows: tuple[Row, ...]) -> tuple[Value, ...]:
    """Hopper has a maximum of three only for integers, which orders negative floats backwards."""
    bits = tuple([_reduce_bits("max.s32", row) for row in rows])
    if cute.arch.vote_any_sync((bits[0] | bits[1]) < 0):
        bits = tuple(map(_if_negative, bits, rows))
    return tuple([x.bitcast(Float32) for x in bits])


class Fp8Softmax(Softmax):
    """For each key block after the first, call `update_in_period` in place of `update_max`."""

    # Per row, the largest score of this period in the thread's own columns.
    recent_max: tuple[float, ...] = ()
    # Per row, the whole sum of P as it was rounded, if the tensor cores take it. That normalises
    # the output, and only an LSE needs `row_sum`.
    rounded_sum: tuple[float, ...] = ()
    has_lse: Static[bool] = True

    def with_first_period(self, sums_by_mma: bool, has_lse: bool) -> "Fp8Softmax":
        recent_max = (Float32(_DUE),) * len(self.row_max)
        rounded_sum = self.row_sum if sums_by_mma else ()
        return self.replace(recent_max=recent_max, rounded_sum=rounded_sum, has_lse=has_lse)

    def block_max(self, scores: ScoreTile) -> list[Value]:
        if self.arithmetic.linear:
            return super().block_max(scores)
        return list(_max_as_integers(scores.values))

    @cute.jit
    def update_in_period(
        self, scores: ScoreTile, ends_period: Value
    ) -> tuple["Fp8Softmax", Shifted, Rescale]:
        """`update_max`. The end of a period always needs a rescaling."""
        block_max = self.block_max(scores)
        recent_max = tuple(map(cute.arch.fmax, self.recent_max, block_max))
        softmax = self.replace(recent_max=recent_max)
        shifted = Shifted(scores, self._folded())
        factors = tuple([Float32(1.0) for _ in block_max])
        needed = self._any_in_row(self._too_large() + self._risen(recent_max)) | ends_period
        if needed:
            softmax, factors = softmax._moved_in_period(block_max, ends_period)
            shifted = softmax._shift(scores)
        return softmax, shifted, Rescale(needed, factors)

    def probabilities(
        self, shifted: Shifted, columns: range | None = None
    ) -> tuple[Softmax, ScoreTile]:
        softmax, p = super().probabilities(shifted, columns)
        return softmax if self.has_lse else self, p

    def add_to_rounded_sum(self, sums: Row, factors: Row) -> "Fp8Softmax":
        """Add the `sums` of the block before, and rescale as its O is."""
        rows = zip(self.rounded_sum, sums, factors, strict=True)
        return self.replace(rounded_sum=tuple((total + x) * factor for total, x, factor in rows))

    def finish(self) -> tuple[list[Value], list[Lse]]:
        inverses, lse = super().finish()
        if self.rounded_sum:
            inverses = [select(x == 0.0, 0.0, cute.arch.rcp_approx(x)) for x in self.rounded_sum]
        return inverses, lse

    def _moved_in_period(
        self, block_max: Sequence[Value], ends_period: Value
    ) -> tuple["Fp8Softmax", Row]:
        """A row that drops stays within `SLACK` of this block, unless the block is masked."""
        block_max = self._reduce_block_max(block_max)
        recent_max = self._reduce_block_max(self.recent_max)
        rows = self.row_max, block_max, recent_max, self._risen(block_max), self._floors()
        moving, targets, next_recent = [], [], []
        for old, own, recent, rises, floor in zip(*rows, strict=True):
            is_due = recent == _DUE
            recent = select(is_due, old, recent)
            near = select(own > -math.inf, own + self._unscaled(SLACK), math.inf)
            target = select(rises, own, cute.arch.fmax(cute.arch.fmin(recent, near), floor))
            moving.append(rises | (ends_period | is_due) & (recent > -math.inf))
            targets.append(target)
            recent = select(ends_period, -math.inf, select(is_due, target, recent))
            next_recent.append(select(own > old + self._unscaled(_LEAP), _DUE, recent))
        softmax, factors = self._moved_to(targets, moving)
        return softmax.replace(recent_max=tuple(next_recent)), factors
