"""What the prefill wrappers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import SoftCap, attention
from .._flash import bound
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
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    size: int,
    seq_lens: Tensor | None = None,
    non_blocking: bool = True,
) -> dict[str, Tensor]:
    """No table is built: all requests share the list of pages, and each skips those before it."""
    if len(indices) * size >= _MOST_KEYS:
        got = f"{len(indices)} pages of {size}"
        raise NotImplementedError(f"paged_kv_indices must cover under {_MOST_KEYS} keys, got {got}")
    indptr = buffers.hold("paged_kv_indptr", indptr, non_blocking)
    indices = buffers.hold("paged_kv_indices", indices, non_blocking, up_to=True)
    last_page_len = buffers.hold("paged_kv_last_page_len", last_page_len, non_blocking)
    starts = indptr[:-1] * size
    name, given = "paged_kv_last_page_len", last_page_len
    if seq_lens is not None:
        name, given = "seq_lens", buffers.moved("seq_lens", seq_lens, non_blocking).flatten()
    if len(given) != len(starts):
        raise ValueError(f"{name} must have batch {len(starts)}, got {len(given)}")
    # A request without pages ends before it starts, which is no keys.
    ends = given + ((indptr[1:] - 1) * size if seq_lens is None else starts)
    return {
        "page_table": indices.expand(len(starts), -1),
        "seqstart_k": buffers.hold("starts", starts),
        "seqused_k": buffers.hold("ends", ends),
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
            left = x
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
