"""Hopper's paged logits. A program is a warp group, and the code is a thread's: see `_threads.py`.

A short call is a chain of loads: the schedule; a request's lengths, page ids, Q and weights, all at
once; its pages. A long one is bound by DRAM, and keeps its logits in L2 by letting the keys go.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .._cache import hash_in_order
from .._logits_inputs import context_length, float32_scale, part_start, q_factors, ue8m0
from .._threads import (
    ballot,
    follow_previous_kernel,
    from_lane,
    l2_policy,
    load_shared_runs,
    prefetch_few,
    prefetch_line,
    quotient,
    shared_start,
    store_shared,
    sync_threads,
    thread_index,
    unhoisted,
)
from .pages import KEYS, Cache, deal_channels, fetch, has_page, open_ring, own_box, read, ring_at
from .sums import here, operand_layout, product_layout, sum_heads, token_and_head

THREADS = gl.constexpr(128)
_Q_ROWS = gl.constexpr(16)  # that the threads load at once


class Requests(NamedTuple):
    lens: gl.tensor
    lens_layout: gl.tuple  # the last arguments of `context_length`
    first_token: gl.tensor  # of this program's group
    tokens: gl.tensor
    end: gl.tensor  # the request after this program's last
    table: gl.tensor
    table_stride: gl.tensor
    table_keys: gl.tensor


class Queries(NamedTuple):
    q: gl.tensor
    q_strides: gl.tuple
    weights: gl.tensor
    weights_stride: gl.tensor
    scale: gl.tensor
    scale_stride: gl.tensor
    has_scale: gl.tensor
    heads: gl.tensor


@gluon.jit
def _lengths(requests: Requests, request: gl.tensor, slot: gl.tensor) -> gl.tensor:
    token = requests.first_token + slot
    exists = (request < requests.end) & (token < requests.tokens)
    return context_length(requests.lens, request, token, exists, *requests.lens_layout)


@gluon.jit
def _page_id(
    requests: Requests, request: gl.tensor, key: gl.tensor, end: gl.tensor, PAGE: gl.constexpr
) -> gl.tensor:
    """Of this warp's box of the tile that begins at `key`. From `end` on it is -1."""
    key += own_box(PAGE)
    entry = requests.table + request.to(gl.int64) * requests.table_stride + key // PAGE
    return gl.load(entry, key < gl.minimum(end, requests.table_keys.to(gl.uint32)), other=-1)


@gluon.jit
def _look_at(
    requests: Requests, request: gl.tensor, tiles: gl.tuple, slot: gl.tensor, RING: gl.constexpr
) -> gl.tuple:
    """A request's lengths, and in lane i the page id of tile i, which need not wait for them."""
    first, step = tiles
    lane = (thread_index() & 31).to(gl.uint32)
    end = gl.where((request < requests.end) & (lane <= RING.stages), requests.table_keys, 0)
    ids = _page_id(requests, request, first + lane * step, end.to(gl.uint32), RING.page)
    return _lengths(requests, request, slot), ids


@gluon.jit
def _skip_padding(requests: Requests, request: gl.tensor, TOKENS: gl.constexpr) -> gl.tensor:
    """The first of the next 32 requests that has a key, or the one after them."""
    LANES: gl.constexpr = gl.BlockedLayout([1, TOKENS], [32, 1], [4, 1], [1, 0])
    later = request + gl.arange(0, 32, gl.SliceLayout(1, LANES))[:, None]
    slot = gl.arange(0, TOKENS, gl.SliceLayout(0, LANES))[None, :]
    is_busy = _lengths(requests, later, slot) > 0
    return gl.min(gl.min(gl.where(is_busy, later, request + 32), 1), 0)


