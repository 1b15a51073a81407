"""The output of a very long row's earlier segments.

Published models say that Blackwell's tensor cores truncate when they add to an accumulator, as
Hopper's do. Over a million keys whose values have one sign, that loses 0.7%. So after each segment
the accumulator is added here, with rounding, and starts again from zero. That is rare enough for
the subtotal to live in local memory.
"""

import cutlass
from cutlass import Float32, Int64, cute

from ...device.sm100 import tmem
from ...device.sm100.tcgen05 import fence_before_sync
from ...ptx import Value, asm, operands
from ...record import Long, Record, Static

_HEADER = 4  # words before the channels; the first is the rescaling that they still need
_PIECE = 32  # channels in registers at a time


def _load(address: Value, when: Value) -> tuple[Value, ...]:
    """Unless `when`, zeros."""
    text = f"ld.local.v4.f32 {operands(0, 4)}, [$4];"
    return asm(text, address, updates=[Float32(0.0)] * 4, when=when)


def _store(address: Value, values: list[Value]) -> None:
    asm(f"st.local.v4.f32 [$0], {operands(1, 4)};", address, *map(Float32, values))


class SegmentSum(Record):
    """One row's. `output` is always the thread's accumulator in tensor memory."""

    address: Long
    channels: Static[int]

    @classmethod
    def reserve(cls, rows: int, channels: int) -> "SegmentSum":
        """The first of the thread's `rows`."""
        words = rows * (_HEADER + channels)
        text = f".local .align 16 .b32 subtotal[{words}];\nmov.u64 $0, subtotal;"
        return cls(asm(text, returns=[Int64])[0], channels)

    def of_row(self, row: Value) -> "SegmentSum":
        return self.replace(address=self.address + Int64(4 * (_HEADER + self.channels) * row))

    def rescale(self, factor: Value, exists: Value) -> None:
        self._set_pending(self._pending(exists) * factor)

    @cute.jit
    def take(self, output: Value, factor: Value, exists: Value) -> None:
        """Add the accumulator, and rescale the sum by `factor`."""
        pending = self._pending(exists)
        for channel in cutlass.range(0, self.channels, _PIECE, unroll=1):
            self._write(channel, self._sums(output, channel, pending, exists))
        self._set_pending(factor)
        fence_before_sync()

    @cute.jit
    def give_back(self, output: Value) -> None:
        """Make the accumulator the sum over the whole row."""
        pending = self._pending(True)
        for channel in cutlass.range(0, self.channels, _PIECE, unroll=1):
            tmem.store(output + channel, self._sums(output, channel, pending, True))
        tmem.finish_stores()

    def _pending(self, exists: Value) -> Value:
        return _load(self.address, exists)[0]

    def _set_pending(self, factor: Value) -> None:
        _store(self.address, [factor, 0.0, 0.0, 0.0])

    def _at(self, channel: Value) -> Value:
        return self.address + Int64(4 * (_HEADER + channel))

    def _sums(self, output: Value, channel: Value, pending: Value, exists: Value) -> list[Value]:
        fresh, start = tmem.load(output + channel, _PIECE), self._at(channel)
        earlier = (x for i in range(0, _PIECE, 4) for x in _load(start + 4 * i, exists))
        return [cute.math.fma(old, pending, new) for old, new in zip(earlier, fresh, strict=True)]

    def _write(self, channel: Value, values: list[Value]) -> None:
        for i in range(0, _PIECE, 4):
            _store(self._at(channel) + 4 * i, values[i : i + 4])
