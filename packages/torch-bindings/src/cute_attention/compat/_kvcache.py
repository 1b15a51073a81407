"""How `flash_attn_with_kvcache` addresses its cache, and appends to it."""

import torch
from torch import Tensor

from ._arguments import needs, no_gradients
from ._tokens import arange, batch_of, filled, locate

Pair = tuple[Tensor, Tensor]


def address(
    batch: int,
    caches: Pair,
    new: tuple[Tensor | None, Tensor | None],
    new_offsets: Tensor | None,
    lengths: int | Tensor | None,
    rows: Tensor | None,
    table: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Append `new`, if there is any. Returns the page table and the lengths after that."""
    cache, (k, v) = caches[0], new
    if rows is not None:  # an unpaged cache is one page for each request
        table = rows[:, None] if table is None else table[rows]
    if isinstance(lengths, int):
        lengths = filled(batch, lengths, cache)
    if k is not None or v is not None:
        needs("to append", k=k, v=v, cache_seqlens=lengths)
        no_gradients("appending", k=k, v=v, k_cache=cache, v_cache=caches[1])
        assert k is not None and v is not None and lengths is not None
        _check(batch, caches, (k, v), new_offsets, lengths, table)
        _append(caches, (k, v), new_offsets, lengths, table)
        return table, lengths + (k.shape[1] if new_offsets is None else new_offsets.diff())
    if lengths is None and table is not None:
        lengths = filled(batch, cache.shape[1] * table.shape[-1], cache)
    return table, lengths


def _check(
    batch: int,
    caches: Pair,
    new: Pair,
    offsets: Tensor | None,
    lengths: Tensor,
    table: Tensor | None,
) -> None:
    """Before anything is written."""
    for name, cache, x in zip("kv", caches, new, strict=True):
        if x.dtype != cache.dtype:
            raise TypeError(f"{name} must be {cache.dtype} like its cache, got {x.dtype}")
        leading = new[0].shape[: 2 if offsets is None else 1]
        if cache.dim() != 4 or x.shape != (*leading, *cache.shape[2:]):
            wanted = "be (batch, tokens, heads, dim), or (tokens, heads, dim) with cu_seqlens_k_new"
            got = f"{tuple(x.shape)} for a cache of {tuple(cache.shape)}"
            raise ValueError(f"{name} must {wanted}, got {got}")
    if lengths.dtype != torch.int32:
        raise TypeError(f"cache_seqlens must be int32, got {lengths.dtype}")
    counts = {
        "k": batch_of(new[0], offsets),
        "cache_seqlens": lengths.numel(),
        "k_cache" if table is None else "page_table": len(caches[0] if table is None else table),
    }
    for name, count in counts.items():
        if count != batch:
            raise ValueError(f"{name} must have batch {batch}, got {count}")


def _append(
    caches: Pair, new: Pair, offsets: Tensor | None, lengths: Tensor, table: Tensor | None
) -> None:
    """Tokens that have no slot, such as those of padding rows, are dropped."""
    (pages, size), width = caches[0].shape[:2], 1 if table is None else table.shape[1]
    if 0 in (pages, size, width, lengths.numel(), new[0].numel()):
        return
    request, index, tokens = locate(new[0], offsets)
    position = lengths[request] + index
    fits = (index >= 0) & (index < tokens) & (position >= 0) & (position < width * size)
    position = position * fits
    page = request.expand_as(position) if table is None else table[request, position // size]
    fits = (fits & (page >= 0) & (page < pages)).flatten()
    # Selecting the others would wait for the GPU. So a dropped token repeats the write of one that
    # fits, and if none does, all write back what page 0 holds.
    source = torch.where(fits, arange(len(fits), fits), fits.byte().argmax())
    writes = fits[source]
    slots = page.flatten()[source] * writes, (position % size).flatten()[source]
    for cache, x in zip(caches, new, strict=True):
        if x.itemsize == 1:  # FP8 cannot be indexed
            cache, x = cache.view(torch.uint8), x.view(torch.uint8)
        cache[slots] = torch.where(writes[:, None, None], x.flatten(0, -3)[source], cache[slots])
