"""`flash_attn.cute` of flash-attn-4 4.0.0b43.

Attention returns `(out, lse)`, where the LSE is None unless it is asked for or an input needs a
gradient. It is `(batch, heads, tokens)` or `(heads, tokens)`, but has the heads last for latent
attention. It is in natural logs, includes the sink, and is `-inf` without keys or a sink.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.mods import Mod
from ._arguments import Hint, excludes, needs
from ._combine import combine
from ._fa4_blocks import BlockSparseTensorsTorch, block_mask_of
from ._fa4_mods import bind_fa4_mods
from ._flash import Window, attend, with_offsets

__all__ = [
    "BlockSparseTensorsTorch",
    "TensorwiseScales",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
]


class TensorwiseScales(NamedTuple):
    """The descales of FP8 inputs: float32 `(batch, KV heads)`, or None for 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def _attend(
    q: Any,
    k: Any,
    v: Tensor,
    qv: Tensor | None,
    sink: Tensor | None,
    scales: Any,
    return_lse: bool,
    *,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    blocks: Any = None,
    most_queries: int | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if score_mod is not None or mask_mod is not None or blocks is not None:
        excludes("with score_mod, mask_mod or block_sparse_tensors", qv=qv)
        needs("with score_mod, mask_mod or block_sparse_tensors", q=q)
        lengths = {x: options.get(x) for x in ("cu_seqlens_k", "seqused_k", "page_table")}
        bind = partial(
            bind_fa4_mods, v, aux_tensors=aux_tensors, aux_scalars=aux_scalars,
            cu_seqlens_q=options.get("cu_seqlens_q"), cu_seqlens_k=lengths["cu_seqlens_k"],
        )  # fmt: skip
        everywhere = mask_mod if blocks is None else None
        options["mods"] = bind(score_mod=score_mod, mask_mod=everywhere, softcap=options["softcap"])
        if blocks is not None:
            predicate = bind(score_mod=None, mask_mod=mask_mod, softcap=0.0)
            most = q.shape[-3] if most_queries is None else int(most_queries)
            options["block_mask"] = block_mask_of(
                blocks, predicate, most_queries=most, k=v, lengths=lengths
            )
        if mask_mod is not None:  # as in the peer, it is the whole mask
            options |= {"causal": False, "window": None}
    options["window"] = with_offsets(options["window"], options["causal"], takes_minus_one=True)
    if scales is not None:
        if getattr(scales, "_fields", None) != TensorwiseScales._fields:  # the peer's class will do
            got = type(scales).__name__
            raise NotImplementedError(f"scales must be TensorwiseScales or None, got {got}")
        options["descales"] = tuple(scales)
    for x in (q, k, v, qv, sink):
        return_lse = return_lse or (x is not None and x.requires_grad)
    heads_last = qv is not None
    if q is None or (k is v and v.shape[-1] == 512):  # latent attention with no rotary part
        q, k, qv, heads_last = q if qv is None else qv, v, None, True
        needs("without qv", q=q)
        if scales is not None:
            options["descales"] = scales.q, scales.v, scales.v
        if options["indices"] is not None and q is not None:
            q, k, qv = q[..., :0], v[..., :0], q
    return attend(
        q, k, v, qv=qv, sink=sink, return_lse=return_lse, heads_last=heads_last, **options
    )


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: Hint = 1,
    pack_gqa: Hint = None,
    deterministic: bool = False,
    score_mod: Mod | None = None,
    score_mod_bwd: Hint = None,
    mask_mod: Mod | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    block_sparse_tensors: BlockSparseTensorsTorch | None = None,
    block_sparse_tensors_bwd: Hint = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: Hint = False,
    gather_bwd_token_chunk: Hint = None,
    config: Hint = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For `(batch, tokens, heads, dim)`. `gather_kv_indices` are positions in the request."""
    return _attend(
        q, k, v, qv, learnable_sink, scales, return_lse, indices=gather_kv_indices,
        scale=softmax_scale, causal=causal, window=window_size, softcap=softcap,
        deterministic=deterministic, score_mod=score_mod, mask_mod=mask_mod,
        aux_tensors=aux_tensors, aux_scalars=aux_scalars, blocks=block_sparse_tensors,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: Hint = None,
    min_seqlen_k: Hint = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: Hint = 1,
    pack_gqa: Hint = None,
    deterministic: bool = False,
    score_mod: Mod | None = None,
    score_mod_bwd: Hint = None,
    mask_mod: Mod | None = None,
    block_sparse_tensors: BlockSparseTensorsTorch | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    return_lse: bool = False,
    scheduler_metadata: Hint = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: Hint = False,
    gather_bwd_recompute_p: Hint = False,
    gather_bwd_token_chunk: Hint = None,
    config: Hint = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For ragged or paged inputs too. Any `seqlen_k_per_split` makes the call batch-invariant."""
    if page_table is not None and seqused_k is None:
        seqused_k = page_table.new_full(page_table.shape[:1], page_table.shape[-1] * v.shape[1])
    return _attend(
        q, k, v, qv, learnable_sink, scales, return_lse, indices=gather_kv_indices,
        scale=softmax_scale, causal=causal, window=window_size, softcap=softcap,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q,
        seqused_k=seqused_k, page_table=page_table, deterministic=deterministic,
        batch_invariant=seqlen_k_per_split is not None, score_mod=score_mod, mask_mod=mask_mod,
        aux_tensors=aux_tensors, aux_scalars=aux_scalars, blocks=block_sparse_tensors,
        most_queries=max_seqlen_q,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Hint = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Merges KV splits, on the first axis. Both LSEs have the heads last.

    Every row is merged, so the lengths may not come with an `out` whose other rows should stay.
    """
    if out is not None:
        excludes("with out", cu_seqlens=cu_seqlens, seqused=seqused)
    merged, lse = combine(out_partial, lse_partial, out, out_dtype)
    return merged, lse if return_lse else None


def get_scheduler_metadata(
    max_seqlen_q: Hint,
    max_seqlen_k: Hint,
    nheads: Hint,
    nheads_kv: Hint,
    headdim: Hint,
    num_splits: Hint,
    headdim_v: Hint = None,
    pack_gqa: Hint = None,
    causal: Hint = False,
    window_size_left: Hint = None,
    window_size_right: Hint = None,
    seqlen_k_new: Hint = 0,
    cu_seqlens_q: Hint = None,
    cu_seqlens_k: Hint = None,
    cu_seqlens_k_new: Hint = None,
    seqused_q: Hint = None,
    seqused_k: Hint = None,
    leftpad_k: Hint = None,
    seqlen_k_per_split: Hint = None,
    _arch: Hint = None,
    *,
    dtype: Hint = torch.bfloat16,
) -> None:
    """None, which is what `scheduler_metadata` is by default: our kernels schedule themselves."""
