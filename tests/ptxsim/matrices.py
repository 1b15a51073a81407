"""Matrices in shared memory, as the descriptors of WGMMA and tcgen05.mma lay them out."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .errors import UndefinedBehaviour, Unsupported
from .memory import SharedMemory
from .numerics import bits_type, widen_bits
from .races import Access, Clock, Footprint
from .tensormap import swizzled

K_BYTES = 32  # one instruction's share of the sum


class Descriptor(NamedTuple):
    start: int
    leading: int
    stride: int
    swizzle: int


def _fields(bits: int, swizzle: int, understood: int) -> Descriptor:
    if other := bits & ~(understood | 0x3FFF_3FFF_3FFF):
        raise Unsupported(f"bits {other:#x} of the matrix descriptor {bits:#x}")
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    return Descriptor(start, leading, stride, swizzle)


@lru_cache(maxsize=1 << 12)
def wgmma_descriptor(bits: int) -> Descriptor:
    return _fields(bits, (0, 128, 64, 32)[bits >> 62], 3 << 62)


@lru_cache(maxsize=1 << 12)
def tcgen05_descriptor(bits: int) -> Descriptor:
    if bits >> 46 & 7 != 1:
        raise UndefinedBehaviour(f"bits 46 to 48 of the matrix descriptor {bits:#x} must be 1")
    return _fields(bits, (0, 128, 64, 32)[bits >> 62], 3 << 62 | 1 << 46)


def chunk_offsets(
    descriptor: Descriptor, rows: range, transposed: bool = False, size: int = 1
) -> np.ndarray:
    """The manual's canonical layouts, in chunks of 16 bytes: (row, K) if K-major, else (K, row)."""
    start, leading, stride, swizzle = descriptor
    if not transposed:
        row, chunk = np.array(rows)[:, None], np.arange(K_BYTES // 16)
        offsets = (
            row // 8 * stride + row % 8 * (swizzle or 16) + chunk * (16 if swizzle else leading)
        )
    else:
        k, chunk = np.arange(K_BYTES // size)[:, None], np.array(rows[:: 16 // size]) * size // 16
        if swizzle:
            across = swizzle // 16
            offsets = k // 8 * stride + k % 8 * swizzle
            offsets = offsets + chunk // across * leading + chunk % across * 16
        else:
            offsets = k // 8 * leading + k % 8 * 16 + chunk * stride
    return swizzled(start + offsets, swizzle)


class Matrix:
    """Some M or N rows of an operand, over the K of a chain of instructions."""

    def __init__(
        self, descriptors: tuple[Descriptor, ...], rows: range, transposed: bool, kind: str
    ) -> None:
        self._bits = bits_type(kind)
        size = self._bits.itemsize
        parts = [chunk_offsets(descriptor, rows, transposed, size) for descriptor in descriptors]
        offsets = np.concatenate(parts, axis=0 if transposed else 1)
        self._chunks = offsets >> 4
        self._bounds = int(offsets.min()), int(offsets.max()) + 16
        self._footprint = Footprint(offsets, 16)
        self._transposed = transposed
        self._kind = kind

    def read(self, memory: SharedMemory, access: Access, clock: Clock) -> np.ndarray:
        """As float32, of shape (rows, K)."""
        memory.check_bounds(*self._bounds)
        memory.record(self._footprint, access, clock)
        values = memory.matrices.get(self)  # several warps read the same B
        if values is None:
            bits = memory.chunks.take(self._chunks).view(self._bits)
            values = memory.matrices[self] = widen_bits(bits, self._kind)
        return values.T if self._transposed else values


matrix = lru_cache(maxsize=1 << 11)(Matrix)
