"""Sets of a warp's lanes, interned so that each form of a set is computed once."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

WARP_SIZE = 32
ALL_BITS = (1 << WARP_SIZE) - 1
LANE = np.arange(WARP_SIZE)


class Lanes:
    __slots__ = ("bits", "first", "full", "index", "mask", "numbers")

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.full = bits == ALL_BITS
        self.mask = (bits >> LANE & 1).astype(bool)
        self.numbers: list[int] = np.flatnonzero(self.mask).tolist()
        self.first = self.numbers[0] if bits else -1
        self.index: slice | np.ndarray = slice(None) if self.full else np.flatnonzero(self.mask)


lanes_of = lru_cache(maxsize=1 << 14)(Lanes)


@lru_cache(maxsize=1 << 14)
def true_bits(predicate: bytes) -> int:
    """The lanes in which a predicate register, given as its bytes, is true."""
    return sum(1 << lane for lane, value in enumerate(predicate) if value)
