"""The workspace that the three kernels share. A *row* is a query token, counted over the batch."""

from typing import Any, NamedTuple

from cute_core import Address, Record
from cute_core.device.tma import CHUNK
from cute_core.record import Long

STATISTICS_BYTES = 8  # a row's LSE, in log2 units, and its delta
#: Past this size an LSE is kept apart, with its residual, and subtracted from the scores first.
#: The statistics then hold -0.0, which leaves nothing to subtract, and has these bits.
LARGE_LSE, LARGE_MARK = 1024.0, -(1 << 31)
DQ_ACCUM_BYTES = 4 * CHUNK  # of a row, in one chunk of channels
#: A thread of `after` takes so many channels, which lie together.
RUN = 16
DQ_REDUCERS = 2  # warps of a CTA that add to the sums


class Parts(NamedTuple):
    counters: Any  # the next tile; for a deterministic call, then the turns
    statistics: Any
    dq_accum: Any
    partial_k: Any  # if several tiles share a key head: each one's gradients, in 16 bits
    partial_v: Any


class Scratch(Record):
    """Requests are not padded, so a block of rows may start anywhere."""

    counters: Address
    statistics: Address  # for each head: by row, and then the large LSEs by row
    dq_accum: Address  # of the queries' gradients, in float32, by head, chunk and row
    rows: Long
    chunks: int
    slots: Long  # for a head's blocks of queries; 0 unless the call is deterministic

    def statistics_at(self, head: Any, row: Any) -> Any:
        return self.statistics + (2 * self.rows * head + row) * STATISTICS_BYTES

    def large_lse_at(self, head: Any, row: Any) -> Any:
        return self.statistics_at(head, row) + self.rows * STATISTICS_BYTES

    def dq_accum_at(self, head: Any, chunk: Any, row: Any) -> Any:
        return self.dq_accum + (self.rows * (head * self.chunks + chunk) + row) * DQ_ACCUM_BYTES

    def turn_at(self, head: Any, slot: Any, reducer: Any) -> Any:
        """It counts the key blocks that have added to a block of queries."""
        return self.counters + ((self.slots * head + slot) * DQ_REDUCERS + reducer + 1) * 4


def offset_in_dq_accum(row: Any, channel: Any) -> Any:
    """In bytes, within a chunk. The order suits Hopper's accumulators and shared memory's banks."""
    return ((channel & -RUN) * 4 + (channel & 7) * 8 + (channel >> 1 & 4)) ^ ((row & 6) << 4)
