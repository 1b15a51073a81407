"""Every operation in plain PyTorch: the definition of right, and what CPU tensors run on.

Logits are computed in float32, or in float64 for a float64 `q`, on any device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import arguments as _arguments
from ._cache_formats import CacheFormat
from ._checks import refuse_gradients
from ._formats import (
    E2M1_MAX,
    E2M1_STEPS,
    E4M3_LEAST,
    E4M3_MAX,
    LEAST_PEAK,
    MISSING_INDEX,
    SCALE_BYTES,
    SEGMENT,
    UE8M0_BYTES,
)
from .arguments import FP8

__all__ = [
    "append_indexer_cache",
    "append_mla_cache",
    "get_paged_mqa_logits_metadata",
    "mqa_logits",
    "page_table_from_csr",
    "paged_mqa_logits",
    "topk_indices",
]


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_size: int, num_sms: int, *, out: Tensor | None = None
) -> Tensor:
    """See `triton_paged_metadata.get_paged_mqa_logits_metadata`."""
    _arguments.check_schedule(context_lens, block_size, num_sms, out)
    lengths = context_lens if context_lens.dim() == 1 else context_lens[:, -1]
    segments = (lengths.long().clamp(min=0) + SEGMENT - 1) // SEGMENT
    firsts = torch.cat([segments.new_zeros(1), segments.cumsum(0)])
    parts = torch.arange(num_sms + 1, device=lengths.device)
    entries = parts * (firsts[-1] // num_sms) + parts.minimum(firsts[-1] % num_sms)
    requests = torch.searchsorted(firsts, entries, right=True) - 1
    return _deliver(torch.stack([requests, entries - firsts[requests]], dim=1).int(), out)


def _scores(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """One token's. The heads are summed before the scale, as in the kernels."""
    exact = torch.float64 if q.dtype == torch.float64 else torch.float32
    products = (keys.to(exact) @ q.to(exact).T).relu()
    return products @ weights.to(exact) * scales.to(exact)


def _decoded(scales: Tensor) -> Tensor:
    """An int32 is four equal UE8M0 bytes. A scale of the other format, or a byte of 255, is NaN."""
    if scales.dtype == torch.float64:
        return scales
    words = scales.detach().view(torch.int32).long() & 0xFFFFFFFF
    byte = words & 0xFF
    repeats = words == byte * 0x01010101
    if scales.dtype == torch.float32:
        usual = (byte >= UE8M0_BYTES.start) & (byte < UE8M0_BYTES.stop)
        return scales.masked_fill(repeats & usual, math.nan)
    return torch.exp2(byte.double() - 127).where(repeats & (byte != 0xFF), math.nan)


def _folded(weights: Tensor, q_scale: Tensor | None) -> Tensor:
    return weights if q_scale is None else weights * _decoded(q_scale)


def _blank_logits(
    q: Tensor, weights: Tensor, shape: tuple[int, int], clean: bool, out: Tensor | None
) -> Tensor:
    if out is not None:
        return out.fill_(-math.inf) if clean else out
    dtype = torch.bfloat16 if weights.dtype == torch.bfloat16 else torch.float32
    dtype = torch.float64 if q.dtype == torch.float64 else dtype
    return q.new_full(shape, -math.inf, dtype=dtype)


