"""The kernel that sorts jobs for `ByCost`. A CTA collects one class, and a warp a run of jobs."""

import cutlass
from cutlass import Int32, Int64, cute, range_constexpr

from cute_core import Address
from cute_core.device.pipeline import shared_start
from cute_core.fast_math import WARP_SIZE, ceil_div, count_leading_zeros, maximum, select, warp_sum
from cute_core.ptx import Value, load_global, load_shared, store_global, store_shared
from cute_core.record import leaves

from .by_cost import JOB_WORDS, SORTING_WARPS, Job, SortParams


def _address(jobs: Address, index: Value, word: int = 0) -> Value:
    return jobs + Int64(index * JOB_WORDS + word) * 4


def write_job(jobs: Address, index: Value, job: Job) -> None:
    """For the kernel before this one. A whole warp calls it, with the same job."""
    words = [Int32(x) for _, x in leaves(job)]
    for i in range(0, JOB_WORDS, 4):
        store_global(_address(jobs, index, i), words[i : i + 4], cute.arch.lane_idx() == 0)


def _class_of(params: SortParams, index: Value) -> Value:
    """0 is the costliest, and -1 stands for no job."""
    (cost,) = load_global(_address(params.jobs, index), [Int32(-1)], index < params.size)
    return count_leading_zeros(select(cost < 0, cost, maximum(cost, params.least_cost))) - 1


@cute.jit
def run(params: SortParams) -> None:
    own_class = cute.arch.block_idx()[0]
    warp = cute.arch.warp_idx()
    lane = cute.arch.lane_idx()
    length = ceil_div(params.size, SORTING_WARPS * WARP_SIZE) * WARP_SIZE
    costlier = Int32(0)
    members = Int32(0)
    for first in cutlass.range(warp * length, (warp + 1) * length, WARP_SIZE, unroll=4):
        rank = _class_of(params, first + lane)
        costlier += select((rank >= 0) & (rank < own_class), 1, 0)
        members += select(rank == own_class, 1, 0)
    members = warp_sum(members)
    store_shared(shared_start() + 8 * warp, [warp_sum(costlier), members], lane == 0)
    cute.arch.sync_threads()

    counts = load_shared(shared_start() + 8 * lane, [Int32] * 2, lane < SORTING_WARPS)
    end = warp_sum(counts[0] + counts[1])
    store_global(params.ends + Int64(4 * own_class), [end], cute.arch.thread_idx()[0] == 0)
    place = warp_sum(counts[0] + select(lane < warp, counts[1], 0))
    stop = place + members
    index = warp * length + lane
    while place < stop:
        is_member = _class_of(params, index) == own_class
        votes = Int32(cute.arch.vote_ballot_sync(is_member))
        target = place + Int32(cute.arch.popc(votes & ~(-1 << lane)))
        for i in range_constexpr(0, JOB_WORDS, 4):
            words = load_global(_address(params.jobs, index, i), [Int32(0)] * 4, is_member)
            store_global(_address(params.sorted_jobs, target, i), words, is_member)
        place += Int32(cute.arch.popc(votes))
        index += WARP_SIZE
