"""The workspace that the three kernels share. A *row* is a query token, counted over the batch."""

from typing import Any

from cute_core import Address, Record, Static
from cute_core.device.tma import CHUNK
from cute_core.fast_math import divide
from cute_core.record import Long

STATISTICS_BYTES = 8  # a row's LSE, in log2 units, and its delta
#: Past this size an LSE is kept apart, with its residual, and subtracted from the scores first.
#: The statistics then hold -0.0, which leaves nothing to subtract, and has these bits.
LARGE_LSE, LARGE_MARK = 1024.0, -(1 << 31)
DQ_ACCUM_BYTES = 4 * CHUNK  # of a row, in one chunk of channels
#: A thread of the postprocess kernel takes so many channels, which lie together.
RUN = 16
DQ_REDUCERS = 2  # on Hopper, the warps of a CTA that add to the dQ accumulator
STRIP = CHUNK // 2  # channels
STRIP_BYTES = 4 * STRIP
MARK_ROWS = 32  # in a word of marks
MARKED_CHUNKS = 2  # at most
CLAIMED, WRITTEN = 0, 4  # the bytes at which a chunk's two words for the same rows start
MARK_WORDS = 2 * MARKED_CHUNKS  # for those rows
SINK_SUMS = 4  # for each key


class HeadWords(Record):
    """Words for each head among the counters, so that the preprocess clears them."""

    start: Long  # in words
    words: Long  # of a head; 0 if this call needs none


class Scratch(Record):
    """Requests are not padded, so a block of rows may start anywhere."""

    counters: Address  # the next tile's; then those of `semaphore_at`, `marks` and `sink_sums`
    statistics: Address  # for each head: by row, and then the large LSEs by row
    dq_accum: Address  # float32, by head, chunk or strip of channels, and row
    rows: Long
    chunks: int
    semaphores: Long  # of a head, for its blocks of queries; 0 unless the call is deterministic
    #: The order within either suits the accumulators of one chip, and shared memory's banks.
    dq_in_strips: Static[bool]
    #: Bits that say what is written of the dQ accumulator, unless the preprocess clears it.
    marks: HeadWords | None
    #: float32, by key: the parts of a sink's gradient that the main kernel sums.
    sink_sums: HeadWords | None

    @property
    def is_cleared(self) -> Any:
        """Whether the preprocess fills the dQ accumulator with zeros."""
        return self.marks is None or self.marks.words == 0

    @property
    def has_sink_sums(self) -> Any:
        return self.sink_sums is not None and self.sink_sums.words != 0

    def statistics_at(self, head: Any, row: Any) -> Any:
        return self.statistics + (2 * self.rows * head + row) * STATISTICS_BYTES

    def large_lse_at(self, head: Any, row: Any) -> Any:
        return self.statistics_at(head, row) + self.rows * STATISTICS_BYTES

    def dq_accum_at(self, head: Any, chunk: Any, row: Any) -> Any:
        return self.dq_accum + (self.rows * (head * self.chunks + chunk) + row) * DQ_ACCUM_BYTES

    def strip_at(self, head: Any, strip: Any, row: Any) -> Any:
        return self.dq_accum + (self.rows * (2 * head * self.chunks + strip) + row) * STRIP_BYTES

    def semaphore_at(self, head: Any, block: Any, reducer: Any) -> Any:
        """It counts the warps that have added to a block of queries."""
        return self.counters + ((self.semaphores * head + block) * DQ_REDUCERS + reducer + 1) * 4

    def marks_at(self, head: Any, row: Any, chunk: Any) -> Any:
        return self._word_at(self.marks, head, divide(row, MARK_ROWS)[0] * MARK_WORDS + 2 * chunk)

    def sink_sums_at(self, head: Any, key: Any) -> Any:
        """Keys are counted over the batch, as rows are."""
        return self._word_at(self.sink_sums, head, key, SINK_SUMS)

    def _word_at(self, part: Any, head: Any, index: Any, size: int = 1) -> Any:
        from cutlass import Int64

        return self.counters + (part.start + part.words * head + Int64(index) * size) * 4


def offset_in_dq_accum(row: Any, channel: Any) -> Any:
    """In bytes, within a chunk."""
    return ((channel & -RUN) * 4 + (channel & 7) * 8 + (channel >> 1 & 4)) ^ ((row & 6) << 4)


def offset_in_strip(row: Any, channel: Any) -> Any:
    return (channel * 4) ^ ((row & 7) << 4)
