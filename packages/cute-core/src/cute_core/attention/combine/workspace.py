"""The workspace of a split call: for each slot a tile's output, its LSE and a job for `combine`."""

from typing import NamedTuple

from ...device.rows import Rows
from ...fast_math import Divisor
from ...runtime.checks import check_contiguous, expect
from ...runtime.launch import Source
from ...runtime.spec import Pointer
from ...runtime.tensors import TensorInfo
from .params import CHANNELS, TASK_BYTES, WARM_UP_TASK, CombineParams, Result

#: The combine kernel's slots, which are a split call's first. The partial results are both its
#: first state and the others.
PARTIAL_OUT, PARTIAL_LSE, _MORE_OUT, _MORE_LSE, OUT, LSE, TASKS = map(Pointer, range(7))
SLOTS = 7
_ALIGN = 256
_LSE_BYTES = 8  # with its residual
_COMBINERS = 2  # CTAs that share a job


class Workspace(NamedTuple):
    slots: int
    rows: int
    channels: int

    @property
    def offsets(self) -> tuple[int, int]:
        """Of the LSE and of the jobs."""
        lse = self.slots * self.rows * self.channels * 4
        return lse, lse + -(-self.slots * self.rows * _LSE_BYTES // _ALIGN) * _ALIGN

    @property
    def bytes(self) -> int:
        return self.offsets[1] + self.slots * TASK_BYTES

    @property
    def partial(self) -> Result:
        """Its batch is the slot, and its token the row."""
        out, lse, *_ = self.tensors(None, None)
        return Result(Rows.of(PARTIAL_OUT, out), Rows.of(PARTIAL_LSE, lse), lse_words=2)

    def check(self, given: TensorInfo) -> None:
        fits = given.dtype == "uint8" and len(given.shape) == 1 and given.shape[0] >= self.bytes
        wanted = f"be uint8 with one axis, of at least {self.bytes} bytes for this call"
        expect(fits, "workspace", wanted, f"{given.dtype} of shape {given.shape}")
        check_contiguous("workspace", given)

    def tensors(
        self, out: TensorInfo | None, lse: TensorInfo | None
    ) -> tuple[TensorInfo | None, ...]:
        """Those of the first `SLOTS` slots."""
        parts = TensorInfo.contiguous((self.slots, self.rows, 1, self.channels), "float32")
        lses = TensorInfo.contiguous((self.slots, self.rows, 1, 2), "float32")
        tasks = TensorInfo.contiguous((self.slots, TASK_BYTES // 4), "int32")
        return parts, lses, parts, lses, out, lse, tasks

    @property
    def sources(self) -> tuple[Source, ...]:
        """Of the first `SLOTS` slots."""
        parts, lses, tasks = (Source("workspace", offset) for offset in (0, *self.offsets))
        return parts, lses, parts, lses, Source("out"), Source("lse"), tasks

    def combine(
        self, merged: Result, entries: int, step: int, heads: Divisor, channels: int
    ) -> tuple[int, CombineParams]:
        """The combine kernel's grid and parameters, if a tile's states lie `step` slots apart.

        A slot's rows are consecutive, so a job's origins can count in heads.
        """

        def state(out: Pointer, lse: Pointer) -> Result:
            strides = step * self.rows, heads.value, 1
            return Result(
                out=Rows(out, *(4 * self.channels * n for n in strides)),
                lse=Rows(lse, *(_LSE_BYTES * n for n in strides)),
                lse_words=2,
            )

        first, rest = state(PARTIAL_OUT, PARTIAL_LSE), state(_MORE_OUT, _MORE_LSE)
        spread, groups = Divisor.of(_COMBINERS), Divisor.of(channels // CHANNELS)
        params = CombineParams(
            first, rest, merged, TASKS, WARM_UP_TASK, entries, spread, heads, groups
        )
        return -(-entries // 2) * _COMBINERS, params
