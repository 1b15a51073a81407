"""Hopper's ragged logits for its widest products, of which only two fit an SM's registers.

Two programs are too few to hide each other's sums. So a program sums half of its heads while the
other half is multiplied, which needs Gluon. All else is as in `_logits_kernels.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .._cache import hash_in_order
from .._logits_inputs import column_range, q_factors, ue8m0
from .._logits_kernels import checked_range
from .._threads import sync_threads
from .sums import here, operand_layout, product_layout, sum_heads, token_and_head

#: Triton 3.8 renamed it.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.constexpr_function
def _rows_layout(dim: int) -> gl.BlockedLayout:
    """A thread copies 16 bytes of a row."""
    return gl.BlockedLayout([1, 16], [512 // dim, dim // 16], [4, 1], [1, 0])


@gluon.jit
def _load_half(
    queries: gl.tuple,
    factors: gl.tuple,
    tokens: gl.tensor,
    heads: gl.tensor,
    FIRST: gl.constexpr,
    COLUMNS: gl.constexpr,
    TOKENS: gl.constexpr,
    DIM: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tuple:
    """Q in shared memory and the weights, from column FIRST on and padded with zeros."""
    q, q_stride, q_head_stride = queries
    weights, weights_stride, q_scale, has_q_scale, q_scale_stride = factors
    ROWS: gl.constexpr = _rows_layout(DIM)
    token, head = token_and_head(FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(1, ROWS)), TOKENS)
    rows = (q + token * q_stride + head * q_head_stride)[:, None]
    exists = (token < tokens) & (head < heads)
    values = gl.load(
        rows + gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :], exists[:, None], other=0.0
    )
    operand = gl.allocate_shared_memory(gl.float8e4nv, [COLUMNS, DIM], operand_layout(DIM), values)
    token, head = token_and_head(FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, MMA)), TOKENS)
    exists = (token < tokens) & (head < heads)
    w = gl.load(weights + token * weights_stride + head, exists, other=0.0).to(gl.float32)
    if q_scale is not None:
        w *= q_factors(q_scale + token * q_scale_stride + head, exists & (has_q_scale != 0))
    return operand.permute((1, 0)), w


@gluon.jit
def _multiply(
    keys: gl.shared_memory_descriptor, queries: gl.shared_memory_descriptor, zeros: gl.tensor
) -> hopper.warpgroup_mma_accumulator:
    return hopper.warpgroup_mma(keys, queries, zeros, use_acc=False, is_async=True)


@gluon.jit
def _fetch(
    k: tma.tensor_descriptor, ring: gl.tuple, stage: gl.tensor, first: gl.tensor, wanted: gl.tensor
) -> None:
    tiles, full = ring
    mbarrier.expect(full.index(stage), k.block_type.nbytes, wanted)
    tma_load(k, [first, 0], full.index(stage), tiles.index(stage), wanted)


@gluon.jit
def wide_ragged_logits(
    q: gl.tensor,
    k: tma.tensor_descriptor,
    k_scale: gl.tensor,
    weights: gl.tensor,
    q_scale: gl.tensor,
    starts: gl.tensor,
    ends: gl.tensor,
    out: gl.tensor,
    tokens: gl.int32,
    heads: gl.int32,
    splits: gl.int32,
    q_stride: gl.int64,
    q_head_stride: gl.int64,
    k_stride: gl.int64,
    scale_stride: gl.int64,
    weights_stride: gl.int64,
    has_q_scale: gl.int32,
    q_scale_stride: gl.int64,
    starts_stride: gl.int64,
    ends_stride: gl.int64,
    keys: gl.int32,
    columns: gl.int32,
    from_start: gl.int32,
    out_stride: gl.int64,
    TOKENS: gl.constexpr,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    UE8M0: gl.constexpr,
) -> None:
    """It has the parameters and the programs of `ragged_logits`, but `k` is a tensor map."""
    HALF: gl.constexpr = TOKENS * HEADS // 2
    MMA: gl.constexpr = product_layout(HALF)
    zeros = gl.zeros([KEYS, HALF], gl.float32, MMA)
    SUMS: gl.constexpr = sum_heads(zeros, gl.sum(zeros, 0), TOKENS).type.layout
    program = gl.num_programs(0) - 1 - gl.program_id(0)  # causal rows: the longest first
    first_row = (program // splits * TOKENS).to(gl.int64)
    row = first_row + gl.arange(0, TOKENS, gl.SliceLayout(0, SUMS))
    ranges = starts, ends, starts_stride, ends_stride, keys, k_scale, scale_stride
    start, end, outside = checked_range(ranges, row, row < tokens, UE8M0)
    if gl.max(outside.to(gl.int32), 0) > 0:
        for i in range(program % splits, TOKENS, splits):
            own = first_row + i
            span = checked_range(ranges, own, own < tokens, UE8M0)
            if span[2]:
                least, most = column_range(span[0], span[1], columns, from_start)
                for done in range(least, most, 128):
                    column = done + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
                    gl.store(out + own * out_stride + column, float("nan"), column < most)
    scored = (start < end) & ~outside
    start, end = gl.where(scored, start, 0), gl.where(scored, end, 0)
    end = start + gl.minimum(end - start, columns)
    begin = (gl.min(gl.where(scored, start, keys), 0) // KEYS + program % splits) * KEYS
    stop, step = gl.max(end, 0), splits * KEYS
    if begin < stop:
        tiles = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, KEYS, DIM], operand_layout(DIM))
        full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for stage in gl.static_range(STAGES):
            mbarrier.init(full.index(stage), count=1)
        hopper.fence_async_shared()
        for stage in gl.static_range(STAGES):
            _fetch(k, (tiles, full), stage, begin + stage * step, stage * step < stop - begin)
        queries = q + first_row * q_stride, q_stride, q_head_stride
        if q_scale is not None:
            q_scale += first_row * q_scale_stride
        factors = (
            weights + first_row * weights_stride,
            weights_stride,
            q_scale,
            has_q_scale,
            q_scale_stride,
        )
        q0, w0 = _load_half(queries, factors, tokens - first_row, heads, 0, HALF, TOKENS, DIM, MMA)
        q1, w1 = _load_half(
            queries, factors, tokens - first_row, heads, HALF, HALF, TOKENS, DIM, MMA
        )
        key = gl.arange(0, KEYS, gl.SliceLayout(1, SUMS))
        scales = k_scale + (begin + key).to(gl.int64) * scale_stride
        targets = (out + row * out_stride - from_start * start)[None, :] + key[:, None]
        low, high = start[None, :] - key[:, None], end[None, :] - key[:, None]
        hopper.fence_async_shared()
        sync_threads()
        count, far = gl.to_tensor(0).to(gl.uint32), STAGES * step
        mbarrier.wait(full.index(0), 0)
        scores = hopper.warpgroup_mma(tiles.index(0), q0, zeros, use_acc=False)
        # No product is in flight between rounds, or the assembler would wait for each in turn.
        # The last round's second product is of a stale tile, and is dropped.
        for first in range(begin, stop, step):
            product = _multiply(tiles.index((count % STAGES).to(gl.int32)), q1, zeros)
            scale = gl.load(scales, key < stop - first, other=0)
            count += 1
            slot = (count % STAGES).to(gl.int32)
            mbarrier.wait(full.index(slot), (count // STAGES & 1).to(gl.int32), step < stop - first)
            sums = here(sum_heads(scores, w0, TOKENS))
            scores = hopper.warpgroup_mma_wait(0, [product])
            product = _multiply(tiles.index(slot), q0, zeros)
            used = ((count + STAGES - 1) % STAGES).to(gl.int32)
            _fetch(k, (tiles, full), used, first + far, far < stop - first)
            sums += sum_heads(scores, w1, TOKENS)
            if UE8M0:
                scale = ue8m0(scale)
            gl.store(targets + first, sums * scale[:, None], (low <= first) & (high > first))
            scales += step * scale_stride
            scores = hopper.warpgroup_mma_wait(0, [product])


hash_in_order(globals())
