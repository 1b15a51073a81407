"""The combine kernel, as the cache knows it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...record import Record
from ...runtime.spec import Block, Spec
from ...runtime.tensors import TensorInfo
from ..variants.arguments import Arguments, example
from ..variants.program import parse
from .params import CHANNELS, THREADS, single_task


@dataclass(frozen=True)
class Combine(Spec):
    part_dtype: str
    dtype: str
    variant: str = ""  # a program that `changes_merging`

    @classmethod
    def after(cls, arch: str, dtype: str, variant: str = "") -> "Combine":
        """For the workspace of a kernel that has this variant."""
        return cls(arch, "float32", dtype, variant if parse(variant).changes_merging else "")

    @property
    def block(self) -> Block:
        return Block(THREADS, chained=True)

    def example(self) -> Record:
        tensors: Any = defaultdict(lambda: TensorInfo.contiguous((1, 1, 1, CHANNELS), "float32"))
        _, params = single_task(tensors, most_ctas=1)
        return params.with_variant(Arguments.of(example(self.variant)))

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self.part_dtype, self.dtype, params)

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return ()