def _read_pages(
    cache: Tensor, ids: Tensor, length: int, dim: int, scale_format: str
) -> tuple[Tensor, Tensor]:
    """At least `length` keys and scales. Those past the table or outside the cache are NaN."""
    pages, page = cache.shape[:2]
    needed = -(-length // page)
    ids = torch.cat([ids, ids.new_full((needed,), -1)])[:needed]
    exists = (ids >= 0) & (ids < pages)
    found = cache.new_full((len(ids), page * (dim + SCALE_BYTES)), 0xFF, dtype=torch.uint8)
    found[exists] = cache.view(torch.uint8).flatten(1)[ids[exists].long()]
    keys, scales = (x.flatten().clone() for x in found.split([page * dim, page * SCALE_BYTES], 1))
    scales = scales.view(torch.int32 if scale_format == "ue8m0" else torch.float32)
    return keys.view(FP8).view(len(ids) * page, dim), _decoded(scales)


def paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    page_table: Tensor,
    schedule: Tensor,
    max_context_len: int,
    *,
    clean: bool = False,
    scale_format: str = "float32",
    q_scale: Tensor | None = None,
    requests: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `triton_paged_metadata.paged_mqa_logits`. `schedule` and `requests` only share work."""
    tensors = q, kv_cache, weights, context_lens, page_table, schedule
    options = clean, scale_format, q_scale, requests, out
    shape = _arguments.check_paged_logits(*tensors, max_context_len, *options)
    result, (_, tokens, _, dim) = _blank_logits(q, weights, shape, clean, out), q.shape
    weights = _folded(weights, q_scale)
    if context_lens.dim() == 1:
        context_lens = context_lens[:, None] + torch.arange(1 - tokens, 1, device=q.device)
    for request, lengths in enumerate(context_lens.clamp(0, max_context_len).tolist()):
        if longest := max(lengths, default=0):
            keys, scales = _read_pages(kv_cache, page_table[request], longest, dim, scale_format)
            for token, n in enumerate(lengths):
                row = request * tokens + token
                result[row, :n] = _scores(q[request, token], weights[row], keys[:n], scales[:n])
    return result


def mqa_logits(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    clean: bool = False,
    max_keys: int | None = None,
    q_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `triton_paged_metadata.mqa_logits`."""
    tensors = q, k, k_scale, weights, starts, ends
    shape = _arguments.check_ragged_logits(*tensors, clean, max_keys, q_scale, out)
    result = _blank_logits(q, weights, shape, clean, out)
    scales, weights = _decoded(k_scale.flatten()), _folded(weights, q_scale)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        origin = 0 if max_keys is None else start
        first = _clamp(start - origin, 0, shape[1])
        stop = _clamp(end - origin, first, shape[1])
        if start < 0 or end > len(k):
            result[row, first:stop] = math.nan
        else:
            own = slice(start, start + stop - first)
            result[row, first:stop] = _scores(q[row], weights[row], k[own], scales[own])
    return result


def _slots(positions: Tensor, ids: Tensor, page_size: int) -> Tensor:
    """A position without a page, or whose slot is no int32, has none."""
    ids = torch.cat([ids.long(), positions.new_full((1,), -1)])
    slots = (
        ids[(positions // page_size).clamp(max=len(ids) - 1)] * page_size + positions % page_size
    )
    return slots.where((slots >= 0) & (slots < 1 << 31), MISSING_INDEX)


def topk_indices(
    logits: Tensor,
    lengths: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `triton_paged_metadata.topk_indices`."""
    shape = _arguments.check_topk(logits, lengths, k, starts, page_table, page_size, out)
    result, (rows, columns) = lengths.new_full(shape, -1), logits.shape
    firsts = [0] * rows if starts is None else starts.tolist()
    for row, (start, length) in enumerate(zip(firsts, lengths.flatten().tolist(), strict=True)):
        if length <= 0:
            continue
        if start < 0 or start + length > columns:
            result[row] = MISSING_INDEX
            continue
        values = logits[row, start : start + length].detach()
        # Sorting on a GPU tells NaNs apart, and may tell zeros apart.
        values = values.where(values != 0, 0).where(values == values, math.nan)
        chosen = values.argsort(descending=True, stable=True)[:k].sort().values
        is_nan = values[chosen].isnan() & (length > k or page_table is not None)
        if page_table is not None and page_size is not None:
            chosen = _slots(chosen, page_table[row // (rows // len(page_table))], page_size)
        result[row, : len(chosen)] = chosen.masked_fill(is_nan, MISSING_INDEX)
    return _deliver(result, out)


def _quantised(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The bytes of e4m3 values and of float32 scales, with one scale along the last axis."""
    x = x.float()
    peaks = x.abs().where(x == x, 0).amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
    scales = peaks / torch.full_like(peaks, E4M3_MAX)  # a plain number would be inverted first
    if power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return _bytes((x / scales).to(FP8)), _bytes(scales)


def _bytes(x: Tensor) -> Tensor:
    return x.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def append_indexer_cache(
    cache: Tensor,
    k: Tensor,
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    scale_format: str = "float32",
) -> None:
    """See `triton_paged_metadata.append_indexer_cache`."""
    _arguments.check_indexer_append(cache, k, slots, power_of_two_scales, scale_format)
    refuse_gradients(k=k)
    (pages, page), dim = cache.shape[:2], k.shape[-1]
    kept = (slots >= 0) & (slots.long() < pages * page)
    if kept.any():
        where = slots[kept].long() // page, slots[kept].long() % page
        fields = cache.view(torch.uint8).flatten(1).split([page * dim, page * SCALE_BYTES], dim=1)
        codes, scales = _quantised(k[kept], power_of_two_scales or scale_format == "ue8m0")
        if scale_format == "ue8m0":
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8).expand(-1, SCALE_BYTES)
        for field, new in zip(fields, (codes, scales), strict=True):
            field.unflatten(1, (page, -1))[where] = new


def _quantised_to_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of e2m1 pairs and of e4m3 scales. e2m1 has no NaN, so that goes to the scale."""
    peaks = x.abs().amax(-1, keepdim=True)
    scales = (peaks / torch.full_like(peaks, E2M1_MAX)).clamp(E4M3_LEAST, E4M3_MAX).to(FP8)
    x = x / scales.float()
    codes = 8 * (x < 0)
    for i, step in enumerate(E2M1_STEPS):
        codes += x.abs() >= step if i % 2 else x.abs() > step
    pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return _bytes(pairs), _bytes(scales) & 0x7F


def _packed(rows: Tensor, found: CacheFormat, power_of_two: bool) -> tuple[Tensor, ...]:
    """The bytes of the codes, the scales and the bf16 channels."""
    groups = rows[:, : found.coded].float().unflatten(1, (-1, found.scale_group))
    if found.codes == "e2m1":
        codes, scales = _quantised_to_fp4(groups)
    else:
        codes, scales = _quantised(groups, power_of_two or found.scales == "ue8m0")
    if found.scales == "ue8m0":
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    scales = torch.nn.functional.pad(scales, (0, found.scale_bytes - scales.shape[1]))
    tail = _bytes(rows[:, found.coded :].bfloat16()) if found.tail else codes[:, :0]
    return codes, scales, tail


def append_mla_cache(
    cache: Tensor,
    kv: Tensor | Sequence[Tensor],
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    kv_format: str | None = None,
    kv_descale: Tensor | None = None,
) -> None:
    """See `triton_paged_metadata.append_mla_cache`."""
    parts = _arguments.kv_parts(kv)
    options = power_of_two_scales, kv_format, kv_descale
    found = _arguments.check_mla_append(cache, *parts, slots, *options)
    rows = torch.cat([x.flatten(1) for x in parts if x is not None], dim=1)
    refuse_gradients(kv=rows)
    cache = cache[:, None] if cache.dim() == 2 else cache.flatten(2)
    pages, page = cache.shape[:2]
    kept = (slots >= 0) & (slots.long() < pages * page)
    if not kept.any():
        return
    where = slots[kept].long() // page, slots[kept].long() % page
    if not found.codes:
        cache[where] = rows[kept].to(cache.dtype)
        return
    cache = cache.view(torch.uint8)
    if not found.scales:
        scaled = rows[kept].float() / (1.0 if kv_descale is None else kv_descale.reshape(1))
        cache[where] = _bytes(scaled.clamp(-E4M3_MAX, E4M3_MAX).to(FP8))
        return
    codes, scales, tail = _packed(rows[kept], found, power_of_two_scales)
    if not found.scales_apart:
        cache[where] = torch.cat([codes, scales, tail], dim=1)
        return
    sizes = [page * found.row_bytes, page * found.scale_bytes]
    fields = cache.flatten(1).split(sizes, dim=1)
    for field, new in zip(fields, (torch.cat([codes, tail], dim=1), scales), strict=True):
        field.unflatten(1, (page, -1))[where] = new


def page_table_from_csr(
    indptr: Tensor, indices: Tensor, width: int, *, out: Tensor | None = None
) -> Tensor:
    """See `triton_paged_metadata.page_table_from_csr`."""
    _arguments.check_csr(indptr, indices, width, out)
    starts, ends = indptr[:-1, None].long(), indptr[1:, None].clamp(max=len(indices))
    entries = starts + torch.arange(width, device=indptr.device)
    padded = torch.cat([indices, indices.new_full((1,), -1)])
    return _deliver(padded[entries.where((starts >= 0) & (entries < ends), len(indices))], out)
