"""Floating-point formats and roundings that NumPy lacks."""

from __future__ import annotations

import numpy as np

_SMALLEST_NORMAL = np.float32(2.0**-126)


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def to_bf16(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest bfloat16, ties to even."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = (bits + ((bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = 0x7FFF
    return rounded


def widen_bits(bits: np.ndarray, kind: str) -> np.ndarray:
    """The float32 values of uint16 that hold a bf16 or f16."""
    return from_bf16(bits) if kind == "bf16" else _F16_VALUES.take(bits)


def narrow_bits(values: np.ndarray, kind: str) -> np.ndarray:
    return to_bf16(values) if kind == "bf16" else values.astype(np.float16).view(np.uint16)


# A table is faster than NumPy's conversion.
_F16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def flush(values: np.ndarray) -> np.ndarray:
    """Subnormal float32 to a zero of the same sign."""
    return values * (np.abs(values) >= _SMALLEST_NORMAL)


def saturate(values: np.ndarray) -> np.ndarray:
    """Clamp to [0, 1], and NaN to 0."""
    return np.fmin(np.fmax(values, 0), 1)


def round_sum(a: np.ndarray, b: np.ndarray, mode: str) -> np.ndarray:
    """The float32 of the exact sum of two float64, towards zero (rz), down (rm) or up (rp)."""
    total = a + b
    b_part = total - a
    lost = (a - (total - b_part)) + (b - b_part)  # what float64 itself rounded away
    nearest = total.astype(np.float32)
    excess = (nearest - total) - lost
    down = {"rm": True, "rp": False, "rz": total > 0}[mode]
    neighbour = np.nextafter(nearest, np.where(down, np.float32(-np.inf), np.float32(np.inf)))
    rounded = np.where(np.where(down, excess > 0, excess < 0), neighbour, nearest)
    if mode == "rm":  # here alone, terms that cancel give -0
        rounded = np.where(total == 0, -(-a - b), rounded).astype(np.float32)
    return rounded
