"""The combine kernel, as the cache knows it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...device.rows import Rows
from ...fast_math import Divisor
from ...record import Record
from ...runtime.gpus import Device
from ...runtime.spec import Block, Launch, Pointer, Spec
from ...runtime.tensors import TensorInfo
from ..variants.arguments import Arguments, example
from ..variants.program import parse
from .params import _CTAS_PER_SM, CHANNELS, THREADS, CombineParams, CombineTask, Result


@dataclass(frozen=True)
class Combine(Spec):
    part_dtype: str
    dtype: str
    variant: str = ""  # a program that `changes_merging`
    variant_slot: int = 0  # of its first tensor

    @classmethod
    def after(cls, arch: str, dtype: str, variant: str, variant_slot: int) -> "Combine":
        """For the workspace of a kernel that has this variant."""
        own = (variant, variant_slot) if parse(variant).changes_merging else ("", 0)
        return cls(arch, "float32", dtype, *own)

    @property
    def proven(self) -> bool:  # type: ignore[override]
        return self.arch == "sm_90a"

    @property
    def block(self) -> Block:
        return Block(THREADS, chained=True)

    def example(self) -> Record:
        x = TensorInfo.contiguous((1, 1, 1, CHANNELS), "float32")
        params: Any = plan_merge(Device(0, "", self.arch, 1, 0), (x,) * 6).params
        return params.with_variant(Arguments.of(example(self.variant), self.variant_slot))

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return ()


def plan_merge(device: Device, tensors: tuple[TensorInfo, ...]) -> Launch:
    """The launch for the output and the LSE of the first state, the others, and the result.

    Each is (states, tokens, heads, ...), with one state in the first and the last pair.
    """
    (_, tokens, heads, dim), others = tensors[0].shape, tensors[2].shape[0]
    rows = [Rows.of(Pointer(slot), tensor) for slot, tensor in enumerate(tensors)]
    first, rest, merged = (Result(*rows[i : i + 2]) for i in (0, 2, 4))
    groups, task = dim // CHANNELS, CombineTask(1 + others, 0, 0, 0, 0, 0, 0, tokens * heads, 0)
    grid = min(-(-task.rows * groups // THREADS), _CTAS_PER_SM * device.sm_count)
    spread, by_heads, by_groups = (Divisor.of(max(count, 1)) for count in (grid, heads, groups))
    params = CombineParams(first, rest, merged, Pointer(6), task, 0, spread, by_heads, by_groups)
    spec = Combine(device.arch, tensors[0].dtype, tensors[4].dtype)
    return Launch(spec, grid, params, (*tensors, None))
