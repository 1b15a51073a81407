"""Index arithmetic for each token of a batch. All of it stays on the device."""

import torch
from torch import Tensor

#: A length that no table or cache has, so that attention gives its request NaN. New tokens can
#: still be added to it in 32 bits.
BEYOND_ANY_CACHE = 3 << 29


def arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def filled(count: int, value: int, like: Tensor) -> Tensor:
    return torch.full((count,), value, dtype=torch.int32, device=like.device)


def batch_of(x: Tensor, offsets: Tensor | None) -> int:
    return x.shape[0] if offsets is None else offsets.shape[0] - 1


def locate(x: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor | int]:
    """Each token's request, its index there, and that request's tokens.

    They broadcast to `x.shape[:-2]`. A token that is in no request has an index out of range.
    """
    if offsets is None:
        return arange(x.shape[0], x)[:, None], arange(x.shape[1], x), x.shape[1]
    token = arange(x.shape[0], x)
    ordered = offsets.cummax(0).values  # so that a bad offset misleads no other request's tokens
    request = torch.searchsorted(ordered[1:-1], token, right=True)
    start = offsets[request]
    return request, token - start, offsets[request + 1] - start


def visible_keys(
    q: Tensor, offsets: Tensor | None, lengths: Tensor, causal: bool
) -> tuple[Tensor, Tensor]:
    """Each query's request, and how many of its keys the query sees."""
    batch = batch_of(q, offsets)
    if lengths.shape != (batch,):  # else indexing would fail on the device
        raise ValueError(f"lengths of keys must have shape ({batch},), got {tuple(lengths.shape)}")
    if batch == 0:
        return (zeros := lengths.new_zeros(q.shape[:-2])), zeros
    request, index, queries = locate(q, offsets)
    count = lengths[request] + (index + 1 - queries) if causal else lengths[request]
    return request, count * ((index >= 0) & (index < queries))
