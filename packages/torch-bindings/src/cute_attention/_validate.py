"""Names the first value on the device that a kernel would have to clamp. This waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

from cute_fmha_prefill.problem import Tensors
from cute_mla_decode import problem as latent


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


def _check_used(name: str, used: Tensor | None, room: Any) -> None:
    if used is not None and (i := _first(used > room)) is not None:
        limit = room if isinstance(room, int) else int(room[i])
        raise ValueError(
            f"{name}[{i}] must be at most the request's {limit} tokens, got {int(used[i])}"
        )


def check_values(tensors: Tensors) -> None:
    for side in ("q", "k"):
        offsets, used = f"cu_seqlens_{side}", f"seqused_{side}"
        room = _rooms(offsets, getattr(tensors, offsets), side, getattr(tensors, side).shape[-3])
        _check_used(used, getattr(tensors, used), room)


def check_latent_values(t: latent.Tensors) -> None:
    _rooms("cu_seqlens_q", t.cu_seqlens_q, "q", t.q.shape[0])
    tokens = t.kv_cache.shape[t.cu_seqlens_k is None]
    if t.page_table is None:
        _check_used(
            "seqlens", t.seqlens, _rooms("cu_seqlens_k", t.cu_seqlens_k, "kv_cache", tokens)
        )
        return
    width, pages = t.page_table.shape[1], len(t.kv_cache)
    _check_used("seqlens", t.seqlens, min(width * tokens, torch.iinfo(torch.int32).max))
    followed = torch.arange(width, device=t.q.device) * tokens < t.seqlens[:, None]
    bad = followed & ((t.page_table < 0) | (t.page_table >= pages))
    if (i := _first(bad.flatten())) is not None:
        request, entry = divmod(i, width)
        raise ValueError(
            f"page_table[{request}, {entry}] must be from 0 to {pages - 1}, "
            f"got {int(t.page_table[request, entry])}"
        )
