"""The workspace that the three kernels share. A *row* is a query token, counted over the batch."""

from typing import Any, NamedTuple

from cute_core import Address, Record
from cute_core.record import Long
from cute_core.tma import CHUNK

STATISTICS_BYTES = 8  # a row's LSE, in log2 units, and its delta
#: Past this size an LSE is kept apart, with its residual, and subtracted from the scores first.
#: The statistics then hold -0.0, which leaves nothing to subtract, and has these bits.
LARGE_LSE, LARGE_MARK = 1024.0, -(1 << 31)
SUMS_BYTES = 4 * CHUNK  # of a row, in one chunk of channels
#: A thread of `after` takes so many channels, which lie together.
RUN = 16
ADDERS = 2  # warps of a CTA that add to the sums


class Parts(NamedTuple):
    counters: Any  # the next tile; for a deterministic call, then the turns
    statistics: Any
    sums: Any
    partial_k: Any  # if several tiles share a key head: each one's gradients, in 16 bits
    partial_v: Any


class Scratch(Record):
    """Requests are not padded, so a block of rows may start anywhere."""

    counters: Address
    statistics: Address  # for each head: by row, and then the large LSEs by row
    sums: Address  # of the queries' gradients, in float32, by head, chunk and row
    rows: Long
    chunks: int
    slots: Long  # for a head's blocks of queries; 0 unless the call is deterministic

    def statistics_at(self, head: Any, row: Any) -> Any:
        return self.statistics + (2 * self.rows * head + row) * STATISTICS_BYTES

    def large_lse_at(self, head: Any, row: Any) -> Any:
        return self.statistics_at(head, row) + self.rows * STATISTICS_BYTES

    def sums_at(self, head: Any, chunk: Any, row: Any) -> Any:
        return self.sums + (self.rows * (head * self.chunks + chunk) + row) * SUMS_BYTES

    def turn_at(self, head: Any, slot: Any, adder: Any) -> Any:
        """It counts the key blocks that have added to a block of queries."""
        return self.counters + ((self.slots * head + slot) * ADDERS + adder + 1) * 4


def offset_in_sums(row: Any, channel: Any) -> Any:
    """In bytes, within a chunk. The order suits Hopper's accumulators and shared memory's banks."""
    return ((channel & -RUN) * 4 + (channel & 7) * 8 + (channel >> 1 & 4)) ^ ((row & 6) << 4)
