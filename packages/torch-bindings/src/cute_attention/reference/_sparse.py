"""Latent attention over chosen keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_core import Sequences
from cute_mla_decode.dense.operation import parts
from cute_mla_decode.sizes import GROUP, KEY, LATENT, MISSING_INDEX, ROTARY_AT, SCALES_AT
from cute_mla_decode.sparse.operation import Problem, Tensors

from .._runtime.describe import describe_sparse
from ._attention import exact_dtype

_KEYS_AT_ONCE = 1 << 16  # bounds the memory of the gathered keys


def _limits(t: Tensors, problem: Problem, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its request or -1, the bound on its indices, and whether that overflows."""
    count = math.prod(t.q.shape[:-2])
    batch = problem.batch if t.q.dim() == 4 or t.cu_seqlens_q is not None else 1
    offsets, lengths = (0 if x is None else x.tolist() for x in (t.cu_seqlens_q, t.seqlens))
    has_keys = t.page_table is None or t.page_table.shape[1] > 0
    queries = Sequences(batch, t.q.shape[-3], offsets)
    keys = Sequences(batch * has_keys, capacity, 0, lengths)
    overflows = torch.zeros(count, dtype=torch.bool)
    requests, limits = torch.full((count,), -1), torch.zeros(count, dtype=torch.int64)
    for request in reversed(range(batch)):
        span, length = queries.read(request), keys.read(request).length
        first = span.batch * t.q.shape[-3] + span.offset
        rows, later = slice(first, first + span.length), torch.arange(span.length).flip(0)
        requests[rows], limits[rows] = request, length - later * problem.options.causal
        misaligned = problem.options.causal and queries.overflows(request) and length > 0
        overflows[rows] = bool(keys.overflows(request) or misaligned)
    return requests.to(t.q.device), limits.to(t.q.device), overflows.to(t.q.device)


def _slots(t: Tensors, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's (k,) cache slots or -1, whether it is in use, and whether it lacks a key."""
    pages, size = len(t.kv), math.prod(t.kv.shape[1:-1])
    width = pages if t.page_table is None else t.page_table.shape[1]
    requests, limits, missing = _limits(t, problem, width * size)
    slots = t.indices.flatten(0, -2).long()
    followed = (requests >= 0)[:, None].expand_as(slots)
    if (counts := t.topk_length) is not None:
        counts = counts.reshape(*counts.shape, *[1] * (t.indices.dim() - counts.dim()))
        entries = torch.arange(slots.shape[1], device=slots.device)
        followed = followed & (entries < counts).expand(t.indices.shape).flatten(0, -2)
    valid = followed & (slots >= 0) & (slots < limits[:, None])
    missing = missing | (followed & (slots == MISSING_INDEX)).any(-1)
    if t.page_table is not None and valid.any():
        page = t.page_table[requests.clamp(min=0)[:, None], slots.where(valid, 0) // size].long()
        exists = (page >= 0) & (page < pages)
        is_padding = (t.seqlens[requests.clamp(min=0)] == 1)[:, None] & (page == -1)
        missing = missing | (valid & ~exists & ~is_padding).any(-1)
        slots, valid = page * size + slots % size, valid & exists
    return slots.where(valid, -1), requests >= 0, missing


def _dequantised(records: Tensor, exact: torch.dtype) -> Tensor:
    codes, scales, rotary = (
        records[:, start:stop].contiguous().view(dtype).to(exact)
        for start, stop, dtype in (
            (0, SCALES_AT, torch.float8_e4m3fn),
            (SCALES_AT, ROTARY_AT, torch.float32),
            (ROTARY_AT, None, torch.bfloat16),
        )
    )
    return torch.cat([codes * scales.repeat_interleave(GROUP, dim=1), rotary], dim=1)


def _keys(t: Tensors, slots: Tensor, packed: bool, exact: torch.dtype) -> Tensor:
    """(..., 576), with zeros for a slot of -1."""
    keys, wanted = torch.zeros((*slots.shape, KEY), dtype=exact, device=slots.device), slots >= 0
    if wanted.any():
        caches = [x.view(torch.uint8) if packed else x for x in t[2:4] if x is not None]
        size, own = math.prod(t.kv.shape[1:-1]), slots[wanted]
        where = (own // size, own % size)[: t.kv.dim() - 1]
        rows = torch.cat([x[where].flatten(1) for x in caches], dim=1)
        keys[wanted] = _dequantised(rows, exact) if packed else rows.to(exact)
    return keys


def _attend_tokens(
    q: Tensor, keys: Tensor, valid: Tensor, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    scores = (q @ keys.mT * scale).masked_fill(~valid[:, None], -math.inf)
    top = torch.cat([scores, torch.full_like(sinks, -math.inf)], dim=-1).amax(-1)
    logits = torch.cat([scores, sinks], dim=-1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    drained = sinks == math.inf
    logits = logits.masked_fill(empty | drained, 0.0)  # keeps NaN out of the gradients too
    out = logits.softmax(-1)[..., :-1].masked_fill(drained, 0.0) @ keys[..., :LATENT]
    lse = logits.logsumexp(-1, keepdim=True).masked_fill(empty, -math.inf)
    return out, lse.masked_fill(drained, math.inf)[..., 0], top


def attend(t: Tensors, options: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the largest scores."""
    problem, exact = describe_sparse(t, options), exact_dtype(t.q)
    _, scale, out_scale, _ = problem.options
    scale = KEY**-0.5 if scale is None else float(scale)
    slots, used, missing = _slots(t, problem)
    q = torch.cat([x.to(exact) for x in t[:2] if x is not None], dim=-1).flatten(0, -3)
    sink = q.new_full(q.shape[1:2], -math.inf) if t.sink is None else t.sink.to(exact)
    sinks = sink.where(used[:, None], -math.inf)[..., None]
    step = max(_KEYS_AT_ONCE // max(slots.shape[1], 1), 1)
    results = [
        _attend_tokens(rows, _keys(t, own, problem.packed, exact), own >= 0, logits, scale)
        for rows, own, logits in zip(*(x.split(step) for x in (q, slots, sinks)), strict=True)
    ]
    out, lse, top = map(torch.cat, zip(*results, strict=True))
    for x in (out, lse, top):
        x[missing] = math.nan
    out, lse, top = (x.unflatten(0, t.q.shape[:-2]) for x in (out, lse, top))
    out = (out * out_scale).to(t.q.dtype)
    return out if t.out is None else t.out.copy_(out), lse, top


def sparse_mla(
    q: Tensor | Sequence[Tensor],
    kv: Tensor | Sequence[Tensor],
    indices: Tensor,
    *,
    topk_length: Tensor | None = None,
    page_table: Tensor | None = None,
    seqlens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    out_scale: float = 1.0,
    sink: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_max_score: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`cute_attention.sparse_mla` for any floating dtype and strides."""
    inputs = *parts("q", q), *parts("kv", kv), indices, topk_length, page_table, seqlens
    tensors = Tensors(*inputs, cu_seqlens_q, sink, None, out)
    results = attend(tensors, (causal, scale, out_scale, batch_invariant))
    return wanted(results, return_lse, return_max_score)


def wanted(results: Sequence[Any], lse: bool, max_score: bool) -> Any:
    if lse:
        return tuple(results) if max_score else (results[0], results[1])
    return (results[0], results[2]) if max_score else results[0]
