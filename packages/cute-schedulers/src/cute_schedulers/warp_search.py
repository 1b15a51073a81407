"""A warp's walks over the requests, 32 at a step."""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_core.fast_math import (
    WARP_SIZE,
    maximum,
    minimum,
    select,
    warp_max,
    warp_prefix_sum,
    warp_sum,
)
from cute_core.ptx import Value

from .orders import LINE_LIMIT


@cute.jit
def find_request(
    order: Any, index: Value, request: Value, passed: Value, covered: Value
) -> tuple[Value, Value, Value]:
    """Find the request of `index`. Takes and returns a `Cursor`'s last three fields."""
    request = Int32(request)
    passed = Int32(passed)
    covered = Int32(covered)
    searching = Boolean(True)
    while searching:
        own = request + cute.arch.lane_idx()
        if const_expr(order.padding):
            covered = maximum(covered, warp_max(order.end(own)))
        ends = passed + warp_prefix_sum(order.tiles(own, covered))
        skipped = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ends <= index)))
        passed = select(skipped > 0, cute.arch.shuffle_sync(ends, (skipped - 1) & 31), passed)
        request = minimum(request + skipped, order.requests)
        searching = (skipped == WARP_SIZE) & (request < order.requests)
    return request, passed, covered


@cute.jit
def has_blocks(order: Any) -> Value:
    """Whether any request or margin of a `RaggedOrder` has blocks."""
    covered = Int32(0)
    found = Boolean(False)
    for first in cutlass.range(0, order.requests, WARP_SIZE, unroll=1):
        own = first + cute.arch.lane_idx()
        covered = maximum(covered, warp_max(order.end(own)))
        found |= order.blocks(own, covered) > 0
    return Boolean(cute.arch.vote_any_sync(found))


@cute.jit
def find_disjoint(order: Any, index: Value) -> tuple[Value, Value, Value]:
    """For a `DisjointOrder`: the index's span, the indices before that, and the tokens."""
    place = Int32(0)
    passed = Int32(0)
    covered = Int32(0)
    searching = Boolean(True)
    while searching:
        own = place + cute.arch.lane_idx()
        reach = _prefix_max(maximum(order.end(own), covered))
        before = select(
            own == place, covered, cute.arch.shuffle_sync_up(reach, 1, mask_and_clamp=0)
        )
        ends = passed + warp_prefix_sum(order.blocks(own, before)[1])
        skipped = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ends <= index)))
        last = (skipped - 1) & (WARP_SIZE - 1)
        passed = select(skipped > 0, cute.arch.shuffle_sync(ends, last), passed)
        covered = select(skipped > 0, cute.arch.shuffle_sync(reach, last), covered)
        place += skipped
        searching = (skipped == WARP_SIZE) & (place < order.spans)
    return place, passed, covered


def _prefix_max(value: Value) -> Value:
    """A lane that has none so far before it gets its own value back."""
    for distance in (1, 2, 4, 8, 16):
        value = maximum(value, cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0))
    return value


@cute.jit
def survey(line: Any) -> tuple[Value, Value, Value]:
    """`Balanced._survey`, in a kernel."""
    line.queries.prefetch(cute.arch.lane_idx() * WARP_SIZE)  # or every step would wait for DRAM
    line.keys.prefetch(cute.arch.lane_idx() * WARP_SIZE)
    # Rough sums in floats, which cannot overflow.
    rough_total = Float32(0.0)
    rough_passes = Float32(0.0)
    total = Int32(0)
    passes = Int32(0)
    longest = Int32(0)
    covered = Int32(0)
    for first in cutlass.range(0, line.requests, WARP_SIZE, unroll=1):
        own = first + cute.arch.lane_idx()
        covered = maximum(covered, warp_max(line.end(own)))
        count = line.passes(own, covered)
        cost = line.cost(own)
        total = total + count * cost
        passes = passes + count
        rough_total += Float32(count) * Float32(cost)
        rough_passes += Float32(count)
        longest = maximum(longest, select(count > 0, cost, 0))
    return (
        select(_fits_a_line(rough_total), warp_sum(total), -1),
        select(_fits_a_line(rough_passes * Float32(line.coarse_cost)), warp_sum(passes), -1),
        warp_max(longest),
    )


def _fits_a_line(share: Value) -> Value:
    """Whether the lanes' shares sum to under `LINE_LIMIT`. An int sum takes one instruction."""
    return warp_sum(Int32(cute.arch.fmin(share, float(LINE_LIMIT))) >> 5) < LINE_LIMIT >> 5
