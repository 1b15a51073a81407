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

from .balanced import LINE_LIMIT


@cute.jit
def find_request(
    order: Any, index: Value, request: Value, passed: Value, covered: Value
) -> tuple[Value, Value, Value]:
    """The cursor's last three fields for `index`, given them for an earlier index."""
    request, passed, covered, searching = (
        Int32(request),
        Int32(passed),
        Int32(covered),
        Boolean(True),
    )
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
def survey(line: Any) -> tuple[Value, Value, Value]:
    """`Balanced._survey`."""
    line.queries.prefetch(cute.arch.lane_idx() * WARP_SIZE)  # or every step would wait for DRAM
    line.keys.prefetch(cute.arch.lane_idx() * WARP_SIZE)
    rough_total, rough_passes = Float32(0.0), Float32(0.0)  # these cannot overflow
    total, passes, longest, covered = Int32(0), Int32(0), Int32(0), Int32(0)
    for first in cutlass.range(0, line.requests, WARP_SIZE, unroll=1):
        own = first + cute.arch.lane_idx()
        covered = maximum(covered, warp_max(line.end(own)))
        count, cost = line.passes(own, covered), line.cost(own)
        total, passes = total + count * cost, passes + count
        rough_total += Float32(count) * Float32(cost)
        rough_passes += Float32(count)
        longest = maximum(longest, select(count > 0, cost, 0))
    return (
        select(_fits_a_line(rough_total), warp_sum(total), -1),
        select(_fits_a_line(rough_passes * Float32(line.coarse_cost)), warp_sum(passes), -1),
        warp_max(longest),
    )


def _fits_a_line(share: Value) -> Value:
    """Given each lane's share of a length. It is summed as ints, which takes one instruction."""
    return warp_sum(Int32(cute.arch.fmin(share, float(LINE_LIMIT))) >> 5) < LINE_LIMIT >> 5
