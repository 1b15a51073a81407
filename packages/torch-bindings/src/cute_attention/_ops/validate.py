"""Names the first offset, length or page that is out of range. This waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

from cute_fmha_prefill.forward.operation import Tensors
from cute_mla_decode.dense import operation as latent
from cute_mla_decode.sparse import operation as sparse


def _first(bad: Tensor) -> int | None:
    return int(bad.nonzero()[0]) if bad.any() else None


def _rooms(name: str, offsets: Tensor | None, owner: str, tokens: int) -> Any:
    if offsets is None:
        return tokens
    floor = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    if (i := _first((offsets < floor) | (offsets > tokens))) is not None:
        raise ValueError(
            f"{name}[{i}] must be from {int(floor[i])} to {owner}'s {tokens} tokens, "
            f"got {int(offsets[i])}"
        )
    return offsets.diff()


def _check_used(name: str, used: Tensor | None, capacity: Any) -> None:
    if used is not None and (i := _first(used > capacity)) is not None:
        limit = capacity if isinstance(capacity, int) else int(capacity[i])
        raise ValueError(
            f"{name}[{i}] must be at most the request's {limit} tokens, got {int(used[i])}"
        )


def check_values(t: Tensors) -> None:
    _check_used(
        "seqused_q", t.seqused_q, _rooms("cu_seqlens_q", t.cu_seqlens_q, "q", t.q.shape[-3])
    )
    if t.page_table is None:
        _check_used(
            "seqused_k", t.seqused_k, _rooms("cu_seqlens_k", t.cu_seqlens_k, "k", t.k.shape[-3])
        )
    else:
        _check_pages(t.page_table, t.k, "seqused_k", t.seqused_k, t.seqstart_k)


def check_latent_values(t: latent.Tensors) -> None:
    _rooms("cu_seqlens_q", t.cu_seqlens_q, "q", t.q.shape[0])
    if t.page_table is None:
        tokens = t.kv_cache.shape[t.cu_seqlens_k is None]
        _check_used(
            "seqlens", t.seqlens, _rooms("cu_seqlens_k", t.cu_seqlens_k, "kv_cache", tokens)
        )
    else:
        _check_pages(t.page_table, t.kv_cache, "seqlens", t.seqlens, None)


def check_sparse_values(t: sparse.Tensors) -> None:
    """An index that is out of range is no error: it is skipped."""
    _rooms("cu_seqlens_q", t.cu_seqlens_q, "q", t.q.shape[0])
    if t.page_table is not None:
        pages = t.kv if t.kv.dim() > 2 else t.kv[:, None]
        _check_pages(t.page_table, pages, "seqlens", t.seqlens, None)


def _check_pages(
    table: Tensor, cache: Tensor, name: str, used: Tensor, starts: Tensor | None
) -> None:
    width, (pages, size) = table.shape[1], cache.shape[:2]
    _check_used(name, used, min(width * size, torch.iinfo(torch.int32).max))
    firsts = torch.arange(width, device=table.device) * size
    followed = firsts < used[:, None]
    if starts is not None:
        followed &= firsts + size > starts[:, None]
    bad = followed & ((table < 0) | (table >= pages))
    if (i := _first(bad.flatten())) is not None:
        request, entry = divmod(i, width)
        raise ValueError(
            f"page_table[{request}, {entry}] must be from 0 to {pages - 1}, "
            f"got {int(table[request, entry])}"
        )
