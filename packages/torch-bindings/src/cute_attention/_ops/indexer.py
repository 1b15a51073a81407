"""triton-paged-metadata's functions, which here go through registered ops when they are traced."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import triton_paged_metadata as eager
from triton_paged_metadata._arguments import kv_parts

from .._runtime.routes import is_traced, refuse_gradients, refuse_wrappers
from . import indexer_ops as _indexer_ops

F = TypeVar("F", bound=Callable[..., Any])


def _documented(function: F) -> F:
    function.__doc__ = getattr(eager, function.__name__).__doc__
    return function


def _is_traced(first: Any) -> bool:
    """Else the eager function runs, which waits for a collective and refuses other wrappers."""
    return torch.compiler.is_compiling() or is_traced(first)


def _through_op(name: str, out: Tensor | None, *arguments: Any) -> Tensor:
    refuse_wrappers(_indexer_ops.NAMES[name], (*arguments, out))
    if out is None:
        return getattr(torch.ops.cute_attention, name)(*arguments)
    getattr(torch.ops.cute_attention, f"{name}_out")(*arguments, out)
    return out


@_documented
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_size: int, num_sms: int, *, out: Tensor | None = None
) -> Tensor:
    if _is_traced(context_lens):
        return _through_op("get_paged_mqa_logits_metadata", out, context_lens, block_size, num_sms)
    return eager.get_paged_mqa_logits_metadata(context_lens, block_size, num_sms, out=out)


@_documented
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
    out: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    inputs = q, kv_cache, weights, context_lens, page_table, schedule, max_context_len
    if _is_traced(q):
        refuse_gradients("paged_mqa_logits", ("q", "kv_cache", "weights"), inputs[:3])
        return _through_op("paged_mqa_logits", out, *inputs, clean, validate)
    return eager.paged_mqa_logits(*inputs, clean=clean, out=out, validate=validate)


@_documented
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
    out: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    inputs = q, k, k_scale, weights, starts, ends
    if _is_traced(q):
        refuse_gradients("mqa_logits", ("q", "k", "k_scale", "weights"), inputs[:4])
        return _through_op("mqa_logits", out, *inputs, clean, max_keys, validate)
    return eager.mqa_logits(*inputs, clean=clean, max_keys=max_keys, out=out, validate=validate)


@_documented
def topk_indices(
    logits: Tensor,
    lengths: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    out: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    if _is_traced(logits):
        options = starts, page_table, page_size, validate
        return _through_op("topk_indices", out, logits.detach(), lengths, k, *options)
    return eager.topk_indices(
        logits, lengths, k,
        starts=starts, page_table=page_table, page_size=page_size, out=out, validate=validate,
    )  # fmt: skip


@_documented
def append_indexer_cache(
    cache: Tensor,
    k: Tensor,
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    validate: bool = False,
) -> None:
    if _is_traced(k):
        refuse_gradients("append_indexer_cache", ("k",), (k,))
        refuse_wrappers(("cache", "k", "slots"), (cache, k, slots))
        op = torch.ops.cute_attention.append_indexer_cache
        op(cache, k, slots, power_of_two_scales, validate)
    else:
        eager.append_indexer_cache(
            cache, k, slots, power_of_two_scales=power_of_two_scales, validate=validate
        )


@_documented
def append_mla_cache(
    cache: Tensor,
    kv: Tensor | Sequence[Tensor],
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    validate: bool = False,
) -> None:
    if _is_traced(slots):
        refuse_gradients("append_mla_cache", ("kv", "kv"), parts := kv_parts(kv))
        refuse_wrappers(("cache", "kv", "kv", "slots"), (cache, *parts, slots))
        op = torch.ops.cute_attention.append_mla_cache
        op(cache, *parts, slots, power_of_two_scales, validate)
    else:
        eager.append_mla_cache(
            cache, kv, slots, power_of_two_scales=power_of_two_scales, validate=validate
        )


@_documented
def page_table_from_csr(
    indptr: Tensor,
    indices: Tensor,
    width: int,
    *,
    out: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    if _is_traced(indptr):
        return _through_op("page_table_from_csr", out, indptr, indices, width, validate)
    return eager.page_table_from_csr(indptr, indices, width, out=out, validate=validate)
