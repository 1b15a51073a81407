"""Asynchronous products of 128 rows a CTA into tensor memory. One whole warp makes these calls."""

from cutlass import Boolean, Int16, Int32, cute

from ..descriptors import DEPTH, along_channels, along_rows
from ..ptx import Value, asm
from ..record import Record, Static

ROWS = 128
_VERSION = 1 << 14  # in a descriptor's upper word
_IN_CTA = (1 << 18) - 1  # in a cluster, a shared address also has the CTA's rank


def fence_before_sync() -> None:
    """Between finished tensor-memory accesses and the barrier that announces them."""
    asm("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    """Between a barrier and the tensor-memory accesses that it allows."""
    asm("tcgen05.fence::after_thread_sync;")


class TensorCores(Record):
    """With two `ctas`, each has its own rows of A and of the result, and half of B's columns."""

    dtype: Static[str]
    ctas: Static[int]

    def times_transposed(
        self, result: Value, a: Value, b: Value, b_rows: int, channels: int
    ) -> None:
        """Start `result = A @ B.T`, for tiles in shared memory."""
        lines = []
        for channel in range(0, channels, DEPTH):
            lines.append(along_channels("a", 1, ROWS, channel, _VERSION))
            lines.append(along_channels("b", 2, b_rows // self.ctas, channel, _VERSION))
            lines.append(self._instruction("a", b_rows, False, int(channel > 0)))
        self._issue(lines, result, (a & _IN_CTA) >> 4, (b & _IN_CTA) >> 4)

    def add_product(
        self, result: Value, a: Value, b: Value, b_rows: int, columns: int, rows: range, adds: Value
    ) -> None:
        """Start `result += A[:, rows] @ B[rows]` (`=` unless it `adds`), for A in tensor memory."""
        lines = []
        for row in rows[::DEPTH]:
            lines.append(along_rows("b", 2, b_rows, row, _VERSION))
            accumulates = "$3" if row == rows.start else 1
            lines.append(self._instruction(f"[$1 + {row // 2}]", columns, True, accumulates))
        self._issue(lines, result, a, (b & _IN_CTA) >> 4, Boolean(adds))

    def signal(self, barrier: Value) -> None:
        """Arrive on `barrier`, in each CTA, once all products started so far have finished."""
        text = f"tcgen05.commit.cta_group::{self.ctas}.mbarrier::arrive::one.shared::cluster"
        with cute.arch.elect_one():
            if self.ctas == 1:
                asm(f"{text}.b64 [$0];", barrier)
            else:
                asm(f"{text}.multicast::cluster.b64 [$0], $1;", barrier, Int16(0b11))

    def _instruction(self, a: str, columns: int, transposes_b: bool, accumulates: object) -> str:
        element = ("float16", "bfloat16").index(self.dtype)
        types = 1 << 4 | element << 7 | element << 10  # of the result (float32), A and B
        shape = transposes_b << 16 | columns >> 3 << 17 | ROWS * self.ctas >> 4 << 24
        mnemonic = f"tcgen05.mma.cta_group::{self.ctas}.kind::f16"
        return f"{mnemonic} [$0], {a}, b, {types | shape}, {accumulates};"

    def _issue(self, lines: list[str], result: Value, *operands: Value) -> None:
        with cute.arch.elect_one():
            text = "\n".join(["{", ".reg .b32 low;", ".reg .b64 a, b;", *lines, "}"])
            asm(text, Int32(result), *operands)
