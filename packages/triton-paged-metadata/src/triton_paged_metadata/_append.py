"""`append_indexer_cache` and `append_mla_cache`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _append_kernels as kernels
from . import _validate, reference
from . import arguments as _arguments
from ._cache_formats import CacheFormat
from ._checks import check_address, expect, refuse_gradients, strides
from ._formats import SCALE_BYTES
from ._launch import Launch, Spec, planned, runs_kernel, written
from ._logits import DIMS


def indexer_spec(dtype: torch.dtype, slots: torch.dtype, dim: int, ue8m0: bool = False) -> Spec:
    expect(dim in DIMS, "k", f"have a head dim among {DIMS}", dim, NotImplementedError)
    return Spec(kernels.append_indexer, (torch.uint8, dtype, slots), (dim, ue8m0), 1)


def mla_spec(
    found: CacheFormat, cache: torch.dtype, dtype: torch.dtype, slots: torch.dtype
) -> Spec:
    """The `cache`'s dtype matters only if its keys are not quantised."""
    pointers = torch.uint8 if found.codes else cache, dtype, dtype, slots
    if found.codes and not found.scales:
        widths = found.latent, found.rotary
        return Spec(kernels.append_mla_e4m3, (*pointers, torch.float32), widths, 1)
    tail, channels = (found.tail, found.scale_group) if found.codes else (found.rotary, 128)
    kinds = found.codes, found.scales, channels, found.scales_apart
    layout = found.coded, found.code_bytes, found.scale_bytes, found.tail_offset
    return Spec(kernels.append_mla, pointers, (found.latent, tail, *kinds, *layout), 1)


@planned
def _plan_indexer(
    cache: Tensor, k: Tensor, slots: Tensor, power_of_two: bool, scale_format: str
) -> Launch:
    _arguments.check_indexer_append(cache, k, slots, power_of_two, scale_format)
    (pages, page), ue8m0 = cache.shape[:2], scale_format == "ue8m0"
    return Launch(
        indexer_spec(k.dtype, slots.dtype, k.shape[-1], ue8m0), k.device, len(k), pages * page,
        page, *strides("cache", cache.flatten(1), SCALE_BYTES), strides("k", k)[0],
        slots.stride(0), bool(power_of_two) or ue8m0,
    )  # fmt: skip


def append_indexer_cache(
    cache: Tensor,
    k: Tensor,
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    scale_format: str = "float32",
    validate: bool = False,
) -> None:
    """Quantise keys to e4m3, each with the scale `max(|key|, 1e-4) / 448`, and cache them.

    Args:
        cache: uint8 `(pages, page size, 1, dim + 4)`. A page holds all its keys, then all their
            scales.
        k: `(tokens, dim)`: bf16, fp16 or float32.
        slots: int32 or int64 `(tokens,)`: `page * page size + row`, each at most once. A token
            whose slot is negative or past the cache is skipped.
        power_of_two_scales: Round each scale up to a power of two.
        scale_format: `"float32"`, or `"ue8m0"`: a power of two, as four equal UE8M0 bytes.
        validate: Raise for a repeated slot, or one out of range but -1. This waits for the GPU.
    """
    if validate:
        _arguments.check_indexer_append(cache, k, slots, power_of_two_scales, scale_format)
        _validate.check_slots(slots, math.prod(cache.shape[:-1]))
    if not runs_kernel("k", k):
        reference.append_indexer_cache(
            cache, k, slots, power_of_two_scales=power_of_two_scales, scale_format=scale_format
        )
        return
    launch = _plan_indexer(cache, k, slots, power_of_two_scales, scale_format)
    refuse_gradients(k=k)
    check_address("cache", cache, SCALE_BYTES)
    launch(written(cache), k, slots)


@planned
def _plan_mla(
    cache: Tensor,
    kv: Tensor,
    rotary: Any,
    slots: Tensor,
    power_of_two: bool,
    name: Any,
    descale: Any,
) -> tuple[Launch, bool]:
    """The launch, and whether it takes a descale."""
    found = _arguments.check_mla_append(cache, kv, rotary, slots, power_of_two, name, descale)
    cache = cache[:, None] if cache.dim() == 2 else cache
    (pages, page), kv_stride = cache.shape[:2], strides("kv", kv)[0]
    page_stride, row_stride = strides("cache", cache, SCALE_BYTES // cache.element_size())[:2]
    if found.scales_apart:
        row_stride = found.row_bytes
    tail = kv_stride, found.coded if found.scales else found.latent
    if rotary is not None and found.rotary:
        tail = strides("kv's rotary part", rotary)[0], 0
    spec = mla_spec(found, cache.dtype, kv.dtype, slots.dtype)
    is_plain = spec.kernel is kernels.append_mla_e4m3
    flag = descale is not None if is_plain else bool(power_of_two)
    sizes = pages * page, page, page_stride, row_stride, kv_stride, *tail, slots.stride(0)
    return Launch(spec, kv.device, len(kv), *sizes, flag), is_plain


def append_mla_cache(
    cache: Tensor,
    kv: Tensor | Sequence[Tensor],
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    kv_format: str | None = None,
    kv_descale: Tensor | None = None,
    validate: bool = False,
) -> None:
    """Write tokens to the cache of latent attention, quantising them if it is uint8 or e4m3.

    Args:
        cache: `(pages, page size, width)`, in bf16 or fp16 and as wide as a token, or in any
            quantised format of `mla_decode`. It may have a head axis of size 1 before the last,
            or, unless its scales lie apart, just one axis of slots.
        kv: `(tokens, 576, 512 or 320)`, or a (latent, rotary) pair: bf16, fp16 or float32.
        slots: int32 or int64 `(tokens,)`: `page * page size + row`, each at most once. A token
            whose slot is negative or past the cache is skipped.
        power_of_two_scales: Round each float32 scale, `max(|channels|, 1e-4) / 448`, up to a power
            of two, as UE8M0 scales always are.
        kv_format: The format's name, for a width of 528 or 288, or plain e4m3 in uint8.
        kv_descale: For plain e4m3 rows: float32 with one element, which divides the tokens.
        validate: Raise for a repeated slot, or one out of range but -1. This waits for the GPU.
    """
    latent, rotary = _arguments.kv_parts(kv)
    options = power_of_two_scales, kv_format, kv_descale
    if validate:
        _arguments.check_mla_append(cache, latent, rotary, slots, *options)
        _validate.check_slots(slots, math.prod(cache.shape[:-1]))
    if not runs_kernel("kv", latent):
        reference.append_mla_cache(
            cache,
            kv,
            slots,
            power_of_two_scales=power_of_two_scales,
            kv_format=kv_format,
            kv_descale=kv_descale,
        )
        return
    launch, takes_descale = _plan_mla(cache, latent, rotary, slots, *options)
    rotary = latent if rotary is None or not rotary.shape[-1] else rotary
    refuse_gradients(kv=latent, rotary=rotary)
    check_address("cache", cache, SCALE_BYTES)
    descale = [slots if kv_descale is None else kv_descale] * takes_descale  # unread if absent
    launch(written(cache), latent, rotary, slots, *descale)
