"""Multi-head attention."""

import math
from typing import Any

import torch
from torch import Tensor

from cute_core import Sequences, Span
from cute_core.attention.mask import Mask
from cute_core.attention.variants import Variants
from cute_core.operation.arguments import Window
from cute_fmha_prefill.block_lists import PARTIAL, WHOLE
from cute_fmha_prefill.forward import Attention

from .._runtime.block_masks import bind_block_mask
from .._runtime.describe import describe
from .._runtime.variants import bind_variant
from ._block_mask import Blocks, blocks_of
from ._variant import Hooks

#: Queries are taken in chunks of at most this many scores, so memory grows linearly.
_CHUNK_SCORES = 1 << 25


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


def exact_dtype(q: Tensor) -> torch.dtype:
    if not q.is_floating_point():
        raise TypeError(f"q must have a floating dtype, got {q.dtype}")
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _attend_rows(
    scores: Tensor, v: Tensor, visible: Tensor, hooks: Hooks, at: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Scores are (queries, KV heads, group, keys). A variant's weights have an LSE of 0 or -inf."""
    if hooks.has("mask"):
        visible = visible & hooks.run("mask", **at)
    if hooks.has("weight"):
        weights = hooks.run("weight", score=scores, **at).masked_fill(~visible, 0)
        blind = (weights == 0).all(-1, keepdim=True)
        lse = torch.zeros_like(weights[..., 0])
    else:
        scores = hooks.run("score", score=scores, **at) if hooks.has("score") else scores
        scores = scores.masked_fill(~visible, -math.inf)
        # A row that sees nothing gets finite scores, so that its gradient is zero and not NaN.
        blind = (scores == -math.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(blind, 0)
        top = scores.detach().amax(-1)  # or the LSE's gradient would show the LSE's rounding
        weights, lse = scores.softmax(-1), top + (scores - top[..., None]).logsumexp(-1)
    out = torch.einsum("ihgj,jhd->ihgd", weights, v)
    return out.masked_fill(blind, 0), lse.masked_fill(blind[..., 0], -math.inf)


def attend_request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scale: float,
    hooks: Hooks,
    length: int,
    blocks: Blocks | None = None,
) -> tuple[Tensor, Tensor]:
    """One request that has queries, and the last of its `length` keys; all (tokens, heads, dim)."""
    (queries, heads, _), (keys, key_heads, _) = q.shape, k.shape
    q = q.unflatten(1, (key_heads, -1))
    key = torch.arange(length - keys, length, device=q.device)
    head = torch.arange(heads, device=q.device).view(key_heads, -1, 1)
    positions = torch.arange(length - queries, length, device=q.device)[:, None, None, None]
    if blocks is not None:  # what is hidden from all may be NaN
        k, v = (x.where(blocks.listed_keys(keys)[..., None], 0) for x in (k, v))
    chunk, states = max(_CHUNK_SCORES // (keys * heads), 1), []
    for rows, query in zip(q.split(chunk), positions.split(chunk), strict=True):
        visible = (key >= query - mask.left) & (key <= query + mask.right)
        scores, at = scale * torch.einsum("ihgd,jhd->ihgj", rows, k), {"query": query, "head": head}
        if blocks is not None:
            state = blocks.at(query.flatten() - (length - queries), key)
            shown = hooks.run("predicate", **at, key=key) if hooks.has("predicate") else True
            visible = visible & ((state == WHOLE) | (state == PARTIAL) & shown)
        states.append(_attend_rows(scores, v, visible, hooks, at | {"key": key}))
    out, lse = (torch.cat(parts).flatten(1, 2) for parts in zip(*states, strict=True))
    return out, lse + v[:0].sum()  # so that a loss of the LSE alone gives `v` zeros, as on a GPU


def finish_request(
    out: Tensor, lse: Tensor, sink: Tensor | None, hooks: Hooks, length: int
) -> tuple[Tensor, Tensor]:
    """Apply the sink and the hooks for whole rows."""
    out, lse, (queries, heads, dim) = out.clone(), lse.clone(), out.shape
    query = torch.arange(length - queries, length, device=out.device)[:, None]
    head, blind = torch.arange(heads, device=out.device), lse == -math.inf
    new = lse if sink is None else torch.logaddexp(lse, sink.to(lse.dtype))
    if hooks.has("statistics"):
        new = hooks.run("statistics", statistics=new, query=query, head=head)
    if new is not lse:
        out = out * (lse - new.masked_fill(blind, 0)).exp()[..., None]
    if hooks.has("output"):
        at = {"query": query[..., None], "head": head[:, None]}
        out = hooks.run("output", output=out, channel=torch.arange(dim, device=out.device), **at)
        out = out.masked_fill(blind[..., None], 0)
    return out, new


def requests(batch: int, x: Tensor, offsets: Tensor | None, used: Tensor | None) -> Sequences:
    arrays = (0 if array is None else array.tolist() for array in (offsets, used))
    return Sequences(batch, x.shape[-3], *arrays)


def cached_requests(keys: Sequences, table: Tensor | None) -> Sequences:
    """Given `keys` with the tokens of one page, if there is a table."""
    if table is None:
        return keys
    width = table.shape[1]
    return keys.replace(batch=keys.batch if width else 0, tokens=keys.tokens * width)


def lacks_keys(
    queries: Sequences,
    keys: Sequences,
    request: int,
    seen: Span,
    cache: Tensor,
    table: Tensor | None,
    blocks: Blocks | None = None,
) -> bool:
    """Whether the request claims tokens that do not exist, or follows a page outside the cache."""
    if keys.overflows(request) or (queries.overflows(request) and seen.length):
        return True
    if blocks is not None and not blocks.covers_queries:
        return True
    if table is None or not seen.length:
        return False
    size = cache.shape[1]
    pages = table[request, seen.offset // size : -(-(seen.offset + seen.length) // size)]
    if blocks is not None:
        followed = blocks.listed_keys(seen.length).any(1).nonzero().flatten() + seen.offset
        pages = table[request, followed // size]
    lowest = -1 if seen.offset + seen.length == 1 else 0  # one key in page -1 is padding
    return bool(((pages < lowest) | (pages >= len(cache))).any())


def read_keys(
    cache: Tensor, dtype: torch.dtype, table: Tensor | None, request: int, span: Span, ragged: bool
) -> Tensor:
    """A request's rows of a cache. A page outside it reads as zeros."""
    if cache.itemsize == 1 and dtype != torch.uint8:  # FP8 cannot be indexed
        return read_keys(cache.view(torch.uint8), torch.uint8, table, request, span, ragged).view(
            dtype
        )
    if table is None:
        return (cache if ragged else cache[request])[span.offset : span.offset + span.length]
    positions = torch.arange(span.offset, span.offset + span.length, device=cache.device)
    pages, size = table[request, positions // cache.shape[1]].long(), cache.shape[1]
    exists, rows = (
        (pages >= 0) & (pages < len(cache)),
        cache.new_zeros(span.length, *cache.shape[2:]),
    )
    rows[exists] = cache[pages[exists], (positions % size)[exists]]
    return rows


def _descaled(x: Tensor, descale: Tensor | None, request: int) -> Tensor:
    """For (tokens, heads, dim)."""
    if descale is None:
        return x
    own = descale.reshape(1) if descale.numel() == 1 else descale[min(request, len(descale) - 1)]
    return x * own.repeat_interleave(x.shape[1] // len(own))[:, None]


def attend(call: Attention) -> dict[str, Tensor]:
    described, q, variant = describe(call), call.q, call.variant
    mask = Mask.of(described.causal, described.window)
    scale = described.scale or q.shape[-1] ** -0.5
    exact, kv_dtype = exact_dtype(q), getattr(torch, described.kv_dtype)
    out = q.new_zeros(described.results()["out"].shape, dtype=exact)
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=exact)
    queries = requests(described.batch, q, call.cu_seqlens_q, call.seqused_q)
    keys = cached_requests(
        requests(described.batch, call.k, call.cu_seqlens_k, call.seqused_k), call.page_table
    )
    starts = [0] * described.batch if call.seqstart_k is None else call.seqstart_k.tolist()
    for request in range(described.batch if out.numel() else 0):
        span, cached = queries.read(request), keys.read(request)
        seen = mask.visible(span, cached, starts[request])
        length = cached.length - min(max(starts[request], 0), cached.length)
        hooks = Hooks(variant, out, request=request, seqlen_q=span.length, seqlen_k=length)
        rows = (span.batch, slice(span.offset, span.offset + span.length))[4 - q.dim() :]
        blocks = blocks_of(call, request, span, length)
        if span.length and seen.length:
            found = (
                read_keys(x, kv_dtype, call.page_table, request, seen, x.dim() == 3)
                for x in (call.k, call.v)
            )
            pairs = zip(
                (q[rows], *found), (call.q_descale, call.k_descale, call.v_descale), strict=True
            )
            own, k, v = (_descaled(x.to(exact), descale, request) for x, descale in pairs)
            out[rows], lse[rows] = attend_request(own, k, v, mask, scale, hooks, length, blocks)
        if call.sink is not None or variant.program:
            out[rows], lse[rows] = finish_request(out[rows], lse[rows], call.sink, hooks, length)
        if lacks_keys(queries, keys, request, seen, call.k, call.page_table, blocks):
            out[rows], lse[rows] = out[rows] * math.nan, lse[rows] * math.nan  # and the gradients
    if call.paired_lse:
        lse = torch.stack([lse, torch.zeros_like(lse)], dim=-1)
    out = out.to(result_dtype(q.dtype)) if call.out is None else call.out.copy_(out)
    return {"out": out, "lse": lse}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    seqstart_k: Tensor | None = None,
    page_table: Tensor | None = None,
    sink: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    variant: Variants | None = None,
    block_mask: Any = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`cute_attention.attention` for any floating dtype, head dim and strides."""
    call = Attention.of(locals())
    bound, sink = bind_variant(variant, q, sink)
    if block_mask is not None:
        lists, bound = bind_block_mask(block_mask, bound, q, k, v, sink, cu_seqlens_q, page_table)
        call = call.replace(**lists)
    results = attend(call.replace(variant=bound, sink=sink))
    return (results["out"], results["lse"]) if return_lse else results["out"]
