"""Where a thread keeps the fold of a row's earlier segments: in local memory."""

from collections.abc import Sequence

from cutlass import Float32, Int64

from ...ptx import Value, asm, operands
from ...record import Long, Record
from .fold import Denominator


class Kept(Record):
    """An array of floats, read and written four at a time."""

    address: Long

    @classmethod
    def reserve(cls, name: str, floats: int) -> "Kept":
        text = f".local .align 16 .b32 {name}[{floats}];\nmov.u64 $0, {name};"
        return cls(asm(text, returns=[Int64])[0])

    def moved(self, floats: Value) -> "Kept":
        return Kept(self.address + Int64(4 * floats))

    def load(self, count: int, when: Value) -> tuple[Value, ...]:
        """Unless `when`, zeros."""
        return sum((self._four(i, [0.0] * 4, when) for i in range(0, count, 4)), ())

    def store(self, values: Sequence[Value], when: Value) -> None:
        for i in range(0, len(values), 4):
            text = f"st.local.v4.f32 [$0 + {4 * i}], {operands(1, 4)};"
            asm(text, self.address, *map(Float32, values[i : i + 4]), when=when)

    def load_denominator(self, default: Denominator, when: Value) -> Denominator:
        return Denominator(*self._four(0, [default.max_lse, default.sum, 0.0, 0.0], when)[:2])

    def store_denominator(self, denominator: Denominator, when: Value) -> None:
        self.store([denominator.max_lse, denominator.sum, 0.0, 0.0], when)

    def _four(self, index: int, defaults: Sequence[Value], when: Value) -> tuple[Value, ...]:
        text = f"ld.local.v4.f32 {operands(0, 4)}, [$4 + {4 * index}];"
        return asm(text, self.address, updates=list(map(Float32, defaults)), when=when)
