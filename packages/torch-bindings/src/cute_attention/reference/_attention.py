"""Multi-head attention."""

import math
from typing import Any

import torch
from torch import Tensor

from cute_core import Sequences, Span
from cute_core.mask import Mask
from cute_fmha_prefill.problem import Tensors, Window

from .._arguments import describe

#: Queries are taken in chunks of at most this many scores, so memory grows linearly.
_CHUNK_SCORES = 1 << 25


def attend_request(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    """One request that has queries and keys; tensors are (tokens, heads, dim)."""
    (queries, heads, _), (keys, key_heads, _) = q.shape, k.shape
    exact = torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(exact).unflatten(1, (key_heads, -1)), k.to(exact), v.to(exact)
    columns = torch.arange(keys, device=q.device)
    positions = torch.arange(keys - queries, keys, device=q.device)[:, None, None, None]
    chunk = max(_CHUNK_SCORES // (keys * heads), 1)
    outs, lses = [], []
    for rows, position in zip(q.split(chunk), positions.split(chunk), strict=True):
        visible = (columns >= position - mask.left) & (columns <= position + mask.right)
        blind = ~visible.any(-1, keepdim=True)
        scores = scale * torch.einsum("ihgd,jhd->ihgj", rows, k)
        # A row that sees nothing gets finite scores, so that its gradient is zero and not NaN.
        scores = scores.masked_fill(~visible, -math.inf).masked_fill(blind, 0)
        outs.append(torch.einsum("ihgj,jhd->ihgd", scores.softmax(-1), v).masked_fill(blind, 0))
        lses.append(scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf))
    return torch.cat(outs).flatten(1, 2), torch.cat(lses).flatten(1, 2)


def requests(batch: int, x: Tensor, offsets: Tensor | None, used: Tensor | None) -> Sequences:
    arrays = (0 if array is None else array.tolist() for array in (offsets, used))
    return Sequences(batch, x.shape[-3], *arrays)


def read_keys(
    cache: Tensor, table: Tensor | None, request: int, span: Span, ragged: bool
) -> Tensor:
    """A request's rows of a cache. A page outside it reads as zeros."""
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


def with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    joint = torch.logaddexp(lse := lse.clone(), sink.to(lse.dtype))
    return out.clone() * (lse - joint.nan_to_num(neginf=0)).exp()[..., None], joint


def attend(
    t: Tensors, causal: bool, window: Window | None, scale: float | None, batch_invariant: bool
) -> tuple[Tensor, Tensor]:
    problem, q = describe(t, causal, window, scale, batch_invariant), t.q
    if not q.is_floating_point():
        raise TypeError(f"q must have a floating dtype, got {q.dtype}")
    mask, scale = Mask.of(causal, window), q.shape[-1] ** -0.5 if scale is None else float(scale)
    exact = torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros(problem.out_shape, dtype=exact)
    lse = q.new_full(problem.out_shape[:-1], -math.inf, dtype=exact)
    queries = requests(problem.batch, q, t.cu_seqlens_q, t.seqused_q)
    keys = requests(problem.batch, t.k, t.cu_seqlens_k, t.seqused_k)
    if t.page_table is not None:
        keys = keys.replace(tokens=keys.tokens * t.page_table.shape[1])
    starts = [0] * problem.batch if t.seqstart_k is None else t.seqstart_k.tolist()
    for request in range(problem.batch if out.numel() else 0):
        span = queries.read(request)
        seen = mask.visible(span, keys.read(request), starts[request])
        rows = (span.batch, slice(span.offset, span.offset + span.length))[4 - q.dim() :]
        if span.length and seen.length:
            k, v = (read_keys(x, t.page_table, request, seen, x.dim() == 3) for x in (t.k, t.v))
            out[rows], lse[rows] = attend_request(q[rows], k, v, mask, scale)
        if t.sink is not None:
            out[rows], lse[rows] = with_sink(out[rows], lse[rows], t.sink)
    return out.to(q.dtype) if t.out is None else t.out.copy_(out), lse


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
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`cute_attention.attention` for any floating dtype, head dim and strides."""
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, seqstart_k
    tensors = Tensors(q, k, v, out, None, *lengths, page_table, sink)
    result, lse = attend(tensors, causal, window, scale, batch_invariant)
    return (result, lse) if return_lse else result
