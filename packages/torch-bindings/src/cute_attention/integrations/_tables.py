"""Masks that come as `(batch, heads, queries, keys)` tensors, where any axis may have size 1."""

from typing import Any

import torch
from torch import Tensor

from cute_core import Variant
from cute_core.runtime.checks import expect

_HIDDEN = torch.finfo(torch.float16).min


class _Table(Variant):
    def __init__(self, table: Tensor) -> None:
        self.table = table

    def entry(self, at: Any) -> Any:
        """Indices are clamped, which broadcasts."""
        return self.table[at.request, at.head, at.query - (at.seqlen_k - at.seqlen_q), at.key]


class Visible(_Table):
    def mask(self, at: Any) -> Any:
        return self.entry(at)


class Added(_Table):
    def score(self, score: Any, at: Any) -> Any:
        return score + self.entry(at)

    def mask(self, at: Any) -> Any:
        """A row of `finfo.min` would have an LSE too large to recover its weights from."""
        return self.entry(at) > _HIDDEN


def any_bool_mask() -> Variant:
    """For `precompile`, to which only a tensor's dtype and number of axes matter."""
    return Visible(torch.ones(1, 1, 1, 1, dtype=torch.bool))


def any_added_mask(dtype: torch.dtype) -> Variant:
    return Added(torch.ones(1, 1, 1, 1, dtype=dtype))


def table_variant(mask: Any, q: Tensor, keys: int, indices: Tensor | None) -> Variant:
    """`indices`, `(batch, queries, any)`, are the only keys that a query may see."""
    expect(isinstance(mask, Tensor), "attention_mask", "be a tensor", type(mask), TypeError)
    (batch, queries, heads, _), shape = q.shape, tuple(mask.shape)
    whole = batch, heads, queries, keys
    fits = len(shape) == 4 and all(n in (1, size) for n, size in zip(shape, whole, strict=False))
    expect(fits, "attention_mask", f"be 4-D here, and broadcast to {whole}", shape)
    is_bool = mask.dtype == torch.bool
    usable = is_bool or mask.is_floating_point()
    expect(usable, "a 4-D attention_mask", "be bool or floating", mask.dtype, TypeError)
    if indices is not None:
        columns = indices[:, None].long().clamp(-1, keys) + 1  # those out of range are cut off
        chosen = mask.new_zeros((batch, 1, queries, keys + 2), dtype=torch.bool)
        chosen = chosen.scatter(3, columns, True)[..., 1:-1]
        mask = mask & chosen if is_bool else mask.masked_fill(~chosen, -torch.inf)
    return Visible(mask) if is_bool else Added(mask)
