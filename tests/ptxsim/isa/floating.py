"""Floating-point arithmetic. `.approx` functions are computed more exactly than a GPU does."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from ..decode import Decoder, Formula, decodes
from ..numerics import flush, from_bf16, round_sum, saturate, to_bf16
from . import integer

FLOATS = ("f32", "f32x2", "f64", "f16", "f16x2", "bf16", "bf16x2")
Compute = Callable[..., ndarray]


def _in_format(compute: Compute, kind: str) -> Compute:
    """Compute 16-bit formats in float64, so that the result is rounded to them in effect once."""
    if kind.startswith("bf16"):
        return lambda *bits: to_bf16(compute(*(from_bf16(a).astype(np.float64) for a in bits)))
    if kind.startswith("f16"):
        return lambda *halves: compute(*(a.astype(np.float64) for a in halves))
    return compute


def _finish(d: Decoder, compute: Compute, kind: str, sources: int) -> Formula:
    """Apply `.ftz` and `.sat`, and take the operands."""
    exact = compute
    if kind in ("f32", "f32x2", "bf16", "bf16x2") and d.flag("ftz"):

        def flushed(*values: ndarray) -> ndarray:
            return flush(exact(*map(flush, values)))

        compute = flushed
    unclamped = compute
    if d.name in ("add", "sub", "mul", "fma", "mad") and d.flag("sat"):

        def clamped(*values: ndarray) -> ndarray:
            return saturate(unclamped(*values))

        compute = clamped
    return d.formula(_in_format(compute, kind), kind, *[kind] * sources)


def _product(a: ndarray, b: ndarray) -> ndarray:
    return np.multiply(a, b, dtype=np.float64)  # exact for float32


# Each operation as two float64 terms, whose sum is to be rounded.
_TERMS: dict[str, Callable[..., tuple[ndarray, ndarray]]] = {
    "add": lambda a, b: (a.astype(np.float64), b.astype(np.float64)),
    "sub": lambda a, b: (a.astype(np.float64), -b.astype(np.float64)),
    "mul": lambda a, b: (_product(a, b), np.copysign(0.0, _product(a, b))),
    "fma": lambda a, b, c: (_product(a, b), c.astype(np.float64)),
}
_NEAREST: dict[str, Compute] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: _product(a, b) + c,
}


@decodes("add", "sub", "mul", "fma", "mad")
def _arithmetic(d: Decoder) -> Formula:
    if d.name != "fma" and not set(d.modifiers) & set(FLOATS):
        return integer.arithmetic(d)
    name = "fma" if d.name == "mad" else d.name
    kind = d.choose(*(kind for kind in FLOATS if (name, kind) != ("fma", "f64")))
    mode = d.option("rn", "rz", "rm", "rp") if kind.startswith("f32") else d.option("rn")
    compute = _NEAREST[name]
    if mode and mode != "rn":

        def directed(*values: ndarray) -> ndarray:
            return round_sum(*_TERMS[name](*values), mode)

        compute = directed
    return _finish(d, compute, kind, 3 if name == "fma" else 2)


@decodes("min", "max")
def _extreme(d: Decoder) -> Formula:
    if (kind := d.option(*FLOATS)) is None:
        return integer.arithmetic(d)
    # Unless .NaN is given, a NaN loses to any number.
    pairwise = getattr(np, f"{d.name}imum" if d.flag("NaN") else f"f{d.name}")
    if kind == "f32" and len(d.operands) == 4:
        return _finish(d, lambda *values: functools.reduce(pairwise, values), kind, 3)
    return _finish(d, pairwise, kind, 2)


@decodes("abs", "neg")
def _sign(d: Decoder) -> Formula:
    if (kind := d.option(*FLOATS)) is None:
        return integer.arithmetic(d)
    return _finish(d, np.abs if d.name == "abs" else np.negative, kind, 1)


@decodes("copysign")
def _copy_sign(d: Decoder) -> Formula:
    kind = d.choose("f32", "f64")
    return d.formula(lambda sign, size: np.copysign(size, sign), kind, kind, kind)


@decodes("div")
def _divide(d: Decoder) -> Formula:
    if (kind := d.option("f32", "f64")) is None:
        return integer.arithmetic(d)
    d.choose("rn", "full", "approx")
    return _finish(d, np.divide, kind, 2)


_FUNCTIONS: dict[str, Compute] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}


@decodes(*_FUNCTIONS)
def _function(d: Decoder) -> Formula:
    d.choose("approx", "rn") if d.name in ("rcp", "sqrt") else d.choose("approx")
    kind = d.choose(*FLOATS)
    if (d.name, kind) == ("ex2", "f32") and d.flag("ftz"):
        # The hottest formula of all. A subnormal argument gives 1, flushed or not.
        return d.formula(lambda a: flush(np.exp2(a)), kind, kind)
    return _finish(d, _FUNCTIONS[d.name], kind, 1)
