"""The backward preprocess: writes each row's LSE and delta; clears the counters.

It clears dQ's accumulator too, unless the main kernel marks the rows that it has written.
A row's *delta* is `out . grad_out - grad_lse`, as in `dS = P * (dP - delta)`.
"""

import math

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core.device.tma import CHUNK, ELEMENT_BYTES
from cute_core.fast_math import LOG2_E, select, warp_sum
from cute_core.ptx import Value, load_global, store_global, unpack

from ..row_params import LANES, THREADS, PreprocessParams
from ..scratch import DQ_ACCUM_BYTES, LARGE_LSE, LARGE_MARK

VECTOR = 8  # channels in 16 bytes
#: Past this, an LSE without its residual would put P off by over 0.8%, so the gradients are NaN.
_LARGEST_WITHOUT_RESIDUAL = 2.0**17


def load_vector(row: Value, channel: Value, when: Value, dtype: str) -> list[Value]:
    """Load `VECTOR` channels as floats, or zeros unless `when`."""
    words = load_global(row + Int64(channel * ELEMENT_BYTES), [Int32(0)] * 4, when)
    return [x for word in words for x in unpack(word, dtype)]


def _chunk_dot(dtype: str, rows: tuple, first: Value, channels: Value, when: Value) -> Value:
    starts = [first + skipped for skipped in range(0, CHUNK, LANES * VECTOR)]
    a, b = (
        [x for start in starts for x in load_vector(row, start, when & (start < channels), dtype)]
        for row in rows
    )
    return sum(x * y for x, y in zip(a, b, strict=True))


def _write_statistics(
    params: PreprocessParams, at: tuple, row: Value, dot: Value, when: Value
) -> None:
    """Write LSE and delta. An empty row gets an LSE that makes its P zero, and a delta of 0."""
    lse, grad_lse = (
        load_global(x.address(*at), [Float32(0.0)], when & (x.start != 0))[0]
        for x in (params.lse, params.grad_lse)
    )
    empty = lse == -math.inf
    size = cute.math.abs(lse)
    large = (size > LARGE_LSE) & ~empty
    bits = Float32(select(size == 0.0, 0.0, lse * LOG2_E)).bitcast(Int32)  # never -0.0 by chance
    usual = Int32(select(large, LARGE_MARK, bits)).bitcast(Float32)
    pair = select(empty, math.inf, usual), select(empty, 0.0, dot - grad_lse)
    store_global(params.scratch.statistics_at(at[2], row), pair, when)
    unknown = select((size > _LARGEST_WITHOUT_RESIDUAL) & (size < math.inf), Float32(math.nan), 0.0)
    has_residual = when & large & (params.lse_words == 2)
    (residual,) = load_global(params.lse.address(*at) + 4, [unknown], has_residual)
    store_global(params.scratch.large_lse_at(at[2], row), [lse, residual], when & large)


def _clear(dq_accum: Value, lane: Value, when: Value) -> None:
    for skipped in range(0, DQ_ACCUM_BYTES, 16 * LANES):
        store_global(dq_accum + Int64(16 * lane) + skipped, [Int32(0)] * 4, when)


@cute.jit
def run(dtype: str, params: PreprocessParams) -> None:
    cta = cute.arch.block_idx()[0]
    thread = cute.arch.thread_idx()[0]
    scratch = params.scratch
    row, exists, at = params.section.locate(cta, thread)
    lane = thread & (LANES - 1)
    channels = params.section.channels
    rows = (params.out.address(*at), params.grad_out.address(*at))
    dot = Float32(0.0)
    for first in cutlass.range(0, channels, CHUNK, unroll=1):
        dot += _chunk_dot(dtype, rows, first + lane * VECTOR, channels, exists)
    _write_statistics(params, at, row, warp_sum(dot, LANES), exists & (lane == 0))
    for chunk in cutlass.range(select(scratch.is_cleared, scratch.chunks, 0), unroll=1):
        _clear(scratch.dq_accum_at(at[2], chunk, row), lane, exists)
    counter = Int64(cta) * THREADS + thread
    while counter < params.counters:
        store_global(scratch.counters + 4 * counter, [Int32(0)], True)
        counter += Int64(cute.arch.grid_dim()[0]) * THREADS
