"""The factors that turn FP8 queries, keys and values into the numbers that they stand for."""

from collections.abc import Sequence
from typing import Any

from cute_core import Record
from cute_core.device.rows import Rows
from cute_core.runtime.checks import expect
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo

NAMES = ("q_descale", "k_descale", "v_descale")


def check_descale(name: str, x: TensorInfo, batch: int, key_heads: int) -> None:
    expect(x.dtype == "float32", name, "be float32", x.dtype, TypeError)
    sizes = zip(x.with_rank(2).shape, (batch, key_heads), strict=False)
    # With one axis, requests could be taken for heads.
    fits = x.shape in ((), (1,)) or (len(x.shape) == 2 and all(n in (1, m) for n, m in sizes))
    wanted = f"have one element, or shape (batch, KV heads) = {(batch, key_heads)}"
    expect(fits, name, wanted, x.shape)


class Descales(Record):
    factors: tuple[Rows, ...]

    @classmethod
    def of(cls, starts: Sequence[Pointer], tensors: Sequence[TensorInfo | None]) -> "Descales":
        def rows(start: Pointer, x: TensorInfo | None) -> Rows:
            shape, strides, _ = (x or TensorInfo((), (), "")).with_rank(2)
            request, head = (4 * stride * (n > 1) for n, stride in zip(shape, strides, strict=True))
            return Rows(start, request, 0, head)

        return cls(tuple(map(rows, starts, tensors)))

    def read(self, request: Any, head: Any, when: Any) -> tuple[Any, Any]:
        """In a kernel: that of the scores, and that of the output."""
        from cute_core.ptx import TYPES, load_global

        q, k, v = (
            load_global(x.address(request, 0, head), [TYPES["f32"](1)], when & (x.start != 0))[0]
            for x in self.factors
        )
        return q * k, v
