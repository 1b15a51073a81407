"""The one arithmetic by which segments are merged.

The compiler may fuse a product into a later sum in one place and not in another. So here every
product that a sum takes is either rounded explicitly or part of an explicit FMA.
"""

import math
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, cute

from ...fast_math import LOG2_E, exp2, log2, select
from ...ptx import Value, asm, load_global, store_global
from ...record import Record
from ..lse import Lse, rounded_product
from ..variants import emit
from ..variants.arguments import Arguments

_MARK_OFFSET = 12  # bytes


class Denominator(Record):
    """The softmax's denominator over a row's sink and the segments so far: `sum * exp(max_lse)`.

    Only a maximum and an FMA chain one step to the next, where an LSE would chain an exponential
    and a logarithm. So the fold kernel can work on many steps at once.
    """

    max_lse: float
    sum: float

    @classmethod
    def of_sink(cls, sink: Value) -> "Denominator":
        return cls(Float32(sink), select(sink == -math.inf, 0.0, Float32(1.0)))

    @classmethod
    def load(cls, address: Value, default: "Denominator", when: Value) -> "Denominator":
        return cls(*load_global(address, [default.max_lse, default.sum], when))

    def store(self, address: Value, when: Value) -> None:
        store_global(address, [self.max_lse, self.sum], when)

    def lse(self) -> Lse:
        return Lse.of(self.max_lse, log2(self.sum))


class Step(Record):
    """What a segment makes of the denominator: `sum * decay + weight`, relative to `max_lse`."""

    max_lse: float
    decay: float
    weight: float

    def sum_after(self, earlier_sum: Value) -> Value:
        return cute.math.fma(Float32(earlier_sum), Float32(self.decay), Float32(self.weight))


class Segment(Record):
    """One segment of a row. By itself, its result would be `O * factor`."""

    factor: float
    lse: Lse

    @classmethod
    def empty(cls) -> "Segment":
        """One in which the row sees no key. Folding it changes no value."""
        return cls(Float32(0.0), Lse(Float32(-math.inf), Float32(0.0)))

    @classmethod
    def of(cls, factor: Value, lse: Lse, used: Value, missing: Value) -> "Segment":
        """If keys are `missing`, it is NaN."""
        factor, value = (select(missing, math.nan, x) for x in (factor, lse.value))
        lse = lse.replace(value=value).where(used, Lse(-math.inf))
        return cls(select(used, factor, 0.0), lse)

    @classmethod
    def load(cls, address: Value, when: Value) -> "Segment":
        """What `store` wrote, or unless `when`, an empty segment."""
        defaults = [Float32(x) for x in (-math.inf, 0.0, 0.0, 0.0)]
        value, residual, factor, _ = load_global(address, defaults, when)
        return cls(factor, Lse(value, residual))

    def store(self, address: Value, when: Value) -> None:
        words = self.lse.value, self.lse.residual, self.factor, 0.0
        store_global(address, list(map(Float32, words)), when)

    def is_empty(self) -> Value:
        return self.lse.value == -math.inf

    def step(self, earlier_max: Value) -> Step:
        max_lse = cute.arch.fmax(earlier_max, self.lse.value)
        decay = select(earlier_max == max_lse, 1.0, exp2((earlier_max - max_lse) * LOG2_E))
        return Step(max_lse, decay, select(self.is_empty(), 0.0, self.lse.exp_minus(max_lse)))

    def after(self, earlier: Denominator, variant: Arguments | None) -> "Fold":
        """This segment, folded into what came before."""
        step = self.step(earlier.max_lse)
        joint = Denominator(step.max_lse, step.sum_after(earlier.sum))
        if variant is not None and variant.program.replaces_softmax:  # segments are just summed
            own, rest = Float32(1.0), Float32(1.0)
        else:
            inverse = cute.arch.rcp_approx(joint.sum)
            own = rounded_product(step.weight, inverse)
            rest = rounded_product(rounded_product(earlier.sum, step.decay), inverse)
        return Fold(
            factor=select(self.is_empty(), 0.0, rounded_product(self.factor, own)),
            earlier_factor=select(earlier.sum == 0.0, 0.0, select(self.is_empty(), 1.0, rest)),
            denominator=joint,
            lse=joint.lse(),
        )


class Fold(Record):
    """A row's result is `earlier result * earlier_factor + O * factor`, and has this `lse`."""

    factor: float
    earlier_factor: float
    denominator: Denominator
    lse: Lse

    def closed(
        self, variant: Arguments | None, place: Any, row: tuple[Value, Value], when: Value
    ) -> "Fold":
        """With the variant's statistics hook applied `when` this is the row's last step."""
        if variant is None or not variant.program.changes_merging:
            return self
        lse = self.lse.value
        (factor, value), (earlier_factor, _) = (
            emit.statistics(variant, place, row, (x, lse), when)
            for x in (self.factor, self.earlier_factor)
        )
        factor, earlier_factor, value = (
            select(when, select(lse == lse, new, lse), old)  # no hook hides NaN
            for new, old in zip(
                (factor, earlier_factor, value),
                (self.factor, self.earlier_factor, lse),
                strict=True,
            )
        )
        return Fold(factor, earlier_factor, self.denominator, self.lse.replace(value=value))


def mark_folded(first_record: Value, when: Value) -> None:
    """Say that a request has left no partial results, in a word that `Segment.store` clears."""
    store_global(first_record + _MARK_OFFSET, [Float32(1.0)], when)


def is_marked(first_record: Value, when: Value) -> Value:
    return load_global(first_record + _MARK_OFFSET, [Float32(0.0)], when)[0] != 0.0


def scaled(value: Value, factor: Value) -> Value:
    """`value * factor`, but a factor of zero also clears NaN."""
    return select(factor == 0.0, 0.0, rounded_product(value, factor))


def add_earlier(own: Value, earlier: Value, earlier_factor: Value) -> Value:
    """One channel of the fold; `own` is `scaled` already."""
    return cute.math.fma(Float32(earlier), Float32(earlier_factor), Float32(own))


def without_negative_zeros(values: Sequence[Value]) -> list[Value]:
    """For a final row, before the output hook. Else a zero's sign would depend on empty steps."""
    text = "add.rn.f32 $0, $1, 0f00000000;"
    return [asm(text, Float32(value), returns=[Float32], pure=True)[0] for value in values]
