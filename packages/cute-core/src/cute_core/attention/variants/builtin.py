"""The variants that models use most."""

import math
from numbers import Real
from typing import Any

from ...runtime.checks import expect
from ..numbers import DTYPES
from .values import dtype_of, is_tensor
from .variant import Variant


def _number(name: str, value: Any) -> float:
    """Always a float, so that 50 and 50.0 share a kernel."""
    expect(isinstance(value, (int, float, Real)), name, "be a number", type(value), TypeError)
    expect(-math.inf < value < math.inf, name, "be finite", value)
    return float(value)


def _floats(name: str, tensor: Any) -> Any:
    expect(is_tensor(tensor), name, "be a tensor", type(tensor), TypeError)
    dtype = dtype_of(tensor)
    expect(dtype in (*DTYPES, "float64"), name, f"be one of {', '.join(DTYPES)}", dtype, TypeError)
    return tensor


class SoftCap(Variant):
    """`cap * tanh(score / cap)`."""

    def __init__(self, cap: float) -> None:
        self.cap = _number("cap", cap)
        expect(1e-30 <= cap <= 1e30, "cap", "be positive, from 1e-30 to 1e30", cap)

    def score(self, score: Any, at: Any) -> Any:
        return abs(self.cap) * (score / self.cap).tanh()  # known to be positive, it costs nothing


class Alibi(Variant):
    """Subtracts `slopes[head] * |query - key|`."""

    def __init__(self, slopes: Any) -> None:
        self.slopes = _floats("slopes", slopes)

    def check(self, heads: int) -> None:
        if (shape := tuple(self.slopes.shape)) != (heads,):
            raise ValueError(f"slopes must have shape (heads,) = {(heads,)}, got {shape}")

    def score(self, score: Any, at: Any) -> Any:
        return score - self.slopes[at.head] * abs(at.query - at.key)


class RelativeBias(Variant):
    """Adds `table[head, clamp(key - query, -r, r) + r]`, for a table of `(heads, 2 * r + 1)`."""

    def __init__(self, table: Any) -> None:
        self.table = _floats("table", table)

    def check(self, heads: int) -> None:
        shape = tuple(self.table.shape)
        if len(shape) != 2 or shape[0] != heads or shape[1] % 2 == 0:
            raise ValueError(f"table must have shape ({heads}, 2 * r + 1), got {shape}")

    def score(self, score: Any, at: Any) -> Any:
        centre = self.table.shape[1] >> 1
        return score + self.table[at.head, at.key + (centre - at.query)]  # indices are clamped


class Sigmoid(Variant):
    """Weights of `sigmoid(score + bias)`, which are not normalised."""

    def __init__(self, bias: float = 0.0) -> None:
        self.bias = _number("bias", bias)

    def weight(self, score: Any, at: Any) -> Any:
        return (score + self.bias).sigmoid()


class Sink(Variant):
    """What `sink=` means. A kernel that has no later step applies it without being told."""

    def __init__(self, logits: Any) -> None:
        self.logits = logits

    def statistics(self, lse: Any, at: Any) -> Any:
        return lse.logaddexp(self.logits[at.head])
