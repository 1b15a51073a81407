"""For the backward pass: a warp lists the steps of one key block, by searching the key lists.

Its place in such a list is also how many earlier key blocks add to the same dQ.
"""

import cutlass
from cutlass import Int32, cute

from cute_core.fast_math import WARP_SIZE, clamp, minimum, select, warp_prefix_sum
from cute_core.ptx import Value, store_global
from cute_schedulers.by_cost import Job
from cute_schedulers.job_sort import write_job
from cute_schedulers.tiles import START

from ..params import STATE_BITS, STEP_WORDS, WARPS, Entry, KeyLists, StepListParams


@cute.jit
def run(params: StepListParams) -> None:
    index = cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()
    if index < params.order.size:
        cursor = params.order.locate(index, START)
        work = cursor.tile
        source = params.source
        queries = params.queries.read(work.batch)
        steps = params.tile_m.divide(queries.length + params.tile_m.value - 1)[0]
        rows = source.block_queries.divide(queries.length + source.block_queries.value - 1)[0]
        # The order leaves out blocks of keys that two requests claim. No step may wait for those.
        is_whole = cursor.covered <= params.keys.read(work.batch).offset
        rows = select(work.valid & is_whole, minimum(rows, source.rows), 0)
        count = Int32(0)
        seen = Int32(0)
        for first in cutlass.range(0, rows, WARP_SIZE, unroll=1):
            row = first + cute.arch.lane_idx()
            slot = source.slot(work.batch, queries, row, work.head)
            place, state = _find(source, slot, source.count(slot, row < rows), work.block)
            step = row * params.steps_per_row
            own = select(state != 0, clamp(steps - step, 0, params.steps_per_row), 0)
            end = count + warp_prefix_sum(own)
            for i in cutlass.range(own, unroll=1):
                address = params.target.address(index, (end - own + i) * STEP_WORDS)
                store_global(address, [(step + i) << STATE_BITS | state, place], True)
            count = cute.arch.shuffle_sync(end, WARP_SIZE - 1)
            seen |= state
        seen = Int32(cute.arch.warp_redux_sync(seen, "or"))
        cost = select(work.valid, count, -1)
        job = Job(cost, work.batch, work.block, work.head, cursor.covered, slot=index, flags=seen)
        write_job(params.jobs, index, job)


@cute.jit
def _find(source: KeyLists, slot: Value, count: Value, block: Value) -> tuple[Value, Value]:
    """A block's place in a key list, and its state there, which is 0 if it is not listed."""
    low = Int32(0)
    high = Int32(count)
    state = Int32(0)
    while low < high:
        middle = (low + high) >> 1
        found = Entry(source.lists.read(slot, middle, True))
        state = select(found.block == block, found.word & (1 << STATE_BITS) - 1, state)
        low = select(found.block < block, middle + 1, low)
        high = select(found.block < block, high, middle)
    return low, state
