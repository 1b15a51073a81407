"""Multi-head attention."""

import math
from typing import Any

import torch
from torch import Tensor

from cute_core import Sequences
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
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`cute_attention.attention` for any floating dtype, head dim and strides."""
    tensors = Tensors(q, k, v, out, None, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    problem = describe(tensors, causal, window, scale)
    if not q.is_floating_point():
        raise TypeError(f"q must have a floating dtype, got {q.dtype}")
    mask, scale = Mask.of(causal, window), q.shape[-1] ** -0.5 if scale is None else float(scale)
    result = q.new_zeros(problem.out_shape)
    lse_dtype = torch.promote_types(q.dtype, torch.float32)
    lse = q.new_full(problem.out_shape[:-1], -math.inf, dtype=lse_dtype)
    queries = requests(problem.batch, q, cu_seqlens_q, seqused_q)
    keys = requests(problem.batch, k, cu_seqlens_k, seqused_k)
    for request in range(problem.batch if result.numel() else 0):
        query_span = queries.read(request)
        key_span = mask.visible(query_span, keys.read(request))
        if query_span.length and key_span.length:
            rows, columns = (
                (span.batch, slice(span.offset, span.offset + span.length))[4 - x.dim() :]
                for span, x in ((query_span, q), (key_span, k))
            )
            result[rows], lse[rows] = attend_request(q[rows], k[columns], v[columns], mask, scale)
    if out is not None:
        result = out.copy_(result)
    return (result, lse) if return_lse else result
