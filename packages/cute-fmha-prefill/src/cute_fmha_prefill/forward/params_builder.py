"""A kernel's parameters for a problem: the packing of heads, the tiles and their order."""

import math
from dataclasses import replace
from typing import Any

from cute_core import Sequences
from cute_core.attention.combine import workspace as slots
from cute_core.attention.combine.workspace import Workspace
from cute_core.attention.keys import Keys
from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages, requests_with_keys
from cute_core.attention.variants.arguments import Arguments, example
from cute_core.device.rows import Rows
from cute_core.device.tma import TokenTiles
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers import Atomic, LaunchControl, Order, Scheduler, balanced, longest_first, ragged
from cute_schedulers.mixed import MixedLine, MixedQueue

from .config import ForwardConfig
from .descales import Descales
from .operation import Problem, Tensors
from .params import Params, Serving

#: The part of L2 that the keys and values of the heads in flight may fill. L2 has two halves,
#: and each keeps its own copy of what its SMs read.
_L2_SHARE = 0.32
#: What starting a piece costs, in key blocks.
_OVERHEAD = 1
#: What a key block of a decode step costs, in those of a prefill chunk.
_STEP_COST = 0.75
#: The same where threads load or convert keys, or pieces are fixed and so fall unevenly. It errs
#: high, as a CTA can leave the line for the queue but not come back.
_SAFE_STEP_COST = 1.1
#: With `batch_invariant`: the slots for each request, and the fewest key blocks in a piece.
_FIXED_SLOTS, _FIXED_BLOCKS = 32, 8
#: How many tiles of a decode step may go through their keys together.
_GANGS = (8, 4, 2, 1)


def heads_per_tile(spec: ForwardConfig, group: int, tokens: int, requests: int) -> int:
    """How many of a key head's `group` query heads share a tile.

    All of them, unless a divisor of `group` needs fewer tiles: 12 heads leave 8 of 128 rows idle,
    so a long prompt packs 4, and a decode step all 12.
    """

    def tiles(pack: int) -> int:
        per_tile = spec.tile_m // pack * spec.parts
        blocks = tokens // per_tile + requests if spec.ragged else -(-tokens // per_tile)
        return group // pack * blocks

    divisors = (pack for pack in range(min(group, spec.tile_m), 0, -1) if group % pack == 0)
    return min(divisors, key=tiles, default=1)


