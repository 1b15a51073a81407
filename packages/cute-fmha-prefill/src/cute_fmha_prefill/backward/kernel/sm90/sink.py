"""The main kernel's part of a sink's gradient.

That gradient sums `-share * (out . grad_out)` over the queries, where `share` is the sink's
probability. The terms mostly cancel, and the rounding of the 16-bit output does not. So the dot
product is taken here as the sum of `P * dP`, in float32.
"""

from typing import Any

from cutlass import Int32, cute

from cute_core.device.score_tile import ScoreTile
from cute_core.fast_math import LOG2_E, exp2, select
from cute_core.ptx import Value, asm

from ...scratch import LARGE_MARK, SINK_SUMS
from ..worker import LSE, Position, Worker


def _share(sink: Value, lse: Value) -> Value:
    """In log2 units. A query with a large LSE is left to the postprocess."""
    gap = sink - lse
    share = exp2(select(gap > 0.0, 0.0, gap))  # queries past the end have an LSE of 0
    return select(lse.bitcast(Int32) == LARGE_MARK, 0.0, share)


def add_sink_sum(worker: Worker, at: Position, row: Value, p: ScoreTile, grad_p: ScoreTile) -> None:
    """`row` is the thread's first. It has a sum of its own at that key, so the order is fixed."""
    params: Any = worker.params
    tile = worker.reread(at.tile_idx)
    sink = params.sink.read(at.step.head, True, 0.0) * LOG2_E
    products = p.map(lambda x, r, i: x * grad_p.values[r][i]).values
    columns = zip(worker.query_statistics(at.step_idx, LSE), *products, strict=True)
    total = sum(_share(sink, lse) * (upper + lower) for lse, upper, lower in columns)
    key = tile.key + row
    token = tile.keys.batch * params.keys.tokens + tile.keys.offset + key
    lane_bytes = 4 * (cute.arch.lane_idx() & SINK_SUMS - 1)
    address = params.scratch.sink_sums_at(at.step.head, token) + lane_bytes
    asm("red.global.add.f32 [$0], $1;", address, total, when=key < tile.keys.length)
