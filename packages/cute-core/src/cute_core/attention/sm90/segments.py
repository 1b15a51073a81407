"""Merges the segments of a very long row.

Tensor cores truncate when they add to an accumulator. Over a million keys whose values have one
sign, that loses 0.7%. So a long row is summed in segments, which are merged here with rounded
additions. That is rare enough for the subtotal to live in local memory.
"""

import math
from typing import Any

from cutlass import Float32, Int64, cute

from ...device.sm90.fragments import row_of
from ...fast_math import exp2, select
from ...ptx import Value, asm, operands
from ...record import Long, Record
from ..softmax import Softmax

_ROWS = 2


class SegmentSum(Record):
    """The thread's references, sums and output, over the segments so far."""

    address: Long

    @classmethod
    def reserve(cls, registers: int) -> "SegmentSum":
        text = f".local .align 16 .b32 subtotal[{2 * _ROWS + registers}];\nmov.u64 $0, subtotal;"
        return cls(asm(text, returns=[Int64])[0])

    @cute.jit
    def merge(self, softmax: Softmax, out: Any, segment: Value) -> tuple[Softmax, Any]:
        """The state over all segments up to this one, counted from 1; 0 is a whole row."""
        if segment > 0:
            softmax, out = self._merged(softmax, out, segment > 1)
        return softmax, out

    def _merged(self, softmax: Softmax, out: Any, exists: Value) -> tuple[Softmax, Any]:
        earlier = self._load(0, exists, [-math.inf] * _ROWS + [0.0] * _ROWS)
        references, factors = [], []
        for old, own in zip(earlier, softmax.references, strict=False):
            references.append(new := cute.arch.fmax(old, own))
            factors.append(
                [select(x == new, 1.0, exp2((x - new) * softmax.scale)) for x in (old, own)]
            )

        def add(old: Value, own: Value, row: int) -> Value:
            return old * factors[row][0] + own * factors[row][1]

        sums = tuple(map(add, earlier[_ROWS:], softmax.sums, range(_ROWS)))
        self._store(0, [*references, *sums])
        merged: list[Value] = []
        for i in range(0, len(out), 4):
            earlier = self._load(2 * _ROWS + i, exists, [0.0] * 4)
            merged += map(add, earlier, out[i:], map(row_of, range(i, i + 4)))
            self._store(2 * _ROWS + i, merged[i:])
        return softmax.replace(references=tuple(references), sums=sums), tuple(merged)

    def _load(self, index: int, when: Value, defaults: list[float]) -> tuple[Value, ...]:
        text = f"ld.local.v4.f32 {operands(0, 4)}, [$4 + {4 * index}];"
        return asm(text, self.address, updates=list(map(Float32, defaults)), when=when)

    def _store(self, index: int, values: list[Value]) -> None:
        asm(f"st.local.v4.f32 [$0 + {4 * index}], {operands(1, 4)};", self.address, *values)
