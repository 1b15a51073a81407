"""Integer arithmetic, logic and bit manipulation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from ..decode import Decoder, Formula, decodes
from ..registers import TYPES, width_of

SIGNED = ("s16", "s32", "s64")
INTEGERS = (*SIGNED, "u16", "u32", "u64")
BITS = ("b16", "b32", "b64")


def _divide(a: ndarray, b: ndarray) -> ndarray:
    """Towards zero. A zero divisor gives an unspecified value, not a fault."""
    quotient: ndarray = (a - np.fmod(a, b)) // b
    return np.where(b == 0, ~np.zeros_like(quotient), quotient)


_BINARY: dict[str, Callable[..., ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": np.fmod,
}


def arithmetic(d: Decoder) -> Formula:
    """The integer half of the opcodes that `floating` registers."""
    if d.name in ("abs", "neg"):
        kind = d.choose(*SIGNED)
        return d.formula(np.abs if d.name == "abs" else np.negative, kind, kind)
    kind = d.choose(*INTEGERS)
    if d.name in ("mul", "mad"):
        return _multiply(d, kind)
    if d.name in ("min", "max") and kind == "s32" and d.flag("relu"):
        extreme = _BINARY[d.name]
        return d.formula(lambda a, b: np.maximum(extreme(a, b), 0), kind, kind, kind)
    return d.formula(_BINARY[d.name], kind, kind, kind)


@decodes("rem")
def _remainder(d: Decoder) -> Formula:
    return arithmetic(d)


def _multiply(d: Decoder, kind: str) -> Formula:
    width = width_of(kind)
    part = d.choose("lo", "hi", "wide") if width < 64 else d.choose("lo", "hi")
    doubled = f"{kind[0]}{2 * width}"
    wide = TYPES[doubled][1] if width < 64 else object

    def product(a: ndarray, b: ndarray) -> ndarray:
        if part == "lo":
            return a * b
        full: ndarray = a.astype(wide) * b.astype(wide)
        return full if part == "wide" else (full >> width).astype(a.dtype)

    result = doubled if part == "wide" else kind
    if d.name == "mul":
        return d.formula(product, result, kind, kind)
    return d.formula(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@decodes("and", "or", "xor", "not")
def _logic(d: Decoder) -> Formula:
    kind = d.choose("pred", *BITS)
    if d.name == "not":
        return d.formula(np.invert, kind, kind)
    return d.formula(getattr(np, f"bitwise_{d.name}"), kind, kind, kind)


@decodes("lop3")
def _lookup_logic(d: Decoder) -> Formula:
    def compute(a: ndarray, b: ndarray, c: ndarray, table: ndarray) -> ndarray:
        result = np.zeros_like(a)
        for entry in range(8):
            chosen = (a if entry & 4 else ~a) & (b if entry & 2 else ~b) & (c if entry & 1 else ~c)
            result = result | chosen * (table >> entry & 1)
        return result

    return d.formula(compute, d.choose("b32"), "b32", "b32", "b32", "b32")


@decodes("shl", "shr")
def _shift(d: Decoder) -> Formula:
    kind = d.choose(*BITS) if d.name == "shl" else d.choose(*BITS, *INTEGERS)
    shift = np.left_shift if d.name == "shl" else np.right_shift
    if kind in ("b32", "u32"):  # NumPy, like PTX, shifts everything out past the width
        return d.formula(shift, kind, kind, "u32")
    return d.formula(lambda a, b: shift(a, np.minimum(b, 64).astype(a.dtype)), kind, kind, "u32")


@decodes("shf")
def _funnel_shift(d: Decoder) -> Formula:
    left, clamp = d.choose("l", "r") == "l", d.choose("clamp", "wrap") == "clamp"

    def compute(low: ndarray, high: ndarray, count: ndarray) -> ndarray:
        count = np.minimum(count, 32) if clamp else count & 31
        return (high.astype(np.uint64) << 32 | low) >> (32 - count if left else count)

    return d.formula(compute, d.choose("b32"), "b32", "b32", "u32")


def _bit_length(a: ndarray) -> ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.int64)


@decodes("popc", "clz")
def _count_bits(d: Decoder) -> Formula:
    kind = d.choose("b32", "b64")
    if d.name == "popc":
        return d.formula(np.bitwise_count, "u32", kind)
    return d.formula(lambda a: width_of(kind) - _bit_length(a), "u32", kind)


@decodes("bfind")
def _find_top_bit(d: Decoder) -> Formula:
    as_shift, kind = d.flag("shiftamt"), d.choose("u32", "u64", "s32", "s64")

    def compute(a: ndarray) -> ndarray:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, -1, width_of(kind) - length if as_shift else length - 1)

    return d.formula(compute, "u32", kind)


@decodes("brev")
def _reverse_bits(d: Decoder) -> Formula:
    kind = d.choose("b32", "b64")
    top = width_of(kind) - 1
    return d.formula(lambda a: sum((a >> i & 1) << top - i for i in range(top + 1)), kind, kind)


@decodes("bfe")
def _extract_field(d: Decoder) -> Formula:
    kind = d.choose("u32", "u64", "s32", "s64")

    def compute(a: ndarray, start: ndarray, length: ndarray) -> ndarray:
        spare = (width_of(kind) - np.minimum(length & 255, width_of(kind))).astype(a.dtype)
        field = a >> (start & 255).astype(a.dtype) << spare >> spare
        return np.where(length & 255, field, 0)

    return d.formula(compute, kind, kind, "u32", "u32")


@decodes("bfi")
def _insert_field(d: Decoder) -> Formula:
    kind = d.choose("b32", "b64")

    def compute(field: ndarray, base: ndarray, start: ndarray, length: ndarray) -> ndarray:
        mask = (np.ones_like(base) << (length & 255)) - 1 << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return d.formula(compute, kind, kind, kind, "u32", "u32")


@decodes("prmt")
def _permute_bytes(d: Decoder) -> Formula:
    def compute(low: ndarray, high: ndarray, selectors: ndarray) -> ndarray:
        pool = high.astype(np.uint64) << 32 | low
        result = np.zeros_like(pool)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = pool >> 8 * (selector & 7) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result

    return d.formula(compute, d.choose("b32"), "b32", "b32", "b32")
