"""Latent attention over chosen keys."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_core import Sequences
from cute_mla_decode.dense import KEY, LATENT
from cute_mla_decode.sparse import MISSING_INDEX, CacheFormat, SparseMla

from .._runtime.describe import describe
from ._attention import exact_dtype

_KEYS_AT_ONCE = 1 << 16  # bounds the memory of the gathered keys


def _limits(call: SparseMla, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its request or -1, the bound on its indices, and whether that overflows."""
    count = math.prod(call.q.shape[:-2])
    batch = call.batch if call.q.dim() == 4 or call.cu_seqlens_q is not None else 1
    offsets, lengths = (0 if x is None else x.tolist() for x in (call.cu_seqlens_q, call.seqlens))
    has_keys = call.page_table is None or call.page_table.shape[1] > 0
    queries = Sequences(batch, call.q.shape[-3], offsets)
    keys = Sequences(batch * has_keys, capacity, 0, lengths)
    overflows = torch.zeros(count, dtype=torch.bool)
    requests, limits = torch.full((count,), -1), torch.zeros(count, dtype=torch.int64)
    for request in reversed(range(batch)):
        span, length = queries.read(request), keys.read(request).length
        first = span.batch * call.q.shape[-3] + span.offset
        rows, later = slice(first, first + span.length), torch.arange(span.length).flip(0)
        requests[rows], limits[rows] = request, length - later * bool(call.causal)
        misaligned = bool(call.causal) and queries.overflows(request) and length > 0
        overflows[rows] = bool(keys.overflows(request) or misaligned)
    return requests.to(call.q.device), limits.to(call.q.device), overflows.to(call.q.device)


def _slots(call: SparseMla) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's (k,) cache slots or -1, whether it is in use, and whether it lacks a key."""
    pages, size = len(call.kv), math.prod(call.kv.shape[1:-1])
    width = pages if call.page_table is None else call.page_table.shape[1]
    requests, limits, missing = _limits(call, width * size)
    slots = call.indices.flatten(0, -2).long()
    followed = (requests >= 0)[:, None].expand_as(slots)
    if (counts := call.topk_length) is not None:
        counts = counts.reshape(*counts.shape, *[1] * (call.indices.dim() - counts.dim()))
        entries = torch.arange(slots.shape[1], device=slots.device)
        followed = followed & (entries < counts).expand(call.indices.shape).flatten(0, -2)
    valid = followed & (slots >= 0) & (slots < limits[:, None])
    missing = missing | (followed & (slots == MISSING_INDEX)).any(-1)
    if call.page_table is not None and valid.any():
        page = call.page_table[requests.clamp(min=0)[:, None], slots.where(valid, 0) // size].long()
        exists = (page >= 0) & (page < pages)
        is_padding = (call.seqlens[requests.clamp(min=0)] == 1)[:, None] & (page == -1)
        missing = missing | (valid & ~exists & ~is_padding).any(-1)
        slots, valid = page * size + slots % size, valid & exists
    return slots.where(valid, -1), requests >= 0, missing


def _dequantised(records: Tensor, cache_format: CacheFormat, exact: torch.dtype) -> Tensor:
    codes, scales, rotary = (
        records[:, start:stop].contiguous().view(dtype).to(exact)
        for start, stop, dtype in (
            (0, cache_format.scales_offset, torch.float8_e4m3fn),
            (cache_format.scales_offset, cache_format.rotary_offset, torch.float32),
            (cache_format.rotary_offset, None, torch.bfloat16),
        )
    )
    return torch.cat(
        [codes * scales.repeat_interleave(cache_format.scale_group, dim=1), rotary], dim=1
    )


def _keys(call: SparseMla, slots: Tensor, cache_format: CacheFormat, exact: torch.dtype) -> Tensor:
    """(..., 576), with zeros for a slot of -1."""
    keys, wanted = torch.zeros((*slots.shape, KEY), dtype=exact, device=slots.device), slots >= 0
    if wanted.any():
        caches = [
            x.view(torch.uint8) if cache_format.is_quantised else x
            for x in (call.kv, call.kv_rotary)
            if x is not None
        ]
        size, own = math.prod(call.kv.shape[1:-1]), slots[wanted]
        where = (own // size, own % size)[: call.kv.dim() - 1]
        rows = torch.cat([x[where].flatten(1) for x in caches], dim=1)
        keys[wanted] = (
            _dequantised(rows, cache_format, exact) if cache_format.is_quantised else rows.to(exact)
        )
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


def attend(call: SparseMla) -> dict[str, Tensor]:
    described, exact = describe(call), exact_dtype(call.q)
    scale = described.scale or KEY**-0.5
    slots, used, missing = _slots(call)
    q = torch.cat([x.to(exact) for x in (call.q, call.q_rotary) if x is not None], dim=-1).flatten(
        0, -3
    )
    sink = q.new_full(q.shape[1:2], -math.inf) if call.sink is None else call.sink.to(exact)
    sinks = sink.where(used[:, None], -math.inf)[..., None]
    step = max(_KEYS_AT_ONCE // max(slots.shape[1], 1), 1)
    results = [
        _attend_tokens(
            rows, _keys(call, own, described.cache_format, exact), own >= 0, logits, scale
        )
        for rows, own, logits in zip(*(x.split(step) for x in (q, slots, sinks)), strict=True)
    ]
    out, lse, top = map(torch.cat, zip(*results, strict=True))
    for x in (out, lse, top):
        x[missing] = math.nan
    out, lse, top = (x.unflatten(0, call.q.shape[:-2]) for x in (out, lse, top))
    out = (out * described.out_scale).to(call.q.dtype)
    return {"out": out if call.out is None else call.out.copy_(out), "lse": lse, "max_score": top}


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
    return wanted(attend(SparseMla.of(locals())), return_lse, return_max_score)


def wanted(results: Mapping[str, Tensor], lse: bool, max_score: bool) -> Any:
    out = results["out"]
    if lse:
        return (out, results["lse"], results["max_score"]) if max_score else (out, results["lse"])
    return (out, results["max_score"]) if max_score else out
