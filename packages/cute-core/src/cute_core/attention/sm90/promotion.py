"""Keeps an FP8 accumulator small.

Hopper cuts each FP8 product to the accumulator's top 14 bits, which loses 2% over 1,024 keys whose
values have one sign, and most of the sum over 100,000. So every few blocks the sum moves to shared
memory as bf16. What that rounding leaves stays in the accumulator, and nothing is lost.
"""

from typing import Any

from cutlass import Float32, Int32, cute

from ...device.sm90.fragments import row_of
from ...fast_math import exp2, select
from ...ptx import Value, load_shared, pack_all, pin, store_shared
from ...record import Record, Static
from ..softmax import Softmax

_VALUES = 8  # in a thread's 16 bytes


def _halves(word: Value) -> tuple[Value, Value]:
    """The second keeps the first's bits as further digits; `take` subtracts those too."""
    return (word << 16).bitcast(Float32), word.bitcast(Float32)


class Promotion(Record):
    """The threads' sums, interleaved, and then the references that they are relative to."""

    start: int
    thread: int
    threads: Static[int]

    def take(self, softmax: Softmax, out: Any, exists: Value) -> tuple[Value, ...]:
        """Move the output here, and return what is left of it."""
        rest: list[Value] = []
        factors = self._factors(softmax, out, exists)
        store_shared(self._references(out), softmax.references)
        for first in range(0, len(out), _VALUES):
            sums = self._sums(out, first, factors, exists)
            store_shared(self._values(first), words := pack_all(sums, "bfloat16"))
            kept = (half for word in words for half in _halves(word))
            rest += pin([total - half for total, half in zip(sums, kept, strict=True)])
        return tuple(rest)

    @cute.jit
    def give_back(self, softmax: Softmax, out: Any, exists: Value) -> tuple[Value, ...]:
        """The whole output."""
        if exists:
            out = self._whole(softmax, out)
        return out

    def _whole(self, softmax: Softmax, out: Any) -> tuple[Value, ...]:
        factors = self._factors(softmax, out, None)
        return sum(
            (pin(self._sums(out, i, factors, None)) for i in range(0, len(out), _VALUES)), ()
        )

    def _factors(self, softmax: Softmax, out: Any, exists: Value) -> list[Value]:
        pairs = zip(
            load_shared(self._references(out), [Float32] * 2), softmax.references, strict=True
        )
        factors = [select(old == new, 1.0, exp2((old - new) * softmax.scale)) for old, new in pairs]
        return factors if exists is None else [select(exists, x, 0.0) for x in factors]

    def _sums(self, out: Any, first: int, factors: list[Value], exists: Value) -> list[Value]:
        words = load_shared(self._values(first), [Int32] * 4, exists)
        held = enumerate((half for word in words for half in _halves(word)), first)
        return [cute.math.fma(value, factors[row_of(i)], out[i]) for i, value in held]

    def _values(self, first: int) -> Value:
        return self.start + 16 * self.thread + 2 * first * self.threads

    def _references(self, out: Any) -> Value:
        return self.start + 8 * self.thread + 2 * len(out) * self.threads
