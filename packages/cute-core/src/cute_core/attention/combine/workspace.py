"""The workspace of a split-KV call: for each slot, a tile's partial result and a combine task."""

from typing import NamedTuple

from ...device.rows import Rows
from ...fast_math import Divisor
from ...runtime.spec import Launch, Pointer, Source
from ...runtime.tensors import TensorInfo
from ..variants.arguments import Arguments
from .params import (
    CHANNELS,
    MORE_LSE,
    MORE_OUT,
    PARTIAL_LSE,
    PARTIAL_OUT,
    TASK_BYTES,
    TASKS,
    WARM_UP_TASK,
    CombineParams,
    Result,
)
from .spec import Combine

_ALIGN = 256
_LSE_BYTES = 8  # with its residual
_CTAS_PER_TASK = 2


class Workspace(NamedTuple):
    slots: int
    rows: int
    channels: int

    @property
    def lse_offset(self) -> int:
        return self.slots * self.rows * self.channels * 4

    @property
    def tasks_offset(self) -> int:
        return self.lse_offset + -(-self.slots * self.rows * _LSE_BYTES // _ALIGN) * _ALIGN

    @property
    def bytes(self) -> int:
        return self.tasks_offset + self.slots * TASK_BYTES

    @property
    def partial(self) -> Result:
        """For the attention kernel. Its batch is the slot, and its token the row."""
        out, lse = self._floats(self.channels), self._floats(2)
        return Result(Rows.of(PARTIAL_OUT, out), Rows.of(PARTIAL_LSE, lse), lse_words=2)

    def _floats(self, width: int) -> TensorInfo:
        return TensorInfo.contiguous((self.slots, self.rows, 1, width), "float32")

    def launches(
        self,
        attend: Launch,
        combine: Combine,
        *,
        merged: Result,
        entries: int,
        slot_step: int,
        heads: Divisor,
        channels: int,
        variant: Arguments | None,
    ) -> list[Launch]:
        """The attention kernel's launch with this workspace, and the combine kernel's after it.

        A tile's partial results lie `slot_step` slots apart, and the first `entries` slots may
        hold tasks. A slot's rows are consecutive, so a task's origins can count in heads.
        """

        def partial(out: Pointer, lse: Pointer) -> Result:
            strides = slot_step * self.rows, heads.value, 1
            return Result(
                out=Rows(out, *(4 * self.channels * n for n in strides)),
                lse=Rows(lse, *(_LSE_BYTES * n for n in strides)),
                lse_words=2,
            )

        params = CombineParams(
            first=partial(PARTIAL_OUT, PARTIAL_LSE),
            rest=partial(MORE_OUT, MORE_LSE),
            merged=merged,
            tasks=TASKS,
            task=WARM_UP_TASK,
            entries=entries,
            spread=Divisor.of(_CTAS_PER_TASK),
            heads=heads,
            groups=Divisor.of(channels // CHANNELS),
        )
        tensors, sources = dict(attend.tensors), dict(attend.sources)
        for pointers, info, offset in (
            ((PARTIAL_OUT, MORE_OUT), self._floats(self.channels), 0),
            ((PARTIAL_LSE, MORE_LSE), self._floats(2), self.lse_offset),
            ((TASKS,), TensorInfo.contiguous((self.slots, TASK_BYTES), "uint8"), self.tasks_offset),
        ):
            for (name,) in pointers:
                tensors[name], sources[name] = info, Source("workspace", offset)
        grid = -(-entries // 2) * _CTAS_PER_TASK
        return [
            attend._replace(tensors=tensors, sources=sources),
            Launch(combine, grid, params.with_variant(variant), tensors, sources),
        ]
