"""If the dQ accumulator is not cleared, the first warp to reach a row stores, and later ones add.

A warp *claims* its rows, writes those that were unclaimed, and then marks them as *written*.
Meanwhile it must not wait for another CTA, as those wait for it.
"""

from cutlass import Boolean, Int32, cute

from cute_core import Long, Record
from cute_core.fast_math import clamp, select
from cute_core.ptx import Value, asm

from ...scratch import CLAIMED, MARK_ROWS, WRITTEN, Scratch


class RowMarks(Record):
    """Those of a slice of dQ. Each of the first lanes has a word of them."""

    address: Long
    bits: int  # the slice's rows in this lane's word

    @classmethod
    def of(cls, scratch: Scratch, head: Value, row: Value, rows: Value, chunk: Value) -> "RowMarks":
        first = (row & -MARK_ROWS) + cute.arch.lane_idx() * MARK_ROWS
        bits = _low_bits(row + rows - first) & ~_low_bits(row - first)
        return cls(scratch.marks_at(head, first, chunk), bits)

    def are_written(self) -> Value:
        """If so, this warp may add to the rows."""
        text = "ld.acquire.gpu.global.b32 $0, [$1];"
        (word,) = asm(text, self.address + WRITTEN, updates=[Int32(0)], when=self.bits != 0)
        cute.arch.sync_warp()
        asm("fence.proxy.async.global;")
        return self.cover(word)

    @cute.jit
    def wait(self) -> None:
        done = Boolean(False)
        while ~done:
            done = self.are_written()

    def claim(self) -> Value:
        """The bits of the rows that this warp must write."""
        text = "atom.relaxed.gpu.global.or.b32 $0, [$1], $2;"
        operands = self.address + CLAIMED, self.bits
        (word,) = asm(text, *operands, updates=[Int32(0)], when=self.bits != 0)
        return self.bits & ~word

    def cover(self, bits: Value) -> Value:
        """Whether the lanes' `bits` include all the rows."""
        return Boolean(cute.arch.vote_all_sync(bits & self.bits == self.bits))

    def publish(self, bits: Value) -> None:
        """Mark these rows as written, once this warp's stores are complete."""
        cute.arch.cp_async_bulk_wait_group(0)
        asm("fence.proxy.async.global;")
        cute.arch.sync_warp()
        asm("red.release.gpu.global.or.b32 [$0], $1;", self.address + WRITTEN, bits, when=bits != 0)


def _low_bits(count: Value) -> Value:
    return select(count < MARK_ROWS, (Int32(1) << clamp(count, 0, MARK_ROWS - 1)) - 1, -1)
