"""Asynchronous products into tensor memory. One whole warp makes these calls."""

from cutlass import Boolean, Int16, Int32, cute

from ...ptx import Value, asm
from ...record import Record, Static
from ...runtime.tensors import E4M3, E5M2
from ..descriptors import DEPTH, along_channels, along_rows

LANES = 128
_TYPES = {"float16": ("f16", 0), "bfloat16": ("f16", 1), E4M3: ("f8f6f4", 0), E5M2: ("f8f6f4", 1)}
_VERSION = 1 << 14  # in a descriptor's upper word
_IN_CTA = (1 << 18) - 1  # in a cluster, a shared address also has the CTA's rank


def fence_before_sync() -> None:
    """Between finished tensor-memory accesses and the barrier that announces them."""
    asm("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    """Between a barrier and the tensor-memory accesses that it allows."""
    asm("tcgen05.fence::after_thread_sync;")


def _described(address: Value) -> Value:
    return (address & _IN_CTA) >> 4


class TensorCores(Record):
    """With two `ctas`, each has its own rows of A and of the result, and half of B's columns.

    With 64 `rows` a CTA, a result is *folded*: its later half of columns lies in the upper lanes.
    An A in tensor memory then stands in both halves of the lanes. Channels count 16 bits each.
    """

    dtype: Static[str]
    ctas: Static[int]
    rows: Static[int] = LANES
    a_dtype: Static[str] = ""  # if it is the other type of FP8

    def times_transposed(
        self, result: Value, a: Value, b: Value, b_rows: int, channels: int, adds: bool = False
    ) -> None:
        """Start `result = A @ B.T` (`+=` if it `adds`), for tiles in shared memory."""
        lines = []
        for channel in range(0, channels, DEPTH):
            lines.append(along_channels("a", 1, self.rows, channel, _VERSION))
            lines.append(along_channels("b", 2, b_rows // self.ctas, channel, _VERSION))
            lines.append(self._instruction("a", b_rows, False, int(adds or channel > 0)))
        self._issue(lines, Int32(result), _described(a), _described(b))

    def held_times_transposed(
        self, result: Value, a: Value, b: Value, b_rows: int, channels: int, adds: bool
    ) -> None:
        """The same, for A in tensor memory."""
        lines = []
        for channel in range(0, channels, DEPTH):
            held = f"[$1 + {channel // 2}]"
            lines.append(along_channels("b", 2, b_rows // self.ctas, channel, _VERSION))
            lines.append(self._instruction(held, b_rows, False, int(adds or channel > 0)))
        self._issue(lines, Int32(result), a, _described(b))

    def add_product(
        self, result: Value, a: Value, b: Value, b_rows: int, columns: int, rows: range, adds: Value
    ) -> None:
        """Start `result += A[:, rows] @ B[rows]` (`=` unless it `adds`), for A in tensor memory."""
        lines = []
        for row in rows[:: DEPTH * self._packing]:
            lines.append(along_rows("b", 2, b_rows, row, _VERSION))
            held, accumulates = f"[$1 + {row // self._packing // 2}]", row > rows.start
            lines.append(self._instruction(held, columns, True, 1 if accumulates else "$3"))
        self._issue(lines, Int32(result), a, _described(b), Boolean(adds))

    def add_shared_product(
        self, result: Value, a: Value, b: Value, columns: int, part: range, adds: Value
    ) -> None:
        """Start `result += A[:, part] @ B` (`=` unless it `adds`), for tiles in shared memory."""
        lines = []
        for row in range(0, len(part), DEPTH * self._packing):
            lines.append(along_channels("a", 1, self.rows, part[row] // self._packing, _VERSION))
            lines.append(along_rows("b", 2, len(part), row, _VERSION))
            lines.append(self._instruction("a", columns, True, 1 if row else "$3"))
        self._issue(lines, Int32(result), _described(a), _described(b), Boolean(adds))

    def transposed_product(
        self, result: Value, a: Value, b: Value, rows: int, columns: int
    ) -> None:
        """Start `result = A.T @ B`, for two chunks A and a tile B, each of so many `rows`."""
        lines = []
        for row in range(0, rows, DEPTH):
            lines.append(along_rows("a", 1, rows, row, _VERSION))
            lines.append(along_rows("b", 2, rows, row, _VERSION))
            lines.append(self._instruction("a", columns, True, int(row > 0), transposes_a=True))
        self._issue(lines, Int32(result), _described(a), _described(b))

    def hold(self, target: Value, a: Value, channels: int) -> None:
        """Start to copy a lone CTA's 64 rows of A into tensor memory. Later products see it."""
        lines = []
        for channel in range(0, channels, DEPTH // 2):
            lines.append(along_channels("a", 1, self.rows, channel, _VERSION))
            lines.append(f"tcgen05.cp.cta_group::1.64x128b.warpx2::02_13 [$0 + {channel // 2}], a;")
        self._issue(lines, Int32(target), _described(a))

    def signal(self, barrier: Value) -> None:
        """Arrive on `barrier`, in each CTA, once all products started so far have finished."""
        text = f"tcgen05.commit.cta_group::{self.ctas}.mbarrier::arrive::one.shared::cluster"
        with cute.arch.elect_one():
            if self.ctas == 1:
                asm(f"{text}.b64 [$0];", barrier)
            else:
                asm(f"{text}.multicast::cluster.b64 [$0], $1;", barrier, Int16(0b11))

    @property
    def _packing(self) -> int:
        """Elements in 16 bits."""
        return 2 if self.dtype.startswith("float8") else 1

    def _instruction(
        self, a: str, columns: int, transposes_b: bool, accumulates: object, transposes_a: int = 0
    ) -> str:
        (kind, element), rows = _TYPES[self.dtype], self.rows * self.ctas
        a_element = _TYPES[self.a_dtype or self.dtype][1]
        types = 1 << 4 | a_element << 7 | element << 10  # of the result (float32), A and B
        shape = transposes_a << 15 | transposes_b << 16 | columns >> 3 << 17 | rows >> 4 << 24
        # Only the weight-stationary instruction folds 64 rows; the other idles half of the lanes.
        mnemonic = f"tcgen05.mma{'.ws' if rows < LANES else ''}.cta_group::{self.ctas}.kind::{kind}"
        return f"{mnemonic} [$0], {a}, b, {types | shape}, {accumulates};"

    def _issue(self, lines: list[str], *operands: Value) -> None:
        with cute.arch.elect_one():
            asm("\n".join(["{", ".reg .b32 low;", ".reg .b64 a, b;", *lines, "}"]), *operands)
