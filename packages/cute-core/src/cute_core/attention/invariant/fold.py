"""The one arithmetic by which segments are merged.

The compiler may fuse a product into a later sum in one place and not in another. So here every
product that a sum takes is either rounded explicitly or part of an explicit FMA.
"""

import math
from typing import Any

from cutlass import Float32, cute

from ...fast_math import select
from ...ptx import Value, load_global, store_global
from ...record import Record
from ..lse import Lse, merge_factors, rounded_product
from ..variants import emit
from ..variants.arguments import Arguments

_MARK_OFFSET = 12  # bytes


class Fold(Record):
    """A row's result is `earlier result * earlier_factor + O * factor`, and has this `lse`."""

    factor: float
    earlier_factor: float
    lse: Lse

    @classmethod
    def empty(cls) -> "Fold":
        """A segment in which the row sees no key."""
        return cls(Float32(0.0), Float32(0.0), Lse(Float32(-math.inf), Float32(0.0)))

    @classmethod
    def alone(cls, factor: Value, lse: Lse, used: Value, missing: Value) -> "Fold":
        """One segment by itself. If keys are `missing`, it is NaN."""
        factor, value = (select(missing, math.nan, x) for x in (factor, lse.value))
        lse = lse.replace(value=value).where(used, Lse(-math.inf))
        return cls(select(used, factor, 0.0), Float32(0.0), lse)

    @classmethod
    def load(cls, address: Value, when: Value) -> "Fold":
        """What `store` wrote, or unless `when`, an empty segment."""
        defaults = [Float32(x) for x in (-math.inf, 0.0, 0.0, 0.0)]
        value, residual, factor, _ = load_global(address, defaults, when)
        return cls(factor, Float32(0.0), Lse(value, residual))

    def store(self, address: Value, when: Value) -> None:
        words = self.lse.value, self.lse.residual, self.factor, 0.0
        store_global(address, list(map(Float32, words)), when)

    def after(self, earlier: Lse, variant: Arguments | None) -> "Fold":
        """This lone segment, folded into what came before. An empty one changes no bit."""
        is_empty = self.lse.value == -math.inf
        is_first = earlier.value == -math.inf
        if variant is not None and variant.program.replaces_softmax:  # LSEs are 0, -inf or NaN
            own, rest = Float32(1.0), Float32(1.0)
            joint = Lse(select(is_first, self.lse.value, self.lse.value + earlier.value))
        else:
            own, rest, joint = merge_factors(self.lse, earlier)
        return Fold(
            factor=select(is_empty, 0.0, rounded_product(self.factor, own)),
            earlier_factor=select(is_first, 0.0, select(is_empty, 1.0, rest)),
            lse=earlier.where(is_empty, joint),
        )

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
        return Fold(factor, earlier_factor, self.lse.replace(value=value))


def mark_folded(first_record: Value, when: Value) -> None:
    """Say that a request has left no partial results, in the word that `Fold.store` would clear."""
    store_global(first_record + _MARK_OFFSET, [Float32(1.0)], when)


def is_marked(first_record: Value, when: Value) -> Value:
    return load_global(first_record + _MARK_OFFSET, [Float32(0.0)], when)[0] != 0.0


def scaled(value: Value, factor: Value) -> Value:
    """`value * factor`, but a factor of zero also clears NaN."""
    return select(factor == 0.0, 0.0, rounded_product(value, factor))


def add_earlier(own: Value, earlier: Value, earlier_factor: Value) -> Value:
    """One channel of the fold; `own` is `scaled` already."""
    return cute.math.fma(Float32(earlier), Float32(earlier_factor), Float32(own))
