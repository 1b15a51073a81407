"""Merges the segments of a very long row.

Tensor cores truncate when they add to an accumulator. Over a million keys whose values have one
sign, that loses 0.7%. So a long row is summed in segments, which are merged here with rounded
additions. That is rare enough for the subtotal to live in local memory.
"""

import math
from typing import Any

from cutlass import Float32, Int64, cute

from ..fast_math import exp2, select
from ..ptx import Value, asm
from ..record import Long, Record
from ..softmax import Softmax
from .fragments import row_of

_ROWS = 2


class Subtotal(Record):
    """The thread's references, sums and output, over the segments so far."""

    address: Long

    @classmethod
    def reserve(cls, registers: int) -> "Subtotal":
        text = f".local .align 16 .b32 subtotal[{2 * _ROWS + registers}];\nmov.u64 $0, subtotal;"
        return cls(asm(text, returns=[Int64])[0])

    @cute.jit
    def merge(self, softmax: Softmax, out: Any, segment: Value) -> tuple[Softmax, Any]:
        """The state over all segments up to this one, counted from 1; 0 is a whole row."""
        if segment > 0:
            softmax, out = self._merged(softmax, out, segment > 1)
        return softmax, out

    def _merged(self, softmax: Softmax, out: Any, exists: Value) -> tuple[Softmax, Any]:
        references, factors = [], []
        for row, own in enumerate(softmax.references):
            old = self._load(row, exists, -math.inf)
            references.append(self._store(row, new := cute.arch.fmax(old, own)))
            factors.append(
                [select(x == new, 1.0, exp2((x - new) * softmax.scale)) for x in (old, own)]
            )

        def add(index: int, value: Value, row: int) -> Value:
            earlier = self._load(index, exists, 0.0)
            return self._store(index, earlier * factors[row][0] + value * factors[row][1])

        sums = tuple(add(_ROWS + row, total, row) for row, total in enumerate(softmax.sums))
        out = tuple(add(2 * _ROWS + i, value, row_of(i)) for i, value in enumerate(out))
        return softmax.replace(references=tuple(references), sums=sums), out

    def _load(self, index: int, when: Value, default: float) -> Value:
        text = f"ld.local.f32 $0, [$1 + {4 * index}];"
        return asm(text, self.address, updates=[Float32(default)], when=when)[0]

    def _store(self, index: int, value: Value) -> Value:
        asm(f"st.local.f32 [$0 + {4 * index}], $1;", self.address, value)
        return value
