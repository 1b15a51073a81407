"""A program's operations on one thread's values."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...fast_math import LOG2_E, divide, exp2, log2, maximum, minimum, select, tanh
from ...ptx import Value, asm, unpack
from .values import BOOL, FLOAT, INT, LONG

TYPES: dict[str, Any] = {BOOL: Boolean, INT: Int32, LONG: Int64, FLOAT: Float32}
_LOADS = {"float32": "f32", "int64": "b64", "int32": "b32", "int16": "s16", "int8": "s8"}
_LOADS |= {"float16": "u16", "bfloat16": "u16", "uint8": "u8", "bool": "u8"}


def _float(instruction: str) -> Callable[[Value], Value]:
    return lambda x: asm(f"{instruction} $0, $1;", x, returns=[Float32], pure=True)[0]


_reciprocal = _float("rcp.approx.ftz.f32")
_floor = _float("cvt.rmi.f32.f32")


def _exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def _log(x: Value) -> Value:
    return log2(x) * (1 / LOG2_E)


def _logaddexp(a: Value, b: Value, log: Callable[[Value], Value] = _log) -> Value:
    gap = select(a == b, 0.0, -cute.math.abs(a - b))  # equal infinities have none
    return cute.arch.fmax(a, b) + log(1.0 + _exp(gap))


def _floor_divide(a: Value, b: Value) -> Value:
    """0 for a divisor of 0. The usual divisors are positive, and their division is cheaper."""
    a = select(b < 0, -a, a)
    size = maximum(maximum(b, -b), 1)
    sign = a >> 31
    (quotient,) = asm("div.u32 $0, $1, $2;", a ^ sign, size, returns=[Int32], pure=True)
    return select(b == 0, 0, quotient ^ sign)


def divide_by(a: Value, divisor: int, is_natural: bool) -> Value:
    """Rounds down, by a multiplication. The assembler would not find that for `_floor_divide`."""
    if is_natural:
        return divide(a, divisor)[0]
    sign = a >> 31
    return divide(a ^ sign, divisor)[0] ^ sign


def _floor_divide_long(a: Value, b: Value) -> Value:
    """0 for a divisor of 0."""
    divisor = select(b == 0, 1, b)
    (quotient,) = asm("div.s64 $0, $1, $2;", a, divisor, returns=[Int64], pure=True)
    was_rounded_up = (quotient * divisor != a) & ((a ^ divisor) < 0)
    return select(b == 0, 0, select(was_rounded_up, quotient - 1, quotient))


def _integer_operations(bits: int) -> dict[str, Any]:
    """As in PyTorch, a shift by a negative count, or by `bits` or more, shifts everything out."""
    return {
        "not": lambda x: x ^ -1,
        "abs": lambda x: maximum(x, -x),
        "minimum": minimum,
        "maximum": maximum,
        "shl": lambda a, b: select((b & -bits) == 0, a << (b & (bits - 1)), 0),
        "shr": lambda a, b: a >> select((b & -bits) == 0, b, bits - 1),
    }


def _divide_exactly(a: Value, b: Value) -> Value:
    return asm("div.rn.f32 $0, $1, $2;", a, b, returns=[Float32], pure=True)[0]


_ANY_KIND: dict[str, Callable[..., Value]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", "lt", "le", "eq")
}
_ANY_KIND |= {"and": operator.and_, "or": operator.or_, "where": select}
_ANY_KIND["ne"] = lambda a, b: (a == b) ^ Boolean(True)  # which holds for NaN too
_BY_KIND: dict[str, dict[str, Any]] = {
    BOOL: {"not": lambda x: x ^ Boolean(True)},
    INT: _integer_operations(32) | {"floordiv": _floor_divide},
    LONG: _integer_operations(64) | {"floordiv": _floor_divide_long},
    FLOAT: {
        "abs": cute.math.abs,
        "minimum": lambda a, b: -cute.arch.fmax(-a, -b, nan=True),
        "maximum": lambda a, b: cute.arch.fmax(a, b, nan=True),
        "div": _divide_exactly,
        "floordiv": lambda a, b: _floor(_divide_exactly(a, b)),
        "reciprocal": _reciprocal,
        "pow": lambda a, b: select(b == 0.0, 1.0, exp2(b * log2(a))),
        "logaddexp": _logaddexp,
        "exp": _exp,
        "exp2": exp2,
        "log": _log,
        "log2": log2,
        "tanh": tanh,
        "sigmoid": lambda x: _reciprocal(1.0 + exp2(x * -LOG2_E)),
        "sqrt": _float("sqrt.approx.ftz.f32"),
        "rsqrt": _float("rsqrt.approx.ftz.f32"),
        "floor": _floor,
    },
}


def _rounded(name: str) -> Callable[[Value, Value], Value]:
    text = f"{name}.rn.f32 $0, $1, $2;"
    return lambda a, b: asm(text, Float32(a), Float32(b), returns=[Float32], pure=True)[0]


def _unfused_log(x: Value) -> Value:
    return _UNFUSED["mul"](log2(x), 1 / LOG2_E)


#: Float operations that the compiler cannot fuse with their neighbours.
_UNFUSED: dict[str, Callable[..., Value]] = {name: _rounded(name) for name in ("add", "sub", "mul")}
_UNFUSED |= {"log": _unfused_log, "logaddexp": partial(_logaddexp, log=_unfused_log)}


def compute(op: str, kind: str, args: list[Value], unfused: bool = False) -> Value:
    if unfused and kind == FLOAT and op in _UNFUSED:
        return _UNFUSED[op](*args)
    return TYPES[kind]((_ANY_KIND.get(op) or _BY_KIND[kind][op])(*args))


def constant(kind: str, text: str) -> Value:
    if kind != FLOAT:
        return TYPES[kind](int(text))
    return Float32(number if abs(number := float(text)) < 2.0**128 else number * math.inf)


def cast(value: Value, source: str, target: str) -> Value:
    if target == BOOL:
        return compute("ne", BOOL, [value, TYPES[source](0)])
    if source == BOOL:
        return select(value, TYPES[target](1), TYPES[target](0))
    if source == FLOAT:  # unlike the DSL's cast, this is defined for any value
        text = f"cvt.rzi.s{TYPES[target].width}.f32 $0, $1;"
        result = asm(text, value, returns=[TYPES[target]], pure=True)[0]
        if target == LONG:  # NaN gives 0 only in the conversion to 32 bits
            result = select(value == value, result, 0)
        return result
    return TYPES[target](value)


def load(address: Value, dtype: str) -> Value:
    kind = {"float32": Float32, "int64": Int64}.get(dtype, Int32)
    (value,) = asm(f"ld.global.{_LOADS[dtype]} $0, [$1];", address, returns=[kind], pure=True)
    if dtype in ("float16", "bfloat16"):
        return unpack(value, dtype)[0]
    return value != 0 if dtype == "bool" else value


def add_to(address: Value, value: Value, when: Value) -> None:
    """An atomic float32 sum. Hidden keys give zeros, which are left out."""
    is_needed = when & compute("ne", BOOL, [value, Float32(0.0)])
    asm("red.global.add.f32 [$0], $1;", address, value, when=is_needed)
