"""Which forward kernel a call gets, and how its work is cut. Any choice gives the right result."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from cute_core.attention.mask import Mask
from cute_core.runtime.architectures import by_family, row_for
from cute_core.runtime.checks import expect
from cute_core.runtime.specialize import opaque
from cute_core.runtime.tensors import FP8_DTYPES

from ..block_lists.params_builder import heads_alike
from ..operation import Attention, check_dtype, check_head_dim
from .config import ForwardConfig, Shape
from .kernel.sm90 import ForwardSm90
from .kernel.sm100 import ForwardSm100

#: Kernels exist for these head dims; a smaller one runs in the next, its channels padded by TMA.
HEAD_DIMS = (64, 96, 128, 192, 256)
#: One more kernel takes any call with a larger dim.
WIDEST = 512


class Heuristics(NamedTuple):
    choose: Callable[[Shape, bool, bool], ForwardConfig]
    #: The part of L2 that K and V of the heads in flight may fill. L2 has two halves, and each
    #: keeps its own copy of what its SMs read.
    l2_share: float
    #: Up to this many tiles per CTA, a static longest-first schedule is as even as a counter's.
    static_rounds: int
    #: A call with at most so many keys a request, and that many tiles per CTA, is mostly start-up.
    short_keys: int
    #: Split-KV is not worth a second launch for so few keys a request, at head dim 128.
    few_keys: int
    #: Likewise, a mixed batch is worth it if a tile may end so many keys after the others.
    late_keys: int
    #: A varlen batch with this many keys for each query is taken to hold decode steps.
    keys_per_query: int
    #: What a score costs in the large tile, relative to the usual. See `tune_forward.py`.
    large_tile_cost: float
    #: Whether to add the masked scores along a causal tile's diagonal, or that cost includes them.
    counts_diagonal: bool
    #: Tiles of different lengths, longest first, leave this much of a round idle.
    uneven_tail: float
    #: What starting a KV split costs, in key blocks.
    split_overhead: int
    #: What a key block of a decode step costs, in those of a prefill chunk.
    decode_cost: float
    #: The same where threads load or convert keys, or segments are fixed and fall unevenly. It
    #: errs high, as a CTA can go on from decode steps to prefill tiles but not come back.
    slow_decode_cost: float
    #: How many tiles of a decode step may go through their keys together, best first.
    cta_groups: tuple[int, ...]


_H100 = Heuristics(
    choose=ForwardSm90.choose,
    l2_share=0.32,
    static_rounds=2,
    short_keys=1024,
    few_keys=1200,
    late_keys=2560,
    keys_per_query=8,
    large_tile_cost=0.9,
    counts_diagonal=False,
    uneven_tail=0.3,
    split_overhead=1,
    decode_cost=0.75,
    slow_decode_cost=1.1,
    cta_groups=(8, 4, 2, 1),
)
#: Blackwell has not been measured. These follow from counted work, and the rest are the H100's.
_B200 = _H100._replace(
    choose=ForwardSm100.choose,
    # Both tiles do the same MMAs for a score; the large one reads half as much from L2.
    large_tile_cost=0.95,
    counts_diagonal=True,
    # A step runs a whole tile's MMAs, and its keys take 9/8 as long to come from DRAM.
    decode_cost=1.125,
    slow_decode_cost=1.125,
)
HEURISTICS = by_family(sm90=_H100, sm100=_B200)


@cache
def choose_config(
    arch: str,
    dtype: str,
    head_dim: int,
    value_dim: int,
    *,
    kv_dtype: str | None = None,
    variant: str = "",
    ragged: bool = True,
    masked: bool = True,
    large_tile_m: bool = False,
    short: bool = False,
    has_lse: bool = True,
    paged: bool = False,
    gathers: bool = False,
) -> ForwardConfig:
    """`masked`, `large_tile_m` and `short` only choose among kernels that are all right."""
    choose = row_for(arch, HEURISTICS, "attention").choose
    check_dtype("q", dtype)
    kv_dtype = kv_dtype or dtype
    fits = kv_dtype == dtype or (kv_dtype in FP8_DTYPES and dtype not in FP8_DTYPES)
    expect(fits, "k", f"be {dtype} like q, or FP8 under a 16-bit q", kv_dtype, TypeError)
    check_head_dim("q", head_dim, kv_dtype)
    check_head_dim("v", value_dim, kv_dtype)
    sizes = HEAD_DIMS if max(head_dim, value_dim) <= HEAD_DIMS[-1] else (WIDEST,)
    qk_dim, v_dim = (min(size for size in sizes if size >= dim) for dim in (head_dim, value_dim))
    shape = Shape(arch, dtype, kv_dtype, qk_dim, v_dim, ragged or paged)
    # Beside a third group, the loading warps lack the registers to gather.
    config = choose(shape, masked, large_tile_m and not gathers)
    config = replace(config, variant=variant, paged=paged, gathers=gathers)
    config = config if has_lse else config.form_without_lse()
    return config.short_form() if short else config


def heads_per_tile(config: ForwardConfig, call: Attention) -> int:
    """GQA packing: how many of a key head's query heads share a tile.

    All of them, unless a divisor of their number needs fewer tiles: 12 heads leave 8 of 128 rows
    idle, so a long prompt packs 4, and a decode step all 12.
    """
    group = int(call.q.shape[-2] // call.k.shape[-2])
    tokens, requests = call.q.shape[-3], call.batch
    if config.block_sparse:  # a tile has one list
        group, tokens = heads_alike(call), min(tokens, call.block_queries)

    def tiles(pack: int) -> int:
        tile_tokens = config.tile_m // pack * config.parts
        if call.cu_seqlens_q is None or config.block_sparse:
            return group // pack * -(-tokens // tile_tokens)
        return group // pack * (tokens // tile_tokens + requests)

    divisors = (pack for pack in range(min(group, config.tile_m), 0, -1) if group % pack == 0)
    return min(divisors, key=tiles, default=1)


def _tiles(config: ForwardConfig, call: Attention, pack: int, tile_m: int) -> int:
    """How many tiles the call has, if its requests are alike."""
    tokens, tile_tokens = call.q.shape[-3], tile_m // pack * config.parts
    if call.cu_seqlens_q is None:
        return call.batch * -(-tokens // tile_tokens) * (call.q.shape[-2] // pack)
    return max(-(-tokens // tile_tokens), call.batch) * (call.q.shape[-2] // pack)


def wants_counter(config: ForwardConfig, call: Attention, pack: int, tile_m: int, sms: int) -> bool:
    """Whether a counter would balance the tiles better than a static schedule."""
    lengths = call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_q, call.seqused_k, call.seqstart_k
    is_uneven = call.batch > 1 and any(lengths)
    tiles = _tiles(config, call, pack, tile_m)
    if call.cu_seqlens_q is not None:  # each request may end in a partial tile
        tiles += (call.batch - 1) * (call.q.shape[-2] // pack)
    return (
        config.ctas == 1
        and tiles > (1 if is_uneven else HEURISTICS[config.arch].static_rounds) * sms
    )


def rows_per_tile(config: ForwardConfig, call: Attention, pack: int, sm_count: int) -> int:
    """Fewer than `tile_m`, if that still leaves an SM for each tile."""
    rows = config.row_step
    if config.split_kv or config.block_sparse or rows == config.tile_m or pack > rows:
        return config.tile_m
    return rows if _tiles(config, call, pack, rows) <= sm_count else config.tile_m


def _longest_tile(config: ForwardConfig, call: Attention, tile_tokens: int) -> int:
    """The most work that a tile can have, in keys of head dim 128."""
    mask = Mask.of(call.causal, call.window)
    keys = min(call.most_keys, mask.left + mask.right + tile_tokens)
    return keys * (config.qk_dim + config.v_dim) // 256


def may_split(config: ForwardConfig, call: Attention, sm_count: int) -> bool:
    """Whether the shapes suggest short requests with many keys, or too few tiles for the SMs."""
    tuned, pack = HEURISTICS[config.arch], heads_per_tile(config, call)
    tokens, tile_tokens = call.q.shape[-3], config.tile_m // pack * config.parts
    tile_keys = _longest_tile(config, call, tile_tokens)
    if tile_keys <= tuned.few_keys:
        return False
    if call.cu_seqlens_q is None:
        has_steps = tokens <= tile_tokens
    else:
        has_steps = call.batch > 1 and call.most_keys_in_all >= tuned.keys_per_query * tokens
        has_steps = has_steps or tokens <= call.batch * tile_tokens // 4
    workers = sm_count // config.ctas
    idle = workers - _tiles(config, call, pack, config.tile_m)
    return has_steps or (2 * idle >= workers and tile_keys * idle > tuned.few_keys * workers)


def has_long_prefill(config: ForwardConfig, call: Attention, sm_count: int) -> bool:
    """Whether a varlen batch has enough tiles not to split them, if all but one request decode.

    They must fill half of the SMs, and more if they can be long: one may then end far later
    than the others, which are taken to be half as long.
    """
    if call.cu_seqlens_q is None:
        return False
    pack = heads_per_tile(config, call)
    tile_tokens = config.tile_m // pack * config.parts
    tiles = (call.q.shape[0] - call.batch + 1) // tile_tokens * (call.q.shape[-2] // pack)
    late = _longest_tile(config, call, tile_tokens) * (2 * sm_count - tiles) // (2 * sm_count)
    # Over an FP8 cache, the split-KV kernel would lose more on the decode steps.
    is_even = config.fp8_cache or late <= HEURISTICS[config.arch].late_keys
    return 2 * tiles > sm_count and is_even


def is_short(config: ForwardConfig, call: Attention, sm_count: int) -> bool:
    tuned = HEURISTICS[config.arch]
    tiles = _tiles(config, call, heads_per_tile(config, call), config.tile_m)
    return call.most_keys <= tuned.short_keys and tiles <= tuned.static_rounds * sm_count


def faster_tile(
    usual: ForwardConfig, large: ForwardConfig, call: Attention, sm_count: int
) -> ForwardConfig:
    """The one of two tile sizes that ends sooner, if all requests are alike."""
    tuned, mask = HEURISTICS[usual.arch], Mask.of(call.causal, call.window)
    is_masked = mask != Mask()

    def time(config: ForwardConfig) -> float:
        """In scores, for the busiest SM."""
        pack = heads_per_tile(config, call)
        tile_tokens = config.tile_m // pack * config.parts
        workers = max(sm_count // config.ctas, 1)
        diagonal = tile_tokens if tuned.counts_diagonal else 0

        @opaque
        def estimate(batch: int, heads: int, all_tokens: int, all_keys: int) -> float:
            tokens, keys = max(all_tokens / batch, 1), max(all_keys / batch, 1)
            blocks = tokens / tile_tokens
            is_ragged = config.ragged and batch > 1
            blocks = blocks + 0.5 if is_ragged else math.ceil(blocks)
            rounds = batch * blocks * (heads // pack) / workers
            seen = min(keys, mask.left + mask.right + tile_tokens)
            hidden = (
                min(max(tokens - diagonal, 0) / keys, 1) / 2 if seen == keys and is_masked else 0
            )
            uneven = max(1, rounds * (1 - hidden) + tuned.uneven_tail)
            if not is_ragged:
                uneven = min(uneven if hidden > 0.1 else math.inf, math.ceil(rounds))
            return uneven * config.tile_m * config.q_tiles * (seen + config.tile_n / 2)

        tokens = math.prod(call.q.shape[:-2])
        return estimate(max(call.batch, 1), call.q.shape[-2], tokens, call.most_keys_in_all)

    return large if large != usual and tuned.large_tile_cost * time(large) < time(usual) else usual