@gluon.jit
def _load_queries(
    queries: Queries,
    requests: Requests,
    request: gl.tensor,
    TOKENS: gl.constexpr,
    COLUMNS: gl.constexpr,
    CHUNK: gl.constexpr,
    DIM: gl.constexpr,
) -> gl.tuple:
    """Each chunk of Q, in words, and a column's weight for each thread. The padding is zeros."""
    WORDS: gl.constexpr = gl.BlockedLayout([1, DIM // 32], [4, 8], [4, 1], [1, 0])
    request, thread = request.to(gl.int64), unhoisted(thread_index()).to(gl.uint32)
    request_stride, token_stride, head_stride = queries.q_strides
    token, head = token_and_head(thread * _Q_ROWS // THREADS, TOKENS)
    token += requests.first_token
    own = queries.q + request * request_stride + token * token_stride + head * head_stride
    heads_left = gl.where(token < requests.tokens, queries.heads - head, 0).to(gl.int32)
    word = gl.arange(0, DIM // 4, gl.SliceLayout(0, WORDS))[None, :]
    chunks: gl.tuple = ()
    for first in gl.static_range(0, COLUMNS, CHUNK):
        column = first + gl.arange(0, CHUNK, gl.SliceLayout(1, WORDS))[:, None]
        later = column // _Q_ROWS * (_Q_ROWS // TOKENS)  # heads
        rows = (own + later * head_stride).to(gl.pointer_type(gl.int32))
        chunks += (gl.load(rows + word, later < heads_left, other=0),)

    weights: gl.tuple = ()
    for first in gl.static_range(0, COLUMNS, THREADS):
        token, head = token_and_head(first + thread, TOKENS)
        token += requests.first_token
        row = request * requests.tokens + token
        exists = (token < requests.tokens) & (head < queries.heads)
        entry = queries.weights + row * queries.weights_stride + head
        weight = gl.load(entry, exists, other=0.0).to(gl.float32)
        if queries.scale is not None:
            scales = queries.scale + row * queries.scale_stride + head
            weight *= q_factors(scales, exists & (queries.has_scale != 0))
        weights += (weight,)
    return chunks, weights


@gluon.jit
def _share_queries(
    loaded: gl.tuple, operands: gl.shared_memory_descriptor, weights_address: gl.tensor
) -> gl.tuple:
    """Puts Q into shared memory, and returns each chunk's weights in the layout of its product."""
    CHUNK: gl.constexpr = operands.shape[1]
    chunks, own_weights = loaded
    sync_threads()
    for i in gl.static_range(len(chunks)):
        operands.index(i).store(deal_channels(chunks[i]))
    for i in gl.static_range(len(own_weights)):
        bits = own_weights[i].to(gl.int32, bitcast=True)
        store_shared(weights_address + 4 * (i * THREADS + thread_index()), bits, True)
    hopper.fence_async_shared()
    sync_threads()
    weights: gl.tuple = ()
    for i in gl.static_range(len(chunks)):
        column = i * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, product_layout(CHUNK)))
        pairs = load_shared_runs(weights_address + 4 * column, 2)
        weights += (pairs.to(gl.float32, bitcast=True),)
    return weights


@gluon.jit
def _multiply(
    keys: gl.tensor, operands: gl.shared_memory_descriptor, INDEX: gl.constexpr
) -> hopper.warpgroup_mma_accumulator:
    CHUNK: gl.constexpr = operands.shape[1]
    zeros = gl.zeros([KEYS, CHUNK], gl.float32, product_layout(CHUNK))
    q = operands.index(INDEX).permute((1, 0))
    return hopper.warpgroup_mma(keys, q, zeros, use_acc=False, is_async=True)


@gluon.jit
def paged_logits(
    q: gl.tensor,
    cache: gl.tensor,
    weights: gl.tensor,
    q_scale: gl.tensor,
    lens: gl.tensor,
    table: gl.tensor,
    schedule: gl.tensor,
    out: gl.tensor,
    batch: gl.int32,
    tokens: gl.int32,
    heads: gl.int32,
    pages: gl.int32,
    table_keys: gl.int32,
    columns: gl.int32,
    parts: gl.int32,
    splits: gl.int32,
    q_stride: gl.int64,
    q_token_stride: gl.int64,
    q_head_stride: gl.int64,
    page_stride: gl.int64,
    weights_stride: gl.int64,
    has_q_scale: gl.int32,
    q_scale_stride: gl.int64,
    lens_stride: gl.int64,
    lens_token_stride: gl.int64,
    lens_step: gl.int32,
    table_stride: gl.int64,
    schedule_stride: gl.int64,
    out_stride: gl.int64,
    early: gl.int32,
    is_read_once: gl.int32,
    TOKENS: gl.constexpr,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
    CHUNK: gl.constexpr,
    STAGES: gl.constexpr,
    UE8M0: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """For each group of tokens, `splits` programs take turns at the tiles of a schedule's part.

    A product has CHUNK columns. The table's first `early` entries are prefetched, with the lengths.
    """
    COLUMNS: gl.constexpr = TOKENS * HEADS
    CHUNKS: gl.constexpr = COLUMNS // CHUNK
    MMA: gl.constexpr = product_layout(CHUNK)
    zeros = gl.zeros([KEYS, CHUNK], gl.float32, MMA)
    SUMS: gl.constexpr = sum_heads(zeros, gl.sum(zeros, 0), TOKENS).type.layout
    thread, program, first_token = thread_index(), gl.program_id(0), 0
    prefetch_few(table + program * (16 * THREADS), early - program * (16 * THREADS))
    prefetch_line(lens + program * lens_stride, program < batch)
    if tokens > TOKENS:
        groups = gl.cdiv(tokens, TOKENS)
        program = quotient(program, groups)
        first_token = (gl.program_id(0) - program * groups) * TOKENS
    part = quotient(program, splits)
    prefetch_line(schedule + part * schedule_stride, True)

    # Only Q needs Gluon's view of shared memory. The weights and the ring follow it.
    RING: gl.constexpr = ring_at(COLUMNS * DIM + 4 * max(COLUMNS, THREADS), STAGES, PAGE, DIM)
    UNITS: gl.constexpr = (RING.end - 1) // (CHUNK * DIM) + 1
    operands = gl.allocate_shared_memory(gl.float8e4nv, [UNITS, CHUNK, DIM], operand_layout(DIM))
    open_ring(RING)
    sync_threads()

    follow_previous_kernel()
    request, begin = part_start(schedule, part, schedule_stride, parts, batch)
    last, last_end = part_start(schedule, part + 1, schedule_stride, parts, batch)
    source = Cache(cache, pages, page_stride, l2_policy(is_read_once != 0))
    queries = Queries(
        q, (q_stride, q_token_stride, q_head_stride), weights, weights_stride,
        q_scale, q_scale_stride, has_q_scale, heads,
    )  # fmt: skip
    requests = Requests(
        lens, (tokens, lens_stride, lens_token_stride, lens_step, columns), first_token, tokens,
        gl.minimum(last + 1, batch), table, table_stride, table_keys,
    )  # fmt: skip
    slot = gl.arange(0, TOKENS, gl.SliceLayout(0, SUMS))
    row = gl.arange(0, KEYS, gl.SliceLayout(1, SUMS))[:, None]
    in_box = (thread & 2 * min(PAGE, KEYS) - 1).to(gl.uint32)  # a box has two threads a row
    first = (begin + (program - part * splits) * KEYS).to(gl.uint32)
    step, count = (splits * KEYS).to(gl.uint32), gl.to_tensor(0).to(gl.uint32)
    lengths, ids = _look_at(requests, request, (first, step), slot, RING)
    while request < requests.end:
        loaded = _load_queries(queries, requests, request, TOKENS, COLUMNS, CHUNK, DIM)
        longest = gl.max(lengths, 0)
        end = gl.where(request == last, gl.minimum(longest, last_end), longest)
        end = gl.maximum(end, begin).to(gl.uint32)
        if first < end:
            key = first + (thread & 31).to(gl.uint32) * step
            ids = gl.where(key + own_box(PAGE) < end, ids, -1)
            if (in_box < STAGES) & (key < end):
                fetch(RING, count + in_box, source, ids, key)
            page = from_lane(ids, STAGES)
            present = ballot(has_page(source, ids)) & (1 << STAGES) - 1  # a bit for each stage
            factors = _share_queries(loaded, operands, shared_start() + COLUMNS * DIM)
            out_rows = request.to(gl.int64) * tokens + first_token + slot
            targets = (out + out_rows * out_stride)[None, :] + row
            while first < end:
                keys, words = read(RING, count, MMA, gl.SliceLayout(1, SUMS))
                product = _multiply(keys, operands, 0)
                words = gl.where(present & 1 != 0, words, -1)  # NaN in either format
                scales = ue8m0(words) if UE8M0 else float32_scale(words)
                later = first + STAGES * step
                sync_threads()
                if (in_box == 0) & (later < end):
                    fetch(RING, count, source, page, later)
                present = (present | has_page(source, page).to(gl.int32) << STAGES) >> 1
                page = _page_id(requests, request, later + step, end, PAGE)
                sums = sum_heads(hopper.warpgroup_mma_wait(0, [product]), factors[0], TOKENS)
                for i in gl.static_range(1, CHUNKS):
                    sums = here(sums)
                    scores = hopper.warpgroup_mma_wait(0, [_multiply(keys, operands, i)])
                    sums += sum_heads(scores, factors[i], TOKENS)
                seen = row < lengths[None, :] - first.to(gl.int32)
                gl.store(targets + first, sums * scales[:, None], seen)
                first, count = first + step, count + 1
        # The programs' turns go on into the next request, so short ones are shared out too.
        first -= (end + KEYS - 1) // KEYS * KEYS
        request, begin = request + 1, 0
        if longest == 0:  # padding comes in runs
            request = _skip_padding(requests, request, TOKENS)
        lengths, ids = _look_at(requests, request, (first, step), slot, RING)


hash_in_order(globals())
