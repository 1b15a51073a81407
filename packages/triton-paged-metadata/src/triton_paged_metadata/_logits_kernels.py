"""The indexer's logits in plain Triton, for any GPU, and the kernels that clean them.

A product has keys on its rows, and the heads of a few tokens on its columns. A thread then holds
whole runs of one key's heads, and sums them in its own registers. Programs are small and several
share an SM, so that one's sums overlap another's product.
"""

import triton
import triton.language as tl

from ._cache import hash_in_order
from ._logits_inputs import (
    column_range,
    context_length,
    is_misnamed,
    key_range,
    part_start,
    q_factors,
    ue8m0,
)

CHECKED_TILES = tl.constexpr(32)  # one for each lane, so that warps need not meet
LOOK_AHEAD = tl.constexpr(32)  # requests
FILL = tl.constexpr(2048)  # columns
NAN_FILL = tl.constexpr(32)  # columns; few, as this rare loop must cost its kernel no registers


@triton.jit
def _load_queries(
    q: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    weights_stride: tl.tensor,
    row: tl.tensor,
    q_scale: tl.tensor,
    has_q_scale: tl.tensor,
    q_scale_stride: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """(dim, columns) and (columns,), padded with zeros. `q` and `weights` point at row `row`.

    Hopper deals pairs of columns out to four lanes. Tokens take turns by pairs too, so that a lane
    has one token's heads, and fewer lanes share a sum: with four tokens, none do.
    """
    column = tl.arange(0, TOKENS * HEADS)
    token = (column // 2 % TOKENS).to(tl.int64)
    head = (column // (2 * TOKENS) * 2 + column % 2).to(tl.int64)
    exists = (token < tokens) & (head < heads)
    rows = q + token * q_token_stride + head * q_head_stride
    queries = tl.load(rows[:, None] + tl.arange(0, DIM)[None, :], exists[:, None], other=0.0)
    queries = tl.trans(queries)
    factors = tl.load(weights + token * weights_stride + head, exists, other=0.0).to(tl.float32)
    if q_scale is not None:
        entries = q_scale + (row + token) * q_scale_stride + head
        factors *= q_factors(entries, exists & (has_q_scale != 0))
    return queries, factors


@triton.jit
def _score(
    keys: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    TOKENS: tl.constexpr,
    UE8M0: tl.constexpr,
) -> tl.tensor:
    """(keys, tokens)."""
    KEYS: tl.constexpr = keys.shape[0]
    HEADS: tl.constexpr = queries.shape[1] // TOKENS
    terms = tl.maximum(tl.dot(keys, queries), 0.0, tl.PropagateNan.ALL) * weights[None, :]
    terms = tl.permute(tl.reshape(terms, (KEYS, HEADS // 2, TOKENS, 2)), (0, 2, 1, 3))
    if UE8M0:
        scales = ue8m0(scales.to(tl.int32, bitcast=True))
    return tl.sum(tl.reshape(terms, (KEYS, TOKENS, HEADS)), 2) * scales[:, None]


@triton.jit
def _load_pages(
    cache: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's keys and scales. A page that does not exist holds zeros, until `_mark_missing`."""
    row = tl.arange(0, KEYS)
    page = tl.full((KEYS,), 0, tl.int32) + tl.load(ids + first // PAGE)
    for i in tl.static_range(1, KEYS // PAGE):
        later = tl.load(ids + first // PAGE + i, first + i * PAGE < end, other=-1)
        page = tl.where(row >= i * PAGE, later, page)
    exists, base = (page >= 0) & (page < pages), cache + page.to(tl.int64) * page_stride
    row = row % PAGE if PAGE <= KEYS else row + first % PAGE
    keys = (base + row * DIM).to(tl.pointer_type(tl.float8e4nv))[:, None] + tl.arange(0, DIM)
    scales = (base + PAGE * DIM).to(tl.pointer_type(tl.float32)) + row
    return tl.load(keys, exists[:, None], other=0.0), tl.load(scales, exists, other=0.0)


@triton.jit
def _is_missing(paging: tl.tuple, key: tl.tensor, end: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Or its page holds UE8M0 scales for float32 ones. `scales` is None if they are named so."""
    ids, table_keys, pages, scales, page_stride = paging
    page = tl.load(ids + key.to(tl.uint32) // PAGE, key < tl.minimum(end, table_keys), other=-1)
    lacks = (page < 0) | (page >= pages)
    if scales is not None:
        words = (scales + page.to(tl.int64) * page_stride).to(tl.pointer_type(tl.int32))
        lacks |= is_misnamed(tl.load(words + key.to(tl.uint32) % PAGE, ~lacks, other=0))
    return (key < end) & lacks


@triton.jit
def _mark_missing(
    rows: tl.tensor,
    lengths: tl.tensor,
    paging: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    step: tl.tensor,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Writes NaN for this program's keys that lie past the table, outside the cache or in a page of
    another format, which one scale of each page shows.

    A check in the main loop would lengthen it by 2%. After it, the page ids are still in L1.
    """
    missing = tl.zeros((CHECKED_TILES,), tl.int32)
    for first in tl.range(begin, end, step * CHECKED_TILES, loop_unroll_factor=1):
        for offset in tl.static_range(0, KEYS, PAGE):
            key = first + offset + tl.arange(0, CHECKED_TILES) * step
            missing |= _is_missing(paging, key, end, PAGE).to(tl.int32)
    if tl.max(missing) > 0:
        tl.debug_barrier()  # other threads may have written zeros there
        for first in range(begin, end, step):
            keys = first + tl.arange(0, KEYS)[:, None]
            wanted = _is_missing(paging, keys, end, PAGE) & (keys < lengths[None, :])
            tl.store(rows[None, :] + keys, float("nan"), wanted)


@triton.jit
def paged_logits(
    q: tl.tensor,
    cache: tl.tensor,
    weights: tl.tensor,
    q_scale: tl.tensor,
    lens: tl.tensor,
    table: tl.tensor,
    schedule: tl.tensor,
    out: tl.tensor,
    batch: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    pages: tl.int32,
    table_keys: tl.int32,
    columns: tl.int32,
    parts: tl.int32,
    splits: tl.int32,
    q_stride: tl.int64,
    q_token_stride: tl.int64,
    q_head_stride: tl.int64,
    page_stride: tl.int64,
    weights_stride: tl.int64,
    has_q_scale: tl.int32,
    q_scale_stride: tl.int64,
    lens_stride: tl.int64,
    lens_token_stride: tl.int64,
    lens_step: tl.int32,
    table_stride: tl.int64,
    schedule_stride: tl.int64,
    out_stride: tl.int64,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    UE8M0: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """For each group of tokens, `splits` programs take turns at the tiles of a schedule's part."""
    program, groups = tl.program_id(0), tl.cdiv(tokens, TOKENS)
    part, split = program // groups // splits, program // groups % splits
    first_token = program % groups * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    layout = tokens, lens_stride, lens_token_stride, lens_step, columns
    request, begin = part_start(schedule, part, schedule_stride, parts, batch)
    last, last_end = part_start(schedule, part + 1, schedule_stride, parts, batch)
    while request < tl.minimum(last + 1, batch):
        lengths = context_length(lens, request, token, token < tokens, *layout)
        longest = tl.max(lengths)
        end = tl.where(request == last, tl.minimum(longest, last_end), longest)
        begin += (split + request) % splits * KEYS  # short requests go to different programs
        if begin < end:
            row = request.to(tl.int64) * tokens + first_token
            queries, factors = _load_queries(
                q + request.to(tl.int64) * q_stride + first_token.to(tl.int64) * q_token_stride,
                weights + row * weights_stride,
                tokens - first_token, heads, q_token_stride, q_head_stride, weights_stride,
                row, q_scale, has_q_scale, q_scale_stride, TOKENS, HEADS, DIM,
            )  # fmt: skip
            ids = table + request.to(tl.int64) * table_stride
            rows = out + (row + tl.arange(0, TOKENS)) * out_stride
            stop = tl.minimum(end, table_keys)
            for first in tl.range(begin, stop, splits * KEYS, num_stages=STAGES):
                tile = _load_pages(cache, ids, first, stop, pages, page_stride, KEYS, PAGE, DIM)
                key = first + tl.arange(0, KEYS)[:, None]
                logits = _score(*tile, queries, factors, TOKENS, UE8M0)
                # Top-k reads them next, and writing them out now would interrupt DRAM's reads.
                wanted = key < lengths[None, :]
                tl.store(rows[None, :] + key, logits, wanted, eviction_policy="evict_last")
            paging = ids, table_keys, pages, None if UE8M0 else cache + PAGE * DIM, page_stride
            _mark_missing(rows, lengths, paging, begin, end, splits * KEYS, KEYS, PAGE)
        request, begin = request + 1, 0
        if longest == 0:  # padding comes in runs
            ahead = request + tl.arange(0, LOOK_AHEAD)[:, None]
            exists = (ahead < batch) & (token < tokens)[None, :]
            busy = context_length(lens, ahead, token[None, :], exists, *layout) > 0
            request = tl.min(tl.where(busy, ahead, request + LOOK_AHEAD))


@triton.jit
def _fill_nan(row: tl.tensor, begin: tl.tensor, end: tl.tensor) -> None:
    for first in range(begin, end, NAN_FILL):
        column = first + tl.arange(0, NAN_FILL)
        tl.store(row + column, float("nan"), column < end)


@triton.jit
def checked_range(
    ranges: tl.tuple, row: tl.tensor, exists: tl.tensor, UE8M0: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`key_range`, which is also refused if its first scale is misnamed: that spares the loop."""
    starts, ends, starts_stride, ends_stride, keys, k_scale, scale_stride = ranges
    start, end, refused = key_range(starts, ends, row, exists, starts_stride, ends_stride, keys)
    if not UE8M0:
        entry = k_scale + start.to(tl.int64) * scale_stride
        scale = tl.load(entry, (start < end) & ~refused, other=0.0)
        refused |= is_misnamed(scale.to(tl.int32, bitcast=True))
    return start, end, refused


@triton.jit
def ragged_logits(
    q: tl.tensor,
    k: tl.tensor,
    k_scale: tl.tensor,
    weights: tl.tensor,
    q_scale: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    heads: tl.int32,
    splits: tl.int32,
    q_stride: tl.int64,
    q_head_stride: tl.int64,
    k_stride: tl.int64,
    scale_stride: tl.int64,
    weights_stride: tl.int64,
    has_q_scale: tl.int32,
    q_scale_stride: tl.int64,
    starts_stride: tl.int64,
    ends_stride: tl.int64,
    keys: tl.int32,
    columns: tl.int32,
    from_start: tl.int32,
    out_stride: tl.int64,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    UE8M0: tl.constexpr,
) -> None:
    """For each group of tokens, `splits` programs take turns at the tiles that any of them sees."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # causal rows: the longest first
    first_row = (program // splits * TOKENS).to(tl.int64)
    row = first_row + tl.arange(0, TOKENS)
    ranges = starts, ends, starts_stride, ends_stride, keys, k_scale, scale_stride
    start, end, outside = checked_range(ranges, row, row < tokens, UE8M0)
    if tl.max(outside.to(tl.int32)) > 0:
        for i in range(program % splits, TOKENS, splits):
            own = first_row + i
            span = checked_range(ranges, own, own < tokens, UE8M0)
            if span[2]:
                _fill_nan(
                    out + own * out_stride, *column_range(span[0], span[1], columns, from_start)
                )
    scored = (start < end) & ~outside
    start, end = tl.where(scored, start, 0), tl.where(scored, end, 0)
    end = start + tl.minimum(end - start, columns)
    begin = (tl.min(tl.where(scored, start, keys)) // KEYS + program % splits) * KEYS
    stop = tl.max(end)
    if begin < stop:
        queries, factors = _load_queries(
            q + first_row * q_stride, weights + first_row * weights_stride,
            tokens - first_row, heads, q_stride, q_head_stride, weights_stride,
            first_row, q_scale, has_q_scale, q_scale_stride, TOKENS, HEADS, DIM,
        )  # fmt: skip
        # All that differs between threads is worked out here, so a tile adds only scalars.
        key = tl.arange(0, KEYS)
        offsets = key.to(tl.int64)[:, None] * k_stride + tl.arange(0, DIM)[None, :]
        scale_offsets = key.to(tl.int64) * scale_stride
        targets = (out + row * out_stride - from_start * start)[None, :] + key[:, None]
        low, high = start[None, :] - key[:, None], end[None, :] - key[:, None]
        for first in tl.range(begin, stop, splits * KEYS, num_stages=STAGES):
            far, exists = tl.cast(first, tl.int64), key < stop - first
            tile = tl.load(k + far * k_stride + offsets, exists[:, None], other=0.0)
            scales = tl.load(k_scale + far * scale_stride + scale_offsets, exists, other=0.0)
            logits = _score(tile, scales, queries, factors, TOKENS, UE8M0)
            tl.store(targets + first, logits, (low <= first) & (high > first))


@triton.jit
def _fill(
    row: tl.tensor, begin: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor
) -> None:
    for first in range((split + begin // FILL) * FILL, end, splits * FILL):
        column = first + tl.arange(0, FILL)
        tl.store(row + column, float("-inf"), (column >= begin) & (column < end))


@triton.jit
def clean_paged(
    lens: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    tokens: tl.int32,
    lens_stride: tl.int64,
    lens_token_stride: tl.int64,
    lens_step: tl.int32,
    columns: tl.int32,
    out_stride: tl.int64,
) -> None:
    row, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    layout = tokens, lens_stride, lens_token_stride, lens_step, columns
    length = context_length(lens, row // tokens, row % tokens, row >= 0, *layout)
    _fill(out + row.to(tl.int64) * out_stride, length, columns, split, splits)


@triton.jit
def clean_ragged(
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    starts_stride: tl.int64,
    ends_stride: tl.int64,
    keys: tl.int32,
    columns: tl.int32,
    from_start: tl.int32,
    out_stride: tl.int64,
) -> None:
    row, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    start, end, _ = key_range(starts, ends, row, row >= 0, starts_stride, ends_stride, keys)
    first, stop = column_range(start, end, columns, from_start)
    _fill(out + row * out_stride, 0, first, split, splits)
    _fill(out + row * out_stride, stop, columns, split, splits)


hash_in_order(globals())
