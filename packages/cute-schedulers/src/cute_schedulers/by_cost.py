"""The order for tiles whose cost an earlier kernel has found, as with a block mask.

That kernel writes a `Job` for each block of rows. `SortJobs` then sorts them into *classes* whose
costs lie within a factor of two, costliest first. A class keeps the jobs' order and goes one head
at a time, so neighbours still share L2.
"""

from typing import Any

from cute_core import Address, Record
from cute_core.attention.sequences import entry
from cute_core.fast_math import WARP_SIZE, Divisor, divide, maximum, select
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo

from .orders import Order, check_counts
from .tiles import Cursor, WorkTile

#: One for each number of leading zeros that a cost can have.
CLASSES = WARP_SIZE
SORTING_WARPS = 16
#: As `least_cost`, this keeps the jobs' order, for tiles that wait for earlier ones.
ONE_CLASS = 1 << 30


class Job(Record):
    """A block of rows, for a group of heads."""

    cost: int  # -1 if there is no such block
    batch: int
    block: int
    group: int
    covered: int  # as a `Cursor`'s
    slot: int  # this and the next are the kernels' own
    flags: int = 0
    unused: int = 0


JOB_WORDS = 8


class ByCost(Order):
    """For kernels only: the jobs are in the GPU's memory."""

    jobs: Address  # sorted
    ends: Address  # where each class ends among them
    heads: int  # in a job's group
    splits: Divisor  # a job's tiles for each head
    tiles: Divisor  # heads x splits

    def locate(self, index: Any, cursor: Cursor) -> Cursor:
        from cutlass import Int32, cute

        own_end = entry(self.ends, cute.arch.lane_idx(), True, 0)
        passed = cute.arch.vote_ballot_sync(own_end <= self.tiles.divide(index)[0])
        rank = Int32(cute.arch.popc(passed))
        start = select(rank > 0, cute.arch.shuffle_sync(own_end, (rank - 1) & (CLASSES - 1)), 0)
        jobs = cute.arch.shuffle_sync(own_end, rank & (CLASSES - 1)) - start
        head, rest = divide(index - start * self.tiles.value, maximum(jobs * self.splits.value, 1))
        offset, split = self.splits.divide(rest)
        cursor = cursor.replace(active=rank < CLASSES, _index=index, _request=start + offset)
        job = self.job(cursor)
        tile = WorkTile(job.block, job.group * self.heads + head, job.batch, split, cursor.active)
        return cursor.replace(tile=tile, covered=job.covered)

    def job(self, cursor: Cursor) -> Job:
        """Zeros unless the cursor is active."""
        first = cursor._request * JOB_WORDS
        return Job(*(entry(self.jobs, first + i, cursor.active, 0) for i in range(JOB_WORDS)))


def by_cost(jobs: int, heads: int, splits: int = 1) -> ByCost:
    """Each of at most so many `jobs` has `splits` tiles for each of its `heads`."""
    check_counts(0, tiles=jobs * heads * splits, job_words=jobs * JOB_WORDS)
    return ByCost(
        size=jobs * heads * splits,
        cluster=1,
        jobs=SORTED_JOBS,
        ends=CLASS_ENDS,
        heads=heads,
        splits=Divisor.of(splits),
        tiles=Divisor.of(maximum(heads * splits, 1)),
    )


JOBS, SORTED_JOBS, CLASS_ENDS = Pointer("jobs"), Pointer("sorted_jobs"), Pointer("class_ends")


def job_tensors(jobs: int) -> dict[str, TensorInfo]:
    """The memory that the three kernels share."""
    records = TensorInfo.contiguous((jobs, JOB_WORDS), "int32")
    ends = TensorInfo.contiguous((CLASSES,), "int32")
    return {JOBS.name: records, SORTED_JOBS.name: records, CLASS_ENDS.name: ends}


class SortParams(Record):
    size: int
    least_cost: int  # cheaper jobs join this cost's class
    jobs: Address = JOBS
    sorted_jobs: Address = SORTED_JOBS
    ends: Address = CLASS_ENDS
