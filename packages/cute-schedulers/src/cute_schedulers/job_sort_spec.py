"""The kernel that sorts jobs, as the cache knows it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cute_core import Record
from cute_core.fast_math import WARP_SIZE
from cute_core.runtime.spec import Block, Spec

from .by_cost import SORTING_WARPS, SortParams


@dataclass(frozen=True)
class SortJobs(Spec):
    """Launch it with a CTA for each of the `CLASSES`."""

    block = Block(SORTING_WARPS * WARP_SIZE, shared_bytes=8 * SORTING_WARPS)

    def example(self) -> Record:
        return SortParams(size=0, least_cost=0)

    def trace(self, params: Any) -> None:
        from .job_sort import run

        run(params)

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return (Path(__file__).parent,)
