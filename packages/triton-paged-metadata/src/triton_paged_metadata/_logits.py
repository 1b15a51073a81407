"""`paged_mqa_logits` and `mqa_logits`: their kernels' limits, and each GPU's planner."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, knobs

from . import _logits_kernels as kernels
from . import _logits_plan, _tiles, _validate, reference
from . import arguments as _arguments
from ._checks import check_address, expect, refuse_gradients
from ._launch import Gpu, Launch, Spec, gpu_of, output, planned, runs_kernel
from ._logits_calls import PagedCall, RaggedCall
from .arguments import FP8

DIMS, PAGES, MOST_HEADS = (32, 64, 128), (16, 32, 64, 128, 256), 128
_CLEANING_WAVES = 16


class _Plan(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype
    score: Callable[..., None]
    clean: Launch


def planner(capability: int) -> ModuleType:
    """It has `paged_spec`, `ragged_spec`, `plan_paged` and `plan_ragged`."""
    # These imports are late because with TRITON_INTERPRET, Gluon cannot call Triton's functions.
    if capability == 90 and not knobs.runtime.interpret:
        from ._sm90 import plan as hopper

        return hopper
    if not _tiles.has_tmem(capability):
        return _logits_plan
    from ._sm100 import plan

    return plan


def check_limits(heads: int, dim: int, page: int | None = None) -> None:
    limit = NotImplementedError
    expect(
        page is None or page in PAGES, "kv_cache", f"have a page size among {PAGES}", page, limit
    )
    expect(1 <= heads <= MOST_HEADS, "q", f"have 1 to {MOST_HEADS} heads", heads, limit)
    expect(dim in DIMS, "q", f"have a head dim among {DIMS}", dim, limit)


def clean_specs(dtype: torch.dtype) -> tuple[Spec, Spec]:
    """The paged one and the ragged one."""
    paged = Spec(kernels.clean_paged, (torch.int32, dtype), (), 4)
    return paged, Spec(kernels.clean_ragged, (torch.int32, torch.int32, dtype), (), 4)


def _check_dtypes(*dtypes: torch.dtype, **tensors: Tensor | None) -> None:
    """The reference takes float64 too."""
    wanted = f"be {' or '.join(map(str, dtypes))}"
    for name, x in tensors.items():
        if x is not None:
            expect(x.dtype in dtypes, name, wanted, x.dtype, TypeError)


def _cleaning(spec: Spec, q: Tensor, gpu: Gpu, shape: tuple[int, int], *scalars: int) -> Launch:
    rows, columns = shape
    splits = min(cdiv(_CLEANING_WAVES * gpu.sms, max(rows, 1)), cdiv(columns, kernels.FILL.value))
    return Launch(spec, q.device, rows * splits, splits, *scalars)


@planned
def _plan_paged(*arguments: Any) -> _Plan:
    shape, call = _arguments.check_paged_logits(*arguments), PagedCall(*arguments)
    _check_dtypes(FP8, q=call.q)
    _check_dtypes(torch.float32, torch.bfloat16, weights=call.weights, out=call.out)
    (_, tokens, heads, dim), gpu, dtype = call.q.shape, gpu_of(call.q.device), call.types.out
    check_limits(heads, dim, call.kv_cache.shape[1])
    score = planner(gpu.capability).plan_paged(call, gpu.sms)
    layout = tokens, *call.lens_layout, call.max_context_len, call.out_stride
    return _Plan(shape, dtype, score, _cleaning(clean_specs(dtype)[0], call.q, gpu, shape, *layout))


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
    validate: bool = False,
) -> Tensor:
    """Score every cached key: `scale[j] * sum over h of weights[i, h] * max(0, q[i, h] . k[j])`.

    Args:
        q: e4m3 `(batch, tokens, heads, dim)`.
        kv_cache: uint8 `(pages, page size, 1, dim + 4)`, as `append_indexer_cache` writes it: a
            page holds all its e4m3 keys, then all their scales.
        weights: float32 or bf16 `(batch * tokens, heads)`, with `q`'s scales folded in.
        context_lens: int32 `(batch, tokens)`: how many keys each token sees. Or `(batch,)`: the
            last token sees that many, and each one before it one fewer.
        page_table: int32 `(batch, pages a request)`. A key past the table, or in a page outside
            the cache, has a logit of NaN.
        schedule: From `get_paged_mqa_logits_metadata`, for this batch.
        max_context_len: The result's width. Later keys are not scored.
        clean: Write `-inf` past each row's length. Otherwise nothing is written there.
        scale_format: The cache's: `"float32"`, or `"ue8m0"` for four equal UE8M0 bytes. Where
            those differ, as in a float32, the logit is NaN.
        q_scale: With `"ue8m0"`: int32 `(batch * tokens, heads)`, a further scale of that format for
            each query head.
        requests: int32 `(batch,)`, where a request's tokens come as rows of one token each.
            Neighbours with equal entries must have the same pages; Blackwell then reads them once.
        out: float32 or bf16. Written in place and returned.
        validate: Raise for a length, page or scale that is out of range. This waits for the GPU.

    Returns:
        `(batch * tokens, max_context_len)`, in the weights' dtype. The sums are in float32.
    """
    tensors = q, kv_cache, weights, context_lens, page_table, schedule
    arguments = *tensors, max_context_len, clean, scale_format, q_scale, requests, out
    if validate:
        _arguments.check_paged_logits(*arguments)
        _validate.check_pages(kv_cache, context_lens, page_table, max_context_len)
        _validate.check_cached_scales(kv_cache, context_lens, page_table, scale_format)
        _validate.check_ue8m0("q_scale", q_scale)
        _validate.check_requests(requests, context_lens, page_table, kv_cache.shape[1])
    if not runs_kernel("q", q):
        return reference.paged_mqa_logits(
            *tensors, max_context_len, clean=clean, scale_format=scale_format, q_scale=q_scale,
            requests=requests, out=out,
        )  # fmt: skip
    plan = _plan_paged(*arguments)
    refuse_gradients(q=q, weights=weights)
    check_address("q", q)
    check_address("kv_cache", kv_cache)
    out = output(out, plan.shape, plan.dtype, q)
    if clean:
        plan.clean(context_lens, out)
    plan.score(  # an absent tensor is never read
        q, kv_cache, weights, schedule if q_scale is None else q_scale, context_lens, page_table,
        schedule, out, requests=schedule if requests is None else requests,
    )  # fmt: skip
    return out


@planned
def _plan_ragged(*arguments: Any) -> _Plan:
    shape, call = _arguments.check_ragged_logits(*arguments), RaggedCall(*arguments)
    _check_dtypes(FP8, q=call.q, k=call.k)
    _check_dtypes(torch.float32, torch.int32, k_scale=call.k_scale)
    _check_dtypes(torch.float32, torch.bfloat16, weights=call.weights, out=call.out)
    (_, heads, dim), gpu, dtype = call.q.shape, gpu_of(call.q.device), call.types.out
    check_limits(heads, dim)
    score = planner(gpu.capability).plan_ragged(call, gpu.sms)
    clean = _cleaning(clean_specs(dtype)[1], call.q, gpu, shape, *call.ranges_layout)
    return _Plan(shape, dtype, score, clean)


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
    validate: bool = False,
) -> Tensor:
    """`paged_mqa_logits` for prefill: the keys lie in one tensor, and each token has a range.

    Args:
        q: e4m3 `(tokens, heads, dim)`.
        k: e4m3 `(keys, dim)`.
        k_scale: `(keys,)` or `(keys, 1)`: float32, or int32 of four equal UE8M0 bytes.
        weights: float32 or bf16 `(tokens, heads)`, with `q`'s scales folded in.
        starts: int32 `(tokens,)`: each token's first key.
        ends: The same for the key after its last. A range that leaves `k` has logits of NaN.
        clean: Write `-inf` outside each row's range. Otherwise nothing is written there.
        max_keys: Make the result this wide, with each row's first key in column 0.
        q_scale: With an int32 `k_scale`: `(tokens, heads)` in that format, a further scale for each
            query head.
        out: float32 or bf16. Written in place and returned.
        validate: Raise for a range or scale that does not fit. This waits for the GPU.

    Returns:
        `(tokens, keys)`, or `(tokens, max_keys)`, in the weights' dtype.
    """
    tensors = q, k, k_scale, weights, starts, ends
    arguments = *tensors, clean, max_keys, q_scale, out
    if validate:
        columns = _arguments.check_ragged_logits(*arguments)[1]
        _validate.check_spans(starts, ends, len(k), columns)
        _validate.check_ragged_scales(k_scale, starts, ends)
        _validate.check_ue8m0("q_scale", q_scale)
    if not runs_kernel("q", q):
        return reference.mqa_logits(
            *tensors, clean=clean, max_keys=max_keys, q_scale=q_scale, out=out
        )
    plan = _plan_ragged(*arguments)
    refuse_gradients(q=q, k=k, k_scale=k_scale, weights=weights)
    check_address("q", q)
    check_address("k", k)
    out = output(out, plan.shape, plan.dtype, q)
    if clean:
        plan.clean(starts, ends, out)
    plan.score(q, k, k_scale, weights, starts if q_scale is None else q_scale, starts, ends, out)
    return out
