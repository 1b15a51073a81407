"""Latent attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_core import Sequences, Span
from cute_core.attention.mask import Mask
from cute_core.attention.variants import Variants
from cute_core.attention.variants.binding import PLAIN, Bound
from cute_mla_decode.dense.operation import Tensors, parts
from cute_mla_decode.sizes import KEY, LATENT

from .._runtime.describe import describe_latent
from .._runtime.variants import bind_variant
from ._attention import (
    attend_request,
    cached_requests,
    exact_dtype,
    finish_request,
    lacks_keys,
    read_keys,
    requests,
    result_dtype,
)
from ._variant import Hooks


def _descale(x: Tensor | None, request: int) -> Any:
    return 1.0 if x is None else x.reshape(-1)[request if x.numel() > 1 else 0]


def _keys(t: Tensors, request: int, span: Span, exact: torch.dtype) -> Tensor:
    """A request's (keys, 576)."""
    where = t.page_table, request, span, t.cu_seqlens_k is not None
    found = (read_keys(x, t.q.dtype, *where) for x in (t.kv_cache, t.kv_rotary) if x is not None)
    return torch.cat([rows.flatten(1).to(exact) for rows in found], dim=1)


def attend(t: Tensors, options: Sequence[Any], variant: Bound = PLAIN) -> tuple[Tensor, Tensor]:
    problem, exact = describe_latent(t, options, variant), exact_dtype(t.q)
    causal, scale, out_scale, _ = problem.options
    mask, scale = Mask.of(causal, None), KEY**-0.5 if scale is None else float(scale)
    q = torch.cat([x.to(exact) for x in (t.q, t.q_rotary) if x is not None], dim=-1)
    out, lse = q.new_zeros(problem.out_shape), q.new_full(problem.out_shape[:-1], -math.inf)
    capacity = t.kv_cache.shape[t.cu_seqlens_k is None]
    arrays = (0 if x is None else x.tolist() for x in (t.cu_seqlens_k, t.seqlens))
    queries = requests(problem.batch, q, t.cu_seqlens_q, None)
    keys = cached_requests(Sequences(problem.batch, capacity, *arrays), t.page_table)
    for request in range(problem.batch if out.numel() else 0):
        span, cached = queries.read(request), keys.read(request)
        hooks = Hooks(variant, out, request=request, seqlen_q=span.length, seqlen_k=cached.length)
        rows = (span.batch, slice(span.offset, span.offset + span.length))[4 - q.dim() :]
        if span.length and cached.length:
            k = _keys(t, request, cached, exact)[:, None]
            k, own = k * _descale(t.kv_descale, request), q[rows] * _descale(t.q_descale, request)
            v = k[..., :LATENT] * out_scale
            out[rows], lse[rows] = attend_request(own, k, v, mask, scale, hooks, cached.length)
        if t.sink is not None or variant.program:
            out[rows], lse[rows] = finish_request(
                out[rows], lse[rows], t.sink, hooks, cached.length
            )
        if lacks_keys(queries, keys, request, cached, t.kv_cache, t.page_table):
            out[rows], lse[rows] = out[rows] * math.nan, lse[rows] * math.nan
    out = out.to(result_dtype(t.q.dtype))
    return out if t.out is None else t.out.copy_(out), lse


def mla_decode(
    q: Tensor | Sequence[Tensor],
    kv_cache: Tensor | Sequence[Tensor],
    page_table: Tensor | None = None,
    seqlens: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    kv_descale: Tensor | None = None,
    out_scale: float = 1.0,
    sink: Tensor | None = None,
    variant: Variants | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`cute_attention.mla_decode` for any floating dtype and strides."""
    inputs = *parts("q", q), *parts("kv_cache", kv_cache), page_table, seqlens
    bound, sink = bind_variant(variant, inputs[0], sink, return_lse)
    tensors = Tensors(*inputs, cu_seqlens_q, cu_seqlens_k, q_descale, kv_descale, sink, out)
    result, lse = attend(tensors, (causal, scale, out_scale, batch_invariant), bound)
    return (result, lse) if return_lse else result
