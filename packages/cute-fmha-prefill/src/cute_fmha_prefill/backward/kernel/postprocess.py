"""The backward postprocess: rounds dQ, sums GQA's partial dK and dV, and forms the sink's gradient.

Its sums go in a fixed order. The CTAs that take longest, those of the sink, come first.
"""

import math
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core.device.pipeline import shared_start
from cute_core.device.tma import CHUNK, ELEMENT_BYTES
from cute_core.fast_math import LOG2_E, WARP_SIZE, exp2, select, warp_sum
from cute_core.ptx import Value, load_global, load_shared, pack_all, store_global, store_shared

from ..row_params import LANES, THREADS, PostprocessParams, Total
from ..scratch import (
    LARGE_MARK,
    MARK_ROWS,
    RUN,
    SINK_SUMS,
    STRIP,
    WRITTEN,
    Scratch,
    offset_in_dq_accum,
    offset_in_strip,
)
from .preprocess import VECTOR, load_vector


def _store_vector(row: Value, channel: Value, values: list, when: Value, dtype: str) -> None:
    store_global(row + Int64(channel * ELEMENT_BYTES), pack_all(values, dtype), when)


def _load_run(
    scratch: Scratch, head: Value, chunk: Value, row: Value, first: Value, when: Value
) -> list[Value]:
    """Load `RUN` channels of the dQ accumulator, from a chunk's `first` on."""
    zeros = [Float32(0.0)] * 4
    if scratch.dq_in_strips:
        strip = scratch.strip_at(head, 2 * chunk + (first >> 5), row)
        offsets = (Int64(offset_in_strip(row, (first & STRIP - 1) + i)) for i in range(0, RUN, 4))
        return [x for at in offsets for x in load_global(strip + at, zeros, when)]
    # Here 16 bytes hold channels `i`, `i+8`, `i+1` and `i+9`.
    dq_accum = scratch.dq_accum_at(head, chunk, row)
    offsets = (Int64(offset_in_dq_accum(row, first + i)) for i in range(0, VECTOR, 2))
    values = [x for at in offsets for x in load_global(dq_accum + at, zeros, when)]
    return values[::2] + values[1::2]


def _is_written(scratch: Scratch, head: Value, row: Value, when: Value) -> Value:
    """Unless it was cleared, a row of the dQ accumulator that no tile reached holds anything."""
    if scratch.marks is None:
        return True
    address = scratch.marks_at(head, row, chunk=0) + WRITTEN
    (word,) = load_global(address, [Int32(-1)], when & ~scratch.is_cleared)
    return word >> (row & MARK_ROWS - 1) & 1 != 0


@cute.jit
def _round_dq(dtype: str, params: PostprocessParams, cta: Value, thread: Value) -> None:
    row, exists, at = params.queries.locate(cta, thread)
    target = params.grad_q.address(*at)
    first = (thread & (LANES - 1)) * RUN
    is_written = _is_written(params.scratch, at[2], row, exists)
    for chunk in cutlass.range(params.scratch.chunks, unroll=1):
        values = _load_run(params.scratch, at[2], chunk, row, first, exists)
        for i in cutlass.range_constexpr(0, RUN, VECTOR):
            channel = chunk * CHUNK + first + i
            scaled = [select(is_written, x * params.scale, 0.0) for x in values[i : i + VECTOR]]
            wanted = exists & (channel < params.queries.channels)
            _store_vector(target, channel, scaled, wanted, dtype)


@cute.jit
def _add_parts(dtype: str, of: Total, parts: Value, cta: Value, thread: Value) -> None:
    _row, exists, at = of.section.locate(cta, thread)
    first = (thread & (LANES - 1)) * VECTOR
    for channel in cutlass.range(first, of.section.channels, LANES * VECTOR, unroll=1):
        total = [Float32(0.0) for i in range(VECTOR)]
        for part in cutlass.range(parts, unroll=2):
            source = of.partial.address(at[0], at[1], at[2] * parts + part)
            values = load_vector(source, channel, exists, dtype)
            total = [a + b for a, b in zip(total, values, strict=True)]
        _store_vector(of.total.address(*at), channel, total, exists, dtype)


def _sink_gradient(params: PostprocessParams, sink: Value, head: Value, row: Value) -> Value:
    """A row's part of it, less what `sink_sums` hold."""
    scratch = params.scratch
    zeros = [Float32(0.0)] * 2
    log2_lse, delta = load_global(scratch.statistics_at(head, row), zeros, True)
    large = log2_lse.bitcast(Int32) == LARGE_MARK
    lse, residual = load_global(scratch.large_lse_at(head, row), zeros, large)
    if scratch.sink_sums is not None:
        source = params.grad_lse.address(*params.queries.tokens.divide(row), head)
        (grad_lse,) = load_global(source, zeros[:1], params.grad_lse.start != 0)
        delta = select(large | (log2_lse == math.inf), delta, -grad_lse)
    gap = (select(sink == lse, 0.0, sink - lse) - residual) * LOG2_E - log2_lse
    return -exp2(select(log2_lse == math.inf, -math.inf, gap)) * delta


@cute.jit
def _add_sink(params: PostprocessParams, head: Value, thread: Value) -> None:
    """Sum a head's sink gradient. A sink is a key without a value, whose score is not scaled."""
    sink = params.sink.read(head, True, -math.inf)
    total = Float32(0.0)
    for row in cutlass.range(thread, Int32(params.scratch.rows), THREADS, unroll=4):
        total += _sink_gradient(params, sink, head, row)
    sums: Any = params.scratch.sink_sums
    if cutlass.const_expr(sums is not None):
        for key in cutlass.range(thread, Int32(sums.words // SINK_SUMS), THREADS, unroll=4):
            address = params.scratch.sink_sums_at(head, key)
            total -= sum(load_global(address, [Float32(0.0)] * SINK_SUMS, True))
    leads = cute.arch.lane_idx() == 0
    store_shared(shared_start() + 4 * cute.arch.warp_idx(), [warp_sum(total)], leads)
    cute.arch.sync_threads()
    (total,) = load_shared(shared_start() + 4 * thread, [Float32], thread < THREADS // WARP_SIZE)
    store_global(params.grad_sink + Int64(4 * head), [warp_sum(total)], thread == 0)


@cute.jit
def run(dtype: str, params: PostprocessParams) -> None:
    cta, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    keys_start = params.sinks + params.queries.ctas
    values_start = keys_start + params.keys.section.ctas
    if cta < params.sinks:
        _add_sink(params, cta, thread)
    elif cta < keys_start:
        _round_dq(dtype, params, cta - params.sinks, thread)
    elif cta < values_start:
        _add_parts(dtype, params.keys, params.parts, cta - keys_start, thread)
    else:
        _add_parts(dtype, params.values, params.parts, cta - values_start, thread)
