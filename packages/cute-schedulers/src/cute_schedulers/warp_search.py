"""Finds the request that holds a tile, 32 requests at a step."""

from typing import Any

from cutlass import Boolean, Int32, cute

from cute_core.fast_math import WARP_SIZE, minimum, select, warp_prefix_sum
from cute_core.ptx import Value


@cute.jit
def find_request(order: Any, index: Value, request: Value, passed: Value) -> tuple[Value, Value]:
    """The request of `index` and the tiles before it, given such a pair for an earlier index."""
    request, passed, searching = Int32(request), Int32(passed), Boolean(True)
    while searching:
        ends = passed + warp_prefix_sum(order.tiles(request + cute.arch.lane_idx()))
        skipped = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ends <= index)))
        passed = select(skipped > 0, cute.arch.shuffle_sync(ends, (skipped - 1) & 31), passed)
        request = minimum(request + skipped, order.requests)
        searching = (skipped == WARP_SIZE) & (request < order.requests)
    return request, passed
