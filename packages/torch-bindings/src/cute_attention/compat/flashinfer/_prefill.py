"""What the prefill wrappers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import SoftCap, attention
from .._flash import bound
from .._tokens import BEYOND_ANY_CACHE
from ._planning import (
    Buffers,
    check_choice,
    check_lse,
    check_out_dtype,
    check_page_size,
    converted,
)

Scale = float | Tensor | None
Cache = Tensor | Sequence[Tensor]

_MOST_KEYS = 1 << 30


@dataclass(frozen=True)
class Plan:
    """`lengths` and `options` are arguments of `attention`."""

    lengths: dict[str, Any]
    options: dict[str, Any]
    batch_invariant: bool = False
    out_dtype: torch.dtype | str | None = None
    page_size: int = 0


def options_of(
    causal: bool, window_left: int, cap: float | None, scale: float | None
) -> dict[str, Any]:
    variant = SoftCap(cap) if cap and cap > 0 else None
    window = bound(window_left), None
    return {"causal": causal, "window": window, "variant": variant, "scale": scale}


def fixes_splits(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Both are how engines ask FlashInfer for batch invariance."""
    return disable_split_kv or (fixed_split_size or 0) > 0


def paged_lengths(
    buffers: Buffers,
    *,
    qo_indptr: Tensor,
    paged_kv_indptr: Tensor,
    paged_kv_indices: Tensor,
    paged_kv_last_page_len: Tensor,
    page_size: int,
    seq_lens: Tensor | None = None,
    seq_lens_q: Tensor | None = None,
    non_blocking: bool = True,
) -> dict[str, Tensor | None]:
    """No table is built: all requests share the list of pages, and each skips those before it."""
    if (pages := len(paged_kv_indices)) * page_size >= _MOST_KEYS:
        got = f"{pages} pages of {page_size}"
        raise NotImplementedError(f"paged_kv_indices must cover under {_MOST_KEYS} keys, got {got}")
    indptr = buffers.moved("paged_kv_indptr", paged_kv_indptr, non_blocking).flatten()
    last = buffers.moved("paged_kv_last_page_len", paged_kv_last_page_len, non_blocking).flatten()
    name, given = "paged_kv_last_page_len", last
    if seq_lens is not None:
        name, given = "seq_lens", buffers.moved("seq_lens", seq_lens, non_blocking).flatten()
    if len(given) != (batch := len(indptr[1:])):
        raise ValueError(f"{name} must have batch {batch}, got {len(given)}")
    bounds = indptr.long() * page_size
    starts, stops = bounds[:-1], bounds[1:]
    ends = starts + given
    if seq_lens is None:  # a request without pages has no keys, whatever its last page's length
        ends = torch.where(stops > starts, stops - page_size + given, starts)
    # Past its own pages, a request would read its neighbour's, or those of an earlier plan.
    has_keys = ends > starts
    is_whole = has_keys & (starts >= 0) & (ends <= stops.clamp(max=pages * page_size))
    arrays = {
        "qo_indptr": qo_indptr,
        "paged_kv_indptr": indptr,
        "paged_kv_indices": paged_kv_indices,
        "paged_kv_last_page_len": last,
        "seq_lens_q": seq_lens_q,
        "starts": (starts * is_whole).int(),
        "ends": torch.where(is_whole, ends, has_keys * BEYOND_ANY_CACHE).int(),
    }
    held = buffers.hold(arrays, non_blocking)
    return {
        "cu_seqlens_q": held["qo_indptr"],
        "seqused_q": held.get("seq_lens_q"),
        "page_table": held["paged_kv_indices"].expand(batch, -1),
        "seqstart_k": held["starts"],
        "seqused_k": held["ends"],
    }


def ragged_lengths(
    buffers: Buffers, non_blocking: bool = True, **arrays: Tensor | None
) -> dict[str, Tensor | None]:
    held = buffers.hold(arrays, non_blocking)
    return {
        "cu_seqlens_q": held["qo_indptr"],
        "cu_seqlens_k": held["kv_indptr"],
        "seqused_q": held.get("seq_lens_q"),
        "seqused_k": held.get("seq_lens"),
    }


def unpack(cache: Cache, layout: str, size: int) -> tuple[Tensor, Tensor]:
    """Views of `(pages, page size, heads, dim)`. Pages of one key may come without that axis."""
    if (cache.shape[1] if isinstance(cache, Tensor) else len(cache)) != 2:
        raise ValueError("paged_kv_cache must be a (k, v) pair, or have them on its second axis")
    k, v = cache.unbind(1) if isinstance(cache, Tensor) else cache
    if k.dim() == 3:
        k, v = k[:, None], v[:, None]
    elif layout == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    check_page_size("paged_kv_cache", k, size)
    return k, v


def _scaled(options: dict[str, Any], q: Tensor, scales: Sequence[Scale]) -> float:
    """Adds the scales to `options`, and returns what is left to multiply the output by."""
    left = 1.0
    for name, x in zip(("q_descale", "k_descale", "v_descale"), scales, strict=True):
        if isinstance(x, Tensor):
            options[name] = x
        elif x is not None and name == "v_descale":
            left = float(x)
        elif x is not None:
            scale = options["scale"]
            options["scale"] = x * (q.shape[-1] ** -0.5 if scale is None else scale)
    return left


def run(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    base: str = "log2",
    layout: str = "NH",
    scales: Sequence[Scale] = (None, None, None),
    **others: Any,
) -> Any:
    check_choice("lse_base", base, "log2", "ln")
    check_choice("lse_layout", layout, "NH", "HN")
    check_out_dtype("o_data_type", plan.out_dtype, q)
    check_lse(lse, q, q.shape[:2] if layout == "NH" else q.shape[1::-1])
    options, wants_lse = plan.options | others, return_lse or lse is not None
    factor = _scaled(options, q, scales)
    if factor != 1 and v.itemsize == 1:
        options["v_descale"], factor = q.new_full((), factor, dtype=torch.float32), 1
    result = attention(
        q, k, v, **plan.lengths, **options, batch_invariant=plan.batch_invariant, out=out,
        return_lse=wants_lse,
    )  # fmt: skip
    output, found = result if isinstance(result, tuple) else (result, None)
    if factor != 1:  # the backward pass needs the output as it was
        output = output * factor if output.requires_grad and out is None else output.mul_(factor)
    if found is not None:
        lse = converted(found if layout == "NH" else found.mT, lse, base == "ln")
    return (output, lse) if return_lse else output
