"""The kernel that merges partial attention results, *states*, by their LSE.

It runs one job, or a list of jobs that the kernel before it in the stream has written.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .device import Device
from .fast_math import Divisor
from .record import Address, Record
from .rows import Rows
from .spec import Block, Launch, Pointer, Spec
from .tensors import TensorInfo
from .variants.arguments import ANY_PLACE, Arguments, Place, example
from .variants.program import parse

DTYPES = ("bfloat16", "float16", "float32")
THREADS = 256
CHANNELS = 8  # that a thread merges at a time
JOB_BYTES = 64
_CTAS_PER_SM = 8


class Job(Record):
    """Consecutive rows of one request; row `r` is token `r // heads`, head `r % heads`.

    A listed job stands once for each of its states, and each entry does that share of the rows.
    So the work is even, however unevenly requests were split.
    """

    states: int  # 0 for an empty entry
    share: int
    first_origin: int  # added to the head in the first state
    rest_origin: int  # and in the others
    batch: int
    token: int  # the request's first in the output
    row: int
    rows: int
    head: int  # added to the head in the output
    place: Place | None = None  # for a variant's hooks; its origin is the position of token 0


#: With a list of jobs, what the kernel runs through while it waits; it reaches every loop.
REHEARSAL = Job(8, 0, 0, 0, 0, 0, 0, 0, 0)


class State(Record):
    out: Rows
    lse: Rows
    lse_words: int = 1  # 2 where each LSE is followed by its residual; see `lse.Lse`


class CombineParams(Record):
    first: State
    rest: State  # state `i` is its batch `i - 1`
    merged: State  # its LSE may be absent
    jobs: Address  # absent for `job` alone
    job: Job
    entries: int  # of the list; a CTA takes one from each half, as one half is often empty
    spread: Divisor  # CTAs that share an entry
    heads: Divisor
    groups: Divisor  # of `CHANNELS` in a row
    variant: Arguments | None = None

    def with_variant(self, variant: Arguments | None) -> "CombineParams":
        if variant is None or not variant.program.changes_merging:
            return self
        return self.replace(variant=variant, job=self.job.replace(place=ANY_PLACE))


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
        from .combine_kernel import run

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
    first, rest, merged = (State(*rows[i : i + 2]) for i in (0, 2, 4))
    groups, job = dim // CHANNELS, Job(1 + others, 0, 0, 0, 0, 0, 0, tokens * heads, 0)
    grid = min(-(-job.rows * groups // THREADS), _CTAS_PER_SM * device.sm_count)
    spread, by_heads, by_groups = (Divisor.of(max(count, 1)) for count in (grid, heads, groups))
    params = CombineParams(first, rest, merged, Pointer(6), job, 0, spread, by_heads, by_groups)
    spec = Combine(device.arch, tensors[0].dtype, tensors[4].dtype)
    return Launch(spec, grid, params, (*tensors, None))