def _order(
    spec: ForwardConfig,
    queries: Sequences,
    keys: Sequences,
    heads: int,
    tokens: int,
    mask: Mask,
    key_bytes: int,
    l2_bytes: int,
) -> Order:
    if spec.ragged:
        l2: dict[str, Any] = {"keys": keys, "key_bytes": key_bytes, "l2_bytes": l2_bytes}
        return ragged(queries, heads, tokens, longest_first=True, padding=True, **l2)
    blocks = -(-queries.tokens // tokens)
    # Unmasked tiles are equally long, so one head at a time is best for L2.
    l2_bytes = 0 if mask.right == UNBOUNDED else l2_bytes
    head_bytes = keys.tokens * key_bytes
    return longest_first(blocks, heads, queries.batch, head_bytes=head_bytes, l2_bytes=l2_bytes)


def _serving(
    spec: ForwardConfig, problem: Problem, order: Any, keys: Keys, tokens: int, sm_count: int
) -> Serving:
    """For tiles of so many `tokens`."""
    t, (at, _), fixed = problem.tensors, _slots(spec, problem), problem.batch_invariant
    k, queries, heads = t.k.with_rank(4), order.queries, max(order.heads, 1)
    workers, has_queue = sm_count // spec.ctas, queries.tokens > tokens
    is_decode = not has_queue or bool(
        t.cu_seqlens_q and 4 * queries.tokens <= problem.batch * tokens
    )
    # Adjacent heads then read whole rows of DRAM, which is worth leaving a few SMs idle.
    gangs = (n for n in _GANGS if heads % n == 0 and workers % n <= workers // 16)
    even = balanced(
        queries,
        keys.requests,
        workers,
        tile_rows=1,
        block_keys=spec.tile_n,
        pack=heads,
        gang=next(gangs) if is_decode and not fixed else 1,
        overhead=_OVERHEAD,
        fixed_pieces=_FIXED_SLOTS * fixed,
        fixed_blocks=_FIXED_BLOCKS,
    )
    cost = _SAFE_STEP_COST if fixed or spec.gathers or spec.converted else _STEP_COST
    line = MixedLine(
        **vars(even), spans=keys, tile_tokens=Divisor.of(tokens), most=tokens, step_cost=cost
    )
    return Serving(
        pages=Pages.of(at.page_table, t.page_table, k),
        line=line,
        queue=MixedQueue(**vars(order)).replace(size=order.size if has_queue else 0),
        counter=at.counter,
        partial=workspace_of(spec, line.slots).partial,
        tasks=slots.TASKS,
        key_dim=k.shape[3],
    )


def workspace_of(spec: ForwardConfig, count: int) -> Workspace:
    return Workspace(count, spec.tile_rows, spec.v_dim)


def largest_workspace(spec: ForwardConfig, sm_count: int, batch: int, batch_invariant: bool) -> int:
    count = batch * _FIXED_SLOTS if batch_invariant else 2 * (sm_count // spec.ctas)
    return workspace_of(spec, count).bytes


def _slots(spec: ForwardConfig, problem: Problem) -> tuple[Tensors, int]:
    """And the variant's first. In a kernel that serves, the combine kernel's come before."""
    at = [Pointer(spec.serves * slots.SLOTS + i) for i in range(len(problem.slots))]
    own = len(Tensors._fields) - 2
    return Tensors(*at[:own], *at[-2:]), at[own].slot


def pack_of(spec: ForwardConfig, problem: Problem) -> int:
    t = problem.tensors
    (tokens, heads), key_heads = t.q.shape[-3:-1], t.k.shape[-2]
    if problem.batch_invariant:  # nothing but the heads may decide
        return heads_per_tile(spec, heads // key_heads, 1, 1)
    if t.cu_seqlens_q is None:
        return heads_per_tile(replace(spec, ragged=False), heads // key_heads, tokens, 1)
    return heads_per_tile(spec, heads // key_heads, tokens, problem.batch)


def make_params(spec: ForwardConfig, problem: Problem, sm_count: int, l2_bytes: int) -> Params:
    t, (at, variant_slot) = problem.tensors, _slots(spec, problem)
    q, k, v, out = (x.with_rank(4) for x in t[:4])
    (_, tokens, heads, dim), key_heads, value_dim = q.shape, k.shape[2], v.shape[3]
    pack, key_rows = pack_of(spec, problem), spec.tile_n // spec.ctas
    packs, q_tile_tokens = max(heads // key_heads // pack, 1), spec.tile_m // pack
    tile_tokens, mask = q_tile_tokens * spec.parts, Mask.of(problem.causal, problem.window)
    queries = Sequences(problem.batch, tokens, at.cu_seqlens_q, at.seqused_q)
    capacity = min(k.shape[1] * (t.page_table.shape[1] if t.page_table else 1), UNBOUNDED - 1)
    keyed = requests_with_keys(problem.batch, t.page_table)
    requests = Sequences(keyed, capacity, at.cu_seqlens_k, at.seqused_k)
    run = math.gcd(k.shape[1] if t.page_table else 0, key_rows)
    aligned = Divisor.of(run if t.page_table and not spec.gathers else 1) if spec.serves else None
    keys = Keys(requests, at.seqstart_k if spec.serves else None, mask, aligned)
    key_bytes = max((dim + value_dim) * k.element_bytes // packs, 1)
    l2_bytes = int(l2_bytes * _L2_SHARE)
    # An absent tensor has a pointer too, which would make the order count too few tiles.
    counted = queries if t.cu_seqlens_q else queries.replace(cu_seqlens=0)
    order = _order(spec, counted, requests, heads // pack, tile_tokens, mask, key_bytes, l2_bytes)
    order = order.replace(queries=queries) if spec.ragged else order
    scheduler: Scheduler | Serving
    if spec.serves:
        scheduler = _serving(spec, problem, order, keys, tile_tokens, sm_count)
    else:
        dispatch = LaunchControl() if spec.ctas > 1 else Atomic(sm_count, at.counter)
        scheduler = Scheduler(order, dispatch, sharers=spec.ctas)
    return Params(
        q=TokenTiles.of(at.q, q, q_tile_tokens, pack),
        k=Rows.of(at.k, k) if spec.gathers else TokenTiles.of(at.k, k, run),
        v=Rows.of(at.v, v)
        if spec.gathers
        else TokenTiles.of(at.v, v, run if spec.serves else spec.tile_n),
        out=TokenTiles.of(at.out, out, q_tile_tokens, pack)
        if spec.stores_by_tma
        else Rows.of(at.out, out),
        lse=Rows.of(at.lse, problem.batched_lse),
        lse_words=1 + problem.paired_lse,
        value_dim=value_dim,
        scale=(dim**-0.5 if problem.scale is None else problem.scale) * LOG2_E,
        sink=Numbers.of(at.sink, t.sink) if spec.serves else None,
        queries=queries,
        keys=keys,
        pack=Divisor.of(pack),
        packs=Divisor.of(packs),
        scheduler=scheduler,
        descales=Descales.of(at[-5:-2], t[-5:-2]) if spec.fp8_cache else None,
        variant=Arguments.of(problem.variant, variant_slot, problem.first_channel),
    )


def example_params(spec: ForwardConfig) -> Params:
    dtypes = spec.dtype, spec.kv_dtype, spec.kv_dtype, spec.out_dtype
    tensors = Tensors(*(TensorInfo.contiguous((1, 1, 1, spec.qk_dim), dtype) for dtype in dtypes))
    return make_params(
        spec, Problem(tensors, False, None, None, False, example(spec.variant)), 2, 0
    )
