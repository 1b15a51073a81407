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

__all__ = [
    "Divisor",
    "ceil_div",
    "clamp",
    "count_leading_zeros",
    "divide",
    "exp2",
    "exp2_pair_by_polynomial",
    "floor_log2",
    "log2",
    "maximum",
    "minimum",
    "select",
    "tanh",
    "warp_max",
    "warp_prefix_sum",
    "warp_reduce",
    "warp_sum",
]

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


#: 1 + c1 f + c2 f**2 + c3 f**3 has the smallest largest relative error against 2**f on [0, 1].
_EXP2_COEFFICIENTS = (0.69511663, 0.22764568, 0.07706641)
_ROUNDER = float(3 << 22)  # adding it pushes a float32's fraction out of its mantissa


def exp2_pair_by_polynomial(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    """`exp2` of two numbers under 128 on Blackwell's packed FMA units, which spares the exp unit.

    For kernels only. The relative error is within 9e-5 down to 2**-126, and -inf gives exactly 0.
    """
    dsl, arch = _dsl(), _dsl().cute.arch
    x = tuple(arch.fmax(value, -127.0, nan=True) for value in pair)
    shifted = arch.add_packed_f32x2(x, (_ROUNDER, _ROUNDER), rnd="rm")  # floor(x) in its low bits
    fraction = arch.sub_packed_f32x2(x, arch.sub_packed_f32x2(shifted, (_ROUNDER, _ROUNDER)))
    power: Any = (_EXP2_COEFFICIENTS[2],) * 2
    for coefficient in (*_EXP2_COEFFICIENTS[1::-1], 1.0):
        power = arch.fma_packed_f32x2(power, fraction, (coefficient, coefficient))
    low, high = (
        ((floor.bitcast(dsl.Int32) << 23) + mantissa.bitcast(dsl.Int32)).bitcast(dsl.Float32)
        for floor, mantissa in zip(shifted, power, strict=True)
    )
    return low, high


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
    if lanes == WARP_SIZE and value.dtype is _dsl().Int32:
        return _dsl().cute.arch.warp_redux_sync(value, "max")
    return warp_reduce(value, maximum if value.dtype.is_integer else _dsl().cute.arch.fmax, lanes)
