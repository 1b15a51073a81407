"""Masks that come as `(batch, heads, queries, keys)` tensors, where any axis may have size 1.

They all become additive, so that a model needs one more set of kernels for them, not two.
"""

from typing import Any

import torch
from torch import Tensor

from cute_core import Variant
from cute_core.runtime.checks import expect


class Added(Variant):
    def __init__(self, table: Tensor) -> None:
        self.table = table

    def entry(self, at: Any) -> Any:
        """Indices are clamped, which broadcasts."""
        return self.table[at.request, at.head, at.query - (at.seqlen_k - at.seqlen_q), at.key]

    def score(self, score: Any, at: Any) -> Any:
        return score + self.entry(at)

    def mask(self, at: Any) -> Any:
        """Only -inf hides a key. As in `eager`, a row of `finfo.min` weighs all its keys alike."""
        return self.entry(at) != -torch.inf


def any_mask(dtype: torch.dtype) -> Variant:
    """For `precompile`, to which only a tensor's dtype and number of axes matter."""
    return Added(torch.ones(1, 1, 1, 1, dtype=dtype))


def additive(name: str, table: Any, q: Tensor, keys: int) -> Tensor:
    """A mask or a bias, checked against `(batch, queries, heads, dim)` queries."""
    expect(isinstance(table, Tensor), name, "be a tensor", type(table), TypeError)
    (batch, queries, heads, _), shape = q.shape, tuple(table.shape)
    whole = batch, heads, queries, keys
    fits = len(shape) == 4 and all(n in (1, size) for n, size in zip(shape, whole, strict=False))
    expect(fits, name, f"be 4-D here, and broadcast to {whole}", shape)
    if table.dtype == torch.bool:
        return hidden_unless(table, q.new_zeros(()))
    expect(
        table.is_floating_point(), f"a 4-D {name}", "be bool or floating", table.dtype, TypeError
    )
    return table


def hidden_unless(visible: Tensor, table: Tensor) -> Tensor:
    return torch.where(visible, table, -torch.inf)


def chosen_keys(indices: Tensor, keys: int) -> Tensor:
    """An indexer's `(batch, queries, any)` choice as bools. Those out of range choose nothing."""
    columns = indices[:, None].long().clamp(-1, keys) + 1
    chosen = columns.new_zeros((*columns.shape[:-1], keys + 2), dtype=torch.bool)
    return chosen.scatter(3, columns, True)[..., 1:-1]
