"""A forward kernel's parameters for a call: its tensors' tiles, and the schedule."""

import math
from typing import Any

from cute_core import Sequences
from cute_core.attention.combine.params import TASKS
from cute_core.attention.combine.workspace import Workspace
from cute_core.attention.invariant.segments import AnchoredKeys
from cute_core.attention.keys import Keys
from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages, requests_with_keys
from cute_core.attention.variants.arguments import Arguments
from cute_core.device.rows import Rows
from cute_core.device.tma import TokenTiles
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.gpus import Device
from cute_schedulers import Atomic, LaunchControl, Order, Scheduler, balanced, longest_first, ragged
from cute_schedulers.by_cost import by_cost
from cute_schedulers.mixed import MixedLine, MixedQueue
from cute_schedulers.ragged import LongRequests

from ..block_lists.params_builder import Listing
from ..descales import Descales
from ..operation import Attention
from .config import ForwardConfig
from .heuristics import HEURISTICS, heads_per_tile, rows_per_tile
from .invariant import fold_workspace, with_segments
from .params import Params, SplitKv


def workspace_of(config: ForwardConfig, slots: int) -> Workspace:
    return Workspace(slots, config.tile_rows, config.v_dim)


def largest_workspace(config: ForwardConfig, sm_count: int, batch: int, invariant: bool) -> int:
    if invariant:
        return fold_workspace(config, sm_count, batch).bytes
    return workspace_of(config, 2 * (sm_count // config.ctas)).bytes


def _order(
    config: ForwardConfig,
    call: Attention,
    device: Device,
    queries: Sequences,
    keys: Keys,
    pack: int,
    tile_tokens: int,
) -> Order:
    heads = call.q.shape[-2] // pack
    packs = max(heads // call.k.shape[-2], 1)
    key_bytes = max((call.k.shape[-1] + call.v.shape[-1]) * call.k.element_bytes // packs, 1)
    l2_bytes = int(device.l2_bytes * HEURISTICS[config.arch].l2_share)
    if not config.ragged:
        return longest_first(
            blocks=-(-queries.tokens // tile_tokens),
            heads=heads,
            batch=queries.batch,
            head_bytes=keys.requests.tokens * key_bytes,
            # Unmasked tiles are equally long, so one head at a time is best for L2.
            l2_bytes=0 if keys.mask.right == UNBOUNDED else l2_bytes,
        )
    order = ragged(
        # An absent tensor has a pointer too, which would make the order count too few tiles.
        queries if call.cu_seqlens_q else queries.replace(cu_seqlens=0),
        heads=heads,
        block_rows=tile_tokens,
        keys=keys.requests,
        key_bytes=key_bytes,
        l2_bytes=l2_bytes,
        longest_first=True,
        padding=True,
    )
    return order.replace(queries=queries)


def _listed_order(listing: Listing, pack: int, tile_tokens: int) -> Order:
    call = listing.call
    tokens = max(min(call.block_queries, listing.queries.tokens), 1)
    return by_cost(
        jobs=listing.query_order(is_ragged=call.cu_seqlens_q is not None).size,
        heads=listing.key_lists.group.value // pack,
        splits=-(-tokens // tile_tokens),
    )


def _split_kv_scheduler(
    config: ForwardConfig, call: Attention, device: Device, order: Any, keys: Keys
) -> SplitKv:
    tuned = HEURISTICS[config.arch]
    queries, heads, tile_tokens = order.queries, max(order.heads, 1), order.block_rows.value
    workers = device.sm_count // config.ctas
    has_queue = queries.tokens > tile_tokens
    is_decode = not has_queue or (
        call.cu_seqlens_q is not None and 4 * queries.tokens <= call.batch * tile_tokens
    )
    # Adjacent heads then read whole rows of DRAM, which is worth leaving a few SMs idle.
    groups = (n for n in tuned.cta_groups if heads % n == 0 and workers % n <= workers // 16)
    # On the stream-K line, each pack of heads counts as one row of its request.
    even = balanced(
        queries,
        keys.requests,
        workers,
        tile_rows=1,
        block_keys=config.tile_n,
        pack=heads,
        gang=next(groups) if is_decode else 1,
        overhead=tuned.split_overhead,
    )
    is_slow = config.invariant or config.gathers or config.converted
    line = MixedLine(
        **vars(even),
        spans=keys,
        tile_tokens=order.block_rows,
        most=tile_tokens,
        step_cost=tuned.slow_decode_cost if is_slow else tuned.decode_cost,
    )
    scheduler = SplitKv(
        line=line,
        queue=MixedQueue(**vars(order)).replace(size=order.size if has_queue else 0),
        counter=call.pointers.counter,
        partial=workspace_of(config, line.slots).partial,
        tasks=TASKS,
    )
    return with_segments(scheduler, config, call, device) if config.invariant else scheduler


def _keys(config: ForwardConfig, call: Attention, run: int) -> Keys:
    table = call.page_table
    requests = Sequences(
        batch=requests_with_keys(call.batch, table),
        tokens=min(call.most_keys, UNBOUNDED - 1),
        cu_seqlens=call.pointers.cu_seqlens_k,
        seqused=call.pointers.seqused_k,
    )
    mask = Mask.of(call.causal, call.window)
    if not config.paged:
        return Keys(requests, starts=call.pointers.seqstart_k, mask=mask, run=None)
    if config.invariant:
        one, block_keys = Divisor.of(1), Divisor.of(config.tile_n)
        return AnchoredKeys(requests, call.pointers.seqstart_k, mask, one, block_keys)
    aligned = Divisor.of(run if table and not config.gathers else 1)
    return Keys(requests, starts=call.pointers.seqstart_k, mask=mask, run=aligned)


def make_params(
    config: ForwardConfig,
    call: Attention,
    device: Device,
    first_channel: int = 0,
    decoded_tokens: int = 0,
) -> Params:
    """`first_channel` is where `call.v` and `call.out` start, if they are part of wider ones.

    The decode kernel has taken the requests of up to `decoded_tokens`.
    """
    pointers = call.pointers
    q, k, v, out = (x.with_rank(4) for x in (call.q, call.k, call.v, call.out))
    _, tokens, heads, dim = q.shape
    pack = heads_per_tile(config, call)
    q_tile_tokens = rows_per_tile(config, call, pack, device.sm_count) // pack
    # TMA loads a block of keys in runs that stay inside a page.
    run = math.gcd(k.shape[1] if call.page_table else 0, config.tile_n // config.ctas)
    v_run = run if config.paged else config.tile_n
    queries = Sequences(call.batch, tokens, pointers.cu_seqlens_q, pointers.seqused_q)
    keys = _keys(config, call, run)
    listing = Listing(call, queries, keys, config.tile_n) if config.block_sparse else None
    if listing is None:
        order = _order(config, call, device, queries, keys, pack, q_tile_tokens * config.parts)
    else:
        order = _listed_order(listing, pack, q_tile_tokens * config.parts)
    scheduler: Scheduler | SplitKv
    if config.split_kv:
        scheduler = _split_kv_scheduler(config, call, device, order, keys)
    elif config.follows_decode:
        atomic = Atomic(device.sm_count, pointers.counter, draws_first=decoded_tokens > 0)
        scheduler = Scheduler(LongRequests(**vars(order), most=decoded_tokens), atomic)
    else:
        dispatch = LaunchControl() if config.ctas > 1 else Atomic(device.sm_count, pointers.counter)
        scheduler = Scheduler(order, dispatch, sharers=config.ctas)
    v_tiles = TokenTiles.of(pointers.v, v, v_run, swizzle=config.v_swizzle)
    out_tiles = TokenTiles.of(pointers.out, out, q_tile_tokens, pack)
    return Params(
        q=TokenTiles.of(pointers.q, q, q_tile_tokens, pack),
        k=Rows.of(pointers.k, k) if config.gathers else TokenTiles.of(pointers.k, k, run),
        v=Rows.of(pointers.v, v) if config.gathers else v_tiles,
        out=out_tiles if config.stores_by_tma else Rows.of(pointers.out, out),
        lse=Rows.of(pointers.lse, call.batched_lse),
        lse_words=call.lse_words,
        key_dim=dim if config.gathers else None,
        value_dim=v.shape[3],
        scale=(dim**-0.5 if call.scale is None else call.scale) * LOG2_E,
        sink=Numbers.of(pointers.sink, call.sink),
        queries=queries,
        keys=keys,
        pages=Pages.of(pointers.page_table, call.page_table, k) if config.paged else None,
        heads=heads,
        pack=Divisor.of(pack),
        packs=Divisor.of(max(heads // k.shape[2] // pack, 1)),
        scheduler=scheduler,
        descales=Descales.of(call) if config.fp8_cache else None,
        variant=Arguments.of(call.variant, first_channel, unfused=config.invariant),
        key_lists=None if listing is None else listing.key_lists,
    )
