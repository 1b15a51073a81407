"""`paged_mqa_logits` and `mqa_logits`: their kernels' limits, plans and launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import _arguments, _tiles, _validate, reference
from . import _logits_kernels as kernels
from ._arguments import FP8
from ._checks import ALIGN_BYTES, check_address, expect, refuse_gradients, strides
from ._formats import MOST
from ._launch import Gpu, Launch, Spec, gpu_of, output, planned, runs_kernel
from ._tiles import LogitsTile

DIMS, PAGES, MOST_HEADS = (32, 64, 128), (16, 32, 64, 128, 256), 128
F32, I32 = torch.float32, torch.int32
CLEAN_PAGED = Spec(kernels.clean_paged, (I32, F32), (), 4)
CLEAN_RAGGED = Spec(kernels.clean_ragged, (I32, I32, F32), (), 4)

_FEWEST_HEADS = 16  # the narrowest product that Triton gives to the newer tensor cores
_MOST_TOKENS = 4  # of a product: one for each lane that shares a row
_WAVES = 16  # of ragged programs, so that the last one's idle SMs cost little
_FEWEST_TILES = 4  # of a ragged program, to pay for loading its queries


class _Plan(NamedTuple):
    shape: tuple[int, int]
    score: Launch
    clean: Launch


class Choice(NamedTuple):
    spec: Spec
    tile: LogitsTile
    tokens: int  # of a product


def _fit(
    table: dict[int, dict[int, LogitsTile]], capability: int, tokens: int, heads: int, dim: int
) -> tuple[LogitsTile, tuple[int, ...]]:
    """The narrowest tile that takes the tokens, or else the widest; and the kernel's constants."""
    limit = NotImplementedError
    expect(1 <= heads <= MOST_HEADS, "q", f"have 1 to {MOST_HEADS} heads", heads, limit)
    expect(dim in DIMS, "q", f"have a head dim among {DIMS}", dim, limit)
    tiles = _tiles.choose(table, capability)
    heads = max(next_power_of_2(heads), _FEWEST_HEADS)
    tokens = min(next_power_of_2(max(tokens, 1)), max(tiles) // heads, _MOST_TOKENS)
    tile = tiles[min(columns for columns in tiles if columns >= tokens * heads)]
    return tile, (tokens, heads, dim, tile.keys, tile.stages, _tiles.has_tmem(capability))


def choose_paged(capability: int, tokens: int, heads: int, dim: int, page: int) -> Choice:
    expect(page in PAGES, "kv_cache", f"have a page size among {PAGES}", page, NotImplementedError)
    tile, constants = _fit(_tiles.PAGED, capability, tokens, heads, dim)
    spec = Spec(
        kernels.paged_logits,
        (FP8, torch.uint8, F32, I32, I32, I32, F32),
        (*constants, page),
        tile.warps,
        ("q", "cache", "q_stride", "q_token_stride", "q_head_stride", "page_stride"),
        _tiles.registers(tile.warps, tile.resident),
    )
    return Choice(spec, tile, constants[0])


def choose_ragged(capability: int, heads: int, dim: int) -> Choice:
    tile, constants = _fit(_tiles.RAGGED, capability, _MOST_TOKENS, heads, dim)
    spec = Spec(
        kernels.ragged_logits,
        (FP8, FP8, F32, F32, I32, I32, F32),
        constants,
        tile.warps,
        ("q", "k", "q_stride", "q_head_stride", "k_stride"),
        _tiles.registers(tile.warps, tile.resident),
    )
    return Choice(spec, tile, constants[0])


def _check_dtypes(dtype: torch.dtype, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            expect(x.dtype == dtype, name, f"be {dtype}", x.dtype, TypeError)


def _cleaning(spec: Spec, q: Tensor, gpu: Gpu, shape: tuple[int, int], *scalars: int) -> Launch:
    rows, columns = shape
    splits = min(cdiv(_WAVES * gpu.sms, max(rows, 1)), cdiv(columns, kernels.FILL.value))
    return Launch(spec, q.device, rows * splits, splits, *scalars)


@planned
def _plan_paged(*arguments: Any) -> _Plan:
    shape = _arguments.check_paged_logits(*arguments)
    q, cache, weights, lens, table, schedule, columns, _, out = arguments
    _check_dtypes(FP8, q=q)
    _check_dtypes(F32, weights=weights, out=out)
    (batch, tokens, heads, dim), (pages, page), gpu = q.shape, cache.shape[:2], gpu_of(q.device)
    spec, tile, grouped = choose_paged(gpu.capability, tokens, heads, dim, page)
    groups, parts = cdiv(tokens, grouped), len(schedule) - 1
    slots = tile.resident * max(1, gpu.sms // parts)
    splits, table_keys = max(1, slots // max(groups, 1)), min(columns, table.shape[1] * page)
    lens_layout = (*lens.stride(), 0) if lens.dim() == 2 else (lens.stride(0), 0, 1)
    out_stride = columns if out is None else strides("out", out)[0]
    score = Launch(
        spec, q.device, parts * splits * groups if batch and columns else 0,
        batch, tokens, heads, min(pages, MOST), table_keys, columns, parts, splits,
        *strides("q", q, ALIGN_BYTES), *strides("kv_cache", cache.flatten(1), ALIGN_BYTES),
        *strides("weights", weights), *lens_layout, *strides("page_table", table),
        *strides("schedule", schedule), out_stride,
    )  # fmt: skip
    clean = _cleaning(CLEAN_PAGED, q, gpu, shape, tokens, *lens_layout, columns, out_stride)
    return _Plan(shape, score, clean)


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
    """Score every cached key: `scale[j] * sum over h of weights[i, h] * max(0, q[i, h] . k[j])`.

    Args:
        q: e4m3 `(batch, tokens, heads, dim)`.
        kv_cache: uint8 `(pages, page size, 1, dim + 4)`, as `append_indexer_cache` writes it: a
            page holds all its e4m3 keys, then all their float32 scales.
        weights: float32 `(batch * tokens, heads)`, with `q`'s scales folded in.
        context_lens: int32 `(batch, tokens)`: how many keys each token sees. Or `(batch,)`: the
            last token sees that many, and each one before it one fewer.
        page_table: int32 `(batch, pages a request)`. A key past the table, or in a page outside
            the cache, has a logit of NaN.
        schedule: From `get_paged_mqa_logits_metadata`, for this batch.
        max_context_len: The result's width. Later keys are not scored.
        clean: Write `-inf` past each row's length. Otherwise nothing is written there.
        out: Written in place and returned.
        validate: Raise for a length or page that is out of range. This waits for the GPU.

    Returns:
        float32 `(batch * tokens, max_context_len)`.
    """
    tensors = q, kv_cache, weights, context_lens, page_table, schedule
    if validate:
        _arguments.check_paged_logits(*tensors, max_context_len, clean, out)
        _validate.check_pages(kv_cache, context_lens, page_table, max_context_len)
    if not runs_kernel("q", q):
        return reference.paged_mqa_logits(*tensors, max_context_len, clean=clean, out=out)
    plan = _plan_paged(*tensors, max_context_len, clean, out)
    refuse_gradients(q=q, weights=weights)
    check_address("q", q)
    check_address("kv_cache", kv_cache)
    out = output(out, plan.shape, F32, q)
    if clean:
        plan.clean(context_lens, out)
    plan.score(*tensors, out)
    return out


@planned
def _plan_ragged(*arguments: Any) -> _Plan:
    shape = _arguments.check_ragged_logits(*arguments)
    q, k, k_scale, weights, starts, ends, _, max_keys, out = arguments
    _check_dtypes(FP8, q=q, k=k)
    _check_dtypes(F32, k_scale=k_scale, weights=weights, out=out)
    (tokens, heads, dim), gpu = q.shape, gpu_of(q.device)
    spec, tile, grouped = choose_ragged(gpu.capability, heads, dim)
    groups = cdiv(tokens, grouped)
    wanted = cdiv(_WAVES * tile.resident * gpu.sms, max(groups, 1))
    splits = min(wanted, cdiv(min(max(len(k), 1), shape[1]), _FEWEST_TILES * tile.keys))
    out_stride = shape[1] if out is None else strides("out", out)[0]
    spans = starts.stride(0), ends.stride(0), len(k), shape[1], max_keys is not None, out_stride
    score = Launch(
        spec, q.device, groups * splits, tokens, heads, splits,
        *strides("q", q, ALIGN_BYTES), *strides("k", k, ALIGN_BYTES), k_scale.stride(0),
        *strides("weights", weights), *spans,
    )  # fmt: skip
    return _Plan(shape, score, _cleaning(CLEAN_RAGGED, q, gpu, shape, *spans))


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
    """`paged_mqa_logits` for prefill: the keys lie in one tensor, and each token has a range.

    Args:
        q: e4m3 `(tokens, heads, dim)`.
        k: e4m3 `(keys, dim)`.
        k_scale: float32 `(keys,)` or `(keys, 1)`.
        weights: float32 `(tokens, heads)`, with `q`'s scales folded in.
        starts: int32 `(tokens,)`: each token's first key.
        ends: The same for the key after its last. A range that leaves `k` has logits of NaN.
        clean: Write `-inf` outside each row's range. Otherwise nothing is written there.
        max_keys: Make the result this wide, with each row's first key in column 0.
        out: Written in place and returned.
        validate: Raise for a range that does not fit. This waits for the GPU.

    Returns:
        float32 `(tokens, keys)`, or `(tokens, max_keys)`.
    """
    tensors = q, k, k_scale, weights, starts, ends
    if validate:
        columns = _arguments.check_ragged_logits(*tensors, clean, max_keys, out)[1]
        _validate.check_spans(starts, ends, len(k), columns)
    if not runs_kernel("q", q):
        return reference.mqa_logits(*tensors, clean=clean, max_keys=max_keys, out=out)
    plan = _plan_ragged(*tensors, clean, max_keys, out)
    refuse_gradients(q=q, k=k, k_scale=k_scale, weights=weights)
    check_address("q", q)
    check_address("k", k)
    out = output(out, plan.shape, F32, q)
    if clean:
        plan.clean(starts, ends, out)
    plan.score(*tensors, out)
    return out
