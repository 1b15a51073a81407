"""Context-parallel decode: every rank has the same queries, and a part of each request's keys.

All ranks of the group must make the same call. Each attends to its own keys, one all-gather
exchanges the results, and each merges them by their LSE.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cute_core import SoftCap
from cute_core.attention.numbers import check_sink
from cute_core.runtime.checks import ALIGN_BYTES, expect

from ._ops import attention as _attention
from ._ops import merge as _merge
from ._ops import mla as _mla
from ._runtime.describe import info_of
from ._runtime.routes import needs_op, refuse_gradients
from ._runtime.states import check_states

__all__ = ["attention", "merge_states", "mla_decode"]

Group = Any  # a `ProcessGroup`, or None for the default one


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    causal: bool = False,
    last_rank: int | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Any,
) -> Any:
    """`cute_attention.attention` over the keys of all ranks; every rank gets the result.

    Args:
        q: The same on every rank.
        k: This rank's keys. Any of a request's keys may lie on any rank, and a rank may have none.
        v: Their values.
        group: The process group; by default the whole world.
        causal: With more than one query a request, or `cu_seqlens_q`, it needs `last_rank`.
        last_rank: The rank, within the group, whose keys end with those of the queries themselves.
        sink: The same on every rank. It is counted once.
        return_lse: Also return the LSE over all keys.
        out: Written in place and returned.
        options: Lengths, pages and descales describe this rank's keys. A rank does not know its
            keys' positions, so there is no `window`, and no variant but `SoftCap`.
    """
    local = _local_options(q, group, causal, last_rank, sink, options)
    state = _attention.attention(q, k, v, return_lse=True, **local)
    return merge_states(*state, group=group, return_lse=return_lse, out=out)


def mla_decode(
    q: Tensor | Sequence[Tensor],
    kv_cache: Tensor | Sequence[Tensor],
    page_table: Tensor | None = None,
    seqlens: Tensor | None = None,
    *,
    group: Group = None,
    causal: bool = False,
    last_rank: int | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Any,
) -> Any:
    """`cute_attention.mla_decode` over the keys of all ranks, with the options of `attention`."""
    first = q[0] if isinstance(q, (tuple, list)) and q else q
    local = _local_options(first, group, causal, last_rank, sink, options)
    state = _mla.mla_decode(q, kv_cache, page_table, seqlens, return_lse=True, **local)
    return merge_states(*state, group=group, return_lse=return_lse, out=out)


def merge_states(
    part: Tensor,
    lse: Tensor,
    *,
    group: Group = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Join each rank's result over its own keys, and its float32 LSE, into that over all keys.

    A sink must be in exactly one rank's state. Every rank gets the same bits.
    """
    info_of("part", part, "part", part)
    info_of("lse", lse, "part", part)
    needs_op({"part": part, "lse": lse, "out": out})  # refuses a wrapper before the exchange
    check_states([part[None]], [lse[None]], out)
    refuse_gradients("distributed.merge_states", {"part": part, "lse": lse})
    parts, lses = _all_gather((part, lse), _member_of(group))
    return _merge.merge_states(parts, lses, return_lse=return_lse, out=out)


def _all_gather(tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Each tensor, stacked by rank. As bytes they share one collective, whose latency dominates."""
    sizes = ((x.numel() * x.itemsize // ALIGN_BYTES + 1) * ALIGN_BYTES for x in tensors)
    *firsts, size = accumulate(sizes, initial=0)

    def unpacked(rows: Tensor) -> list[Tensor]:
        return [
            rows.view(x.dtype).narrow(1, first // x.itemsize, x.numel()).view(len(rows), *x.shape)
            for x, first in zip(tensors, firsts, strict=True)
        ]

    own, every = (
        tensors[0].new_empty((rows, size), dtype=torch.uint8)
        for rows in (1, dist.get_world_size(group))
    )
    for place, x in zip(unpacked(own), tensors, strict=True):
        place.copy_(x)
    dist.all_gather_into_tensor(every, own, group=group)
    return unpacked(every)


def _member_of(group: Group) -> Group:
    expect(dist.get_rank(group) >= 0, "group", "include this process", "one that does not")
    return group


def _local_options(
    q: Any, group: Group, causal: bool, last_rank: int | None, sink: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """What only one rank uses is checked on all, or the others would wait for it in vain."""
    rank, ranks = dist.get_rank(_member_of(group)), dist.get_world_size(group)
    info_of("q", q, "q", q)
    sinks = None if sink is None else info_of("sink", sink, "q", q)
    expect(q.dim() in (3, 4), "q", "have 3 or 4 axes", tuple(q.shape))
    if sinks is not None:
        needs_op({"q": q, "sink": sink})  # refuses a wrapper
        check_sink(sinks, q.shape[-2])
        refuse_gradients("context-parallel decode", {"sink": sink})
        # An LSE of +inf would count as a state without keys.
        sink = sink.resolve_neg().float().clamp(max=torch.finfo(torch.float32).max)
    if last_rank is not None:
        expect(last_rank in range(ranks), "last_rank", f"be from 0 to {ranks - 1}", last_rank)
    elif causal:
        wanted = "be given with causal=True, unless q is dense and has one token a request"
        expect(q.dim() == 4 and q.shape[1] <= 1, "last_rank", wanted, None)
    window, variant = options.get("window"), options.get("variant")
    expect(window is None, "window", "be None across ranks", window, NotImplementedError)
    for one in variant if isinstance(variant, (tuple, list)) else [variant]:
        fits, wanted = one is None or type(one) is SoftCap, "be SoftCap or None across ranks"
        expect(fits, "variant", wanted, type(one).__name__, NotImplementedError)
    return options | {"causal": causal and rank == last_rank, "sink": None if rank else sink}
