"""Specs and launches of the logits' Triton kernels, which run on any GPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import _logits_kernels as kernels
from . import _tiles
from ._checks import ALIGN_BYTES, strides
from ._launch import Launch, Spec
from ._logits_calls import FLOAT32_TYPES, PagedCall, RaggedCall, Types, weights_layout
from ._tiles import LogitsTile
from .arguments import FP8

I32 = torch.int32
_FEWEST_HEADS = 16  # the narrowest product that Triton gives to the newer tensor cores
_MOST_TOKENS = 4  # of a product: one for each lane that shares a row
_WAVES = 4  # of ragged programs, so that the last one's idle SMs cost little
_FEWEST_TILES = 4  # of a ragged program, to pay for loading its queries
_Q_SCALE = "q_scale", "has_q_scale", "q_scale_stride"


def fit(tiles: dict[int, LogitsTile], tokens: int, heads: int) -> tuple[LogitsTile, int, int]:
    """The narrowest tile that takes the tokens, or else the widest; and its tokens and heads."""
    heads = max(next_power_of_2(heads), _FEWEST_HEADS)
    tokens = min(next_power_of_2(max(tokens, 1)), max(tiles) // heads, _MOST_TOKENS)
    return tiles[min(columns for columns in tiles if columns >= tokens * heads)], tokens, heads


def ragged_tile(heads: int) -> tuple[LogitsTile, int, int]:
    return fit(_tiles.SM90_RAGGED, _MOST_TOKENS, heads)


def paged_spec(
    tokens: int,
    heads: int,
    dim: int,
    page: int,
    types: Types = FLOAT32_TYPES,
    tiles: dict[int, LogitsTile] = _tiles.PORTABLE_PAGED,
) -> Spec:
    tile, tokens, heads = fit(tiles, tokens, heads)
    return Spec(
        kernels.paged_logits,
        pointers=(FP8, torch.uint8, types.weights, I32, I32, I32, I32, types.out),
        constants=(tokens, heads, dim, tile.keys, tile.stages, types.ue8m0, page),
        warps=tile.warps,
        aligned=("q", "cache", "q_stride", "q_token_stride", "q_head_stride", "page_stride"),
        registers=_tiles.registers(tile.warps, tile.resident),
        unused=() if types.ue8m0 else _Q_SCALE,
    )


def ragged_spec(heads: int, dim: int, types: Types = FLOAT32_TYPES) -> Spec:
    tile, tokens, heads = ragged_tile(heads)
    scales = I32 if types.ue8m0 else torch.float32
    return Spec(
        kernels.ragged_logits,
        pointers=(FP8, FP8, scales, types.weights, I32, I32, I32, types.out),
        constants=(tokens, heads, dim, tile.keys, tile.stages, types.ue8m0),
        warps=tile.warps,
        aligned=("q", "k", "q_stride", "q_head_stride", "k_stride"),
        registers=_tiles.registers(tile.warps, tile.resident),
        unused=() if types.ue8m0 else _Q_SCALE,
    )


def plan_paged(call: PagedCall, sms: int) -> Callable[..., None]:
    _, tokens, heads, dim = call.q.shape
    spec = paged_spec(tokens, heads, dim, call.kv_cache.shape[1], call.types)
    return paged_launch(spec, call, sms, fit(_tiles.PORTABLE_PAGED, tokens, heads)[0].resident)


def paged_launch(
    spec: Spec, call: PagedCall, sms: int, resident: int, *scalars: int
) -> Callable[..., None]:
    """With `resident` programs for each SM. `scalars` follow the kernel's usual ones."""
    (batch, tokens, heads, _), grouped = call.q.shape, spec.constants[0]
    groups, parts = cdiv(tokens, grouped), len(call.schedule) - 1
    slots = resident * max(1, sms // parts)
    splits = max(1, slots // max(groups, 1))
    launch = Launch(
        spec, call.q.device, parts * splits * groups if batch and call.max_context_len else 0,
        batch, tokens, heads, call.pages, call.table_keys, call.max_context_len, parts, splits,
        *strides("q", call.q, ALIGN_BYTES), call.page_stride, *weights_layout(call),
        *call.lens_layout, *strides("page_table", call.page_table),
        *strides("schedule", call.schedule), call.out_stride, *scalars,
    )  # fmt: skip

    def score(*tensors: Tensor, requests: Tensor) -> None:
        """Each row reads its own keys, so the kernel has no use for `requests`."""
        launch(*tensors)

    return score


def plan_ragged(call: RaggedCall, sms: int) -> Callable[..., None]:
    _, heads, dim = call.q.shape
    return ragged_launch(ragged_spec(heads, dim, call.types), call, sms)


def ragged_launch(spec: Spec, call: RaggedCall, sms: int) -> Launch:
    tokens, heads, _ = call.q.shape
    tile, grouped, _ = ragged_tile(heads)
    groups = cdiv(tokens, grouped)
    wanted = cdiv(_WAVES * tile.resident * sms, max(groups, 1))
    splits = min(wanted, cdiv(call.most_keys, _FEWEST_TILES * tile.keys))
    return Launch(
        spec, call.q.device, groups * splits, tokens, heads, splits,
        *strides("q", call.q, ALIGN_BYTES), *strides("k", call.k, ALIGN_BYTES),
        call.k_scale.stride(0), *weights_layout(call), *call.ranges_layout,
    )  # fmt: skip
