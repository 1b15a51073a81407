"""Tiled tensor maps, and the swizzles that TMA and the tensor cores share."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from .errors import BadLaunch, UndefinedBehaviour, Unsupported
from .memory import GlobalMemory

SIZE = 128
# The driver's encoding is opaque, so this one is our own. It stays within the first 64 bytes,
# which are all that the DSL copies of a map: tag, rank, element bytes, swizzle, address, sizes
# less one, box sizes less one, then strides in 40 bits each.
_HEADER = struct.Struct("<4s3BQ5I5B")
_TAG = b"tmap"
_STRIDE_BYTES = 5

Offsets = TypeVar("Offsets", int, np.ndarray)


def swizzled(offsets: Offsets, swizzle: int) -> Offsets:
    """Shared-memory offsets under a swizzle of 0 (none), 32, 64 or 128 bytes."""
    return offsets ^ (offsets >> 3 & swizzle - 16) if swizzle else offsets


@dataclass(frozen=True)
class TensorMap:
    """Innermost axis first. That axis is contiguous, so `strides` (in bytes) has one entry less."""

    address: int
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.element_bytes

    def check(self) -> None:
        """The rules of cuTensorMapEncodeTiled."""
        rank, row = len(self.sizes), self.box[0] * self.element_bytes
        rules = {
            "1 to 5 axes": 1 <= rank <= 5 and rank == len(self.box) == len(self.strides) + 1,
            "elements of 1, 2, 4 or 8 bytes": self.element_bytes in (1, 2, 4, 8),
            "an address aligned to 16 bytes": self.address % 16 == 0,
            "sizes from 1 to 2^32": all(1 <= size <= 1 << 32 for size in self.sizes),
            "strides that are multiples of 16 below 2^40": all(
                stride % 16 == 0 and 0 <= stride < 1 << 40 for stride in self.strides
            ),
            "box sizes from 1 to 256": all(1 <= size <= 256 for size in self.box),
            "box rows that are multiples of 16 bytes": row % 16 == 0,
            "a swizzle of 0, 32, 64 or 128 bytes": self.swizzle in (0, 32, 64, 128),
            "box rows no longer than the swizzle": row <= (self.swizzle or row),
        }
        for rule, holds in rules.items():
            if not holds:
                raise BadLaunch(f"a tensor map needs {rule}: {self}")
        if row < self.swizzle:
            raise Unsupported(f"box rows shorter than the swizzle: {self}")

    def pack(self) -> bytes:
        padding = (1,) * (5 - len(self.sizes))
        header = _HEADER.pack(
            _TAG,
            len(self.sizes),
            self.element_bytes,
            self.swizzle,
            self.address % (1 << 64),
            *(size - 1 for size in (*self.sizes, *padding, *self.box, *padding)),
        )
        strides = b"".join(stride.to_bytes(_STRIDE_BYTES, "little") for stride in self.strides)
        return (header + strides).ljust(SIZE, b"\0")

    def window(
        self, memory: GlobalMemory, corner: list[int], *, writing: bool
    ) -> tuple[tuple[slice, ...], np.ndarray] | None:
        """The part of a box that is in bounds: its place in `new_box()`, and its global memory.

        Only that part has to lie in a tensor: a map may start before its tensor and end after it.
        """
        strides = (self.element_bytes, *self.strides)
        if corner[0] * self.element_bytes % 16:
            raise UndefinedBehaviour(f"the box at {corner} does not start on a 16-byte boundary")
        first, span = self.address, self.element_bytes
        inside = []
        for start, length, size, stride in zip(corner, self.box, self.sizes, strides, strict=True):
            low, high = max(start, 0), min(start + length, size)
            if low >= high:
                return None
            inside.append(slice(low - start, high - start))
            first += low * stride
            span += (high - low - 1) * stride
        first %= 1 << 64
        data, origin = memory.find(first, first + span, writing=writing)
        inside.reverse()
        shape = [part.stop - part.start for part in inside]
        element = f"u{self.element_bytes}"
        return tuple(inside), np.ndarray(shape, element, data, first - origin, strides[::-1])

    def new_box(self) -> np.ndarray:
        """Zeros, outermost axis first."""
        return np.zeros(self.box[::-1], f"u{self.element_bytes}")


@lru_cache(maxsize=256)
def unpack(packed: bytes) -> TensorMap:
    tag, rank, element_bytes, swizzle, address, *less_one = _HEADER.unpack_from(packed)
    if tag != _TAG:
        raise UndefinedBehaviour("this address holds no tensor map")
    starts = range(_HEADER.size, _HEADER.size + (rank - 1) * _STRIDE_BYTES, _STRIDE_BYTES)
    strides = tuple(int.from_bytes(packed[at : at + _STRIDE_BYTES], "little") for at in starts)
    sizes = tuple(size + 1 for size in less_one)
    return TensorMap(address, element_bytes, sizes[:rank], strides, sizes[5 : 5 + rank], swizzle)


@lru_cache(maxsize=1024)
def box_chunks(offset: int, size: int, swizzle: int) -> np.ndarray:
    """Where each 16 bytes of a box lie in shared memory, as indices of chunks."""
    return swizzled(np.arange(offset, offset + size, 16), swizzle) >> 4
