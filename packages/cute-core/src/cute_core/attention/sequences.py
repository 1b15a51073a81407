"""Where each request's tokens lie, for queries and for keys."""

from collections.abc import Sequence
from typing import Any

from ..fast_math import clamp, on_host, select
from ..record import Address, Record


def entry(array: Address, index: Any, wanted: Any, default: Any) -> Any:
    """`array[index]` if the array is given and `wanted`, else `default`.

    The array must not change while the kernel runs, so that the compiler may merge equal reads.
    """
    if isinstance(array, Sequence) or (on_host(array) and array == 0):
        return array[index] if array and wanted else default
    from ..ptx import TYPES, asm

    address = array + TYPES["i64"](index) * 4
    text, fallback = "ld.global.b32 $0, [$1];", [TYPES["i32"](default)]
    return asm(text, address, updates=fallback, when=(array != 0) & wanted, pure=True)[0]


class Span(Record):
    """One request's tokens."""

    batch: int  # index on the tensor's batch axis; 0 for a ragged tensor
    offset: int  # index of its first token on the token axis
    length: int  # tokens in use
    capacity: int  # tokens that belong to it, in use or not


class Sequences(Record):
    """The requests in a dense tensor or, with `cu_seqlens`, in a ragged one.

    `seqused` wins for the length. Whatever the arrays hold, a span stays inside the tensor.
    """

    batch: int
    tokens: int  # the size of the token axis: per request if dense, in all if ragged
    cu_seqlens: Address = 0
    seqused: Address = 0

    #: A ragged tensor's tokens after the last request, and those before the first, can be read as
    #: requests `batch` and `batch + 1`, of length 0. Later requests have no room either.
    MARGINS = 2

    @property
    def is_ragged(self) -> Any:
        return isinstance(self.cu_seqlens, Sequence) or self.cu_seqlens != 0

    def prefetch(self, request: Any) -> None:
        """In a kernel: start to fetch what `read` needs for this request and those near it."""
        from ..ptx import TYPES, asm

        for array in (self.cu_seqlens, self.seqused):
            if not on_host(array):
                address, exists = array + TYPES["i64"](request) * 4, request < self.batch
                asm("prefetch.global.L1 [$0];", address, when=(array != 0) & exists)

    def read(self, request: Any, covered: Any = 0) -> Span:
        """Read a request's span from memory: do it once a tile.

        The last margin starts no earlier than `covered`, the end of the furthest request: some
        servers pad the offsets with 0 or -1.
        """
        start, end, used = self._entries(request)
        offset = clamp(start, select(request == self.batch, covered, 0), self.tokens)
        capacity = clamp(end, offset, self.tokens) - offset
        batch = select(self.is_ragged, 0, select(request < self.batch, request, 0))
        return Span(batch, offset, clamp(used, 0, capacity), capacity)

    def overflows(self, request: Any) -> Any:
        """Whether the request claims tokens that it does not have, so that `read` cuts it short."""
        start, end, used = self._entries(request)
        by_length = (used > 0) & ((start < 0) | (used > self.read(request).capacity))
        by_offsets = (end > start) & ((start < 0) | (end > self.tokens))
        has_lengths = isinstance(self.seqused, Sequence) or self.seqused != 0
        return (request < self.batch) & select(has_lengths, by_length, by_offsets)

    def _entries(self, request: Any) -> tuple[Any, Any, Any]:
        """Its start, its end and its length in use, as the arrays have them."""
        real, is_head = request < self.batch, request == self.batch + 1
        start = entry(self.cu_seqlens, request, request <= self.batch, 0)
        unlisted_end = select(request < self.batch + select(self.is_ragged, 1, 0), self.tokens, 0)
        end = entry(self.cu_seqlens, select(real, request + 1, 0), real | is_head, unlisted_end)
        return start, end, entry(self.seqused, request, real, select(real, self.tokens, 0))
