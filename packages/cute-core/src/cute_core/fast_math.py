"""Cheap arithmetic for kernels.

The scalar functions take DSL values or Python numbers, and import the DSL only for the former, so
index arithmetic written with them can be tested and drawn without a GPU. The warp functions are
for kernels only, and all 32 lanes must call them.
"""

import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

from .record import Record, Unsigned

WARP_SIZE = 32
LOG2_E = math.log2(math.e)
_NUMBERS = frozenset((bool, int, float))


def on_host(*values: Any) -> bool:
    """Whether these are all Python numbers."""
    return _NUMBERS.issuperset(map(type, values)) or all(isinstance(v, Real) for v in values)


def _dsl() -> Any:
    import cutlass.cute

    return cutlass


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true if condition else if_false`, without a branch."""
    if on_host(condition):
        return if_true if condition else if_false
    like = if_false if on_host(if_true) else if_true
    kind = type(_dsl().as_numeric(like))
    return kind(_dsl().select_(condition, kind(if_true), kind(if_false)))


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two integers."""
    return (a if a < b else b) if on_host(a, b) else select(a < b, a, b)


def maximum(a: Any, b: Any) -> Any:
    """The larger of two integers."""
    return (a if a > b else b) if on_host(a, b) else select(a > b, a, b)


def clamp(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def count_leading_zeros(value: Any) -> Any:
    """Of a 32-bit integer; 32 for zero."""
    if on_host(value):
        return 32 - (value & 0xFFFFFFFF).bit_length()
    return _dsl().Int32(_dsl().cute.arch.clz(value))


def floor_log2(value: Any) -> Any:
    """Of a positive 32-bit integer; -1 for zero."""
    return 31 - count_leading_zeros(value)


def divide(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """Quotient and remainder of non-negative integers; the DSL's `//` pays for negative ones."""
    if on_host(dividend, divisor):
        return divmod(dividend, divisor)
    dsl = _dsl()
    quotient = dsl.Int32(dsl.Uint32(dividend) // dsl.Uint32(divisor))
    return quotient, dividend - quotient * divisor


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """For non-negative integers."""
    return divide(dividend + (divisor - 1), divisor)[0]


class Divisor(Record):
    """Division by a run-time constant as a multiplication, exact for dividends in [0, 2**31).

    The DSL has such a divisor too, but only its generated host code can make one. This one is
    three numbers, so it fits in a `Launch` and also runs on Python ints.
    """

    value: int
    multiplier: Unsigned
    shift: int

    @classmethod
    def of(cls, value: Any) -> "Divisor":
        shift = 32 - count_leading_zeros(value - 1)
        if on_host(value):
            if not 0 < value < 1 << 31:
                raise ValueError(f"a divisor must be in [1, 2**31), got {value}")
            return cls(value, ((1 << 31 + shift) + value - 1) // value, shift)
        wide = _dsl().Uint64
        multiplier = ((wide(1) << wide(31 + shift)) + wide(value - 1)) // wide(value)
        return cls(value, _dsl().Uint32(multiplier), shift)

    def divide(self, dividend: Any) -> tuple[Any, Any]:
        """Quotient and remainder."""
        if on_host(dividend, self.multiplier):
            quotient = (2 * dividend * self.multiplier) >> 32 >> self.shift
        else:
            dsl, unsigned = _dsl(), _dsl().Uint32
            high = dsl.cute.arch.mul_hi(unsigned(dividend + dividend), unsigned(self.multiplier))
            quotient = dsl.Int32(unsigned(high) >> unsigned(self.shift))
        return quotient, dividend - quotient * self.value


def exp2(x: Any) -> Any:
    """One instruction; relative error within 2**-22, and results under 2**-126 become zero."""
    return 2.0**x if on_host(x) else _dsl().cute.math.exp2(x, fastmath=True)


def log2(x: Any) -> Any:
    """One instruction, for normal numbers."""
    return math.log2(x) if on_host(x) else _dsl().cute.math.log2(x, fastmath=True)


def tanh(x: Any) -> Any:
    """One instruction; relative error within 2**-11."""
    return math.tanh(x) if on_host(x) else _dsl().cute.math.tanh(x, fastmath=True)


def warp_prefix_sum(value: Any) -> Any:
    """The sum of `value` over this lane and those before it."""
    arch = _dsl().cute.arch
    for distance in (1, 2, 4, 8, 16):
        earlier = arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value = select(arch.lane_idx() >= distance, value + earlier, value)
    return value


def warp_reduce(value: Any, combine: Callable[[Any, Any], Any], lanes: int = WARP_SIZE) -> Any:
    """Combine `value` over each aligned group of `lanes` lanes; every lane gets the result."""
    return _dsl().cute.arch.warp_reduction(value, combine, threads_in_group=lanes)


def warp_sum(value: Any, lanes: int = WARP_SIZE) -> Any:
    if lanes == WARP_SIZE and value.dtype.is_integer and value.dtype.width == 32:
        return _dsl().cute.arch.warp_redux_sync(value, "add")
    return warp_reduce(value, operator.add, lanes)


def warp_max(value: Any, lanes: int = WARP_SIZE) -> Any:
    return warp_reduce(value, maximum if value.dtype.is_integer else _dsl().cute.arch.fmax, lanes)
