"""SGLang 1.0.1's forks of FlashAttention and FlashMLA, from `sglang.kernels.ops.attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import LOG2_E, Hint, Refused, excludes, needs, refuse, require
from ._flash import Window, attend, unused_schedule, with_offsets
from ._flash_mla import FlashMLASchedMeta, decode, format_by_width, sparse_prefill, unused_plan
from ._images import ImageMaskMod, image_options
from ._kvcache import attend_to_cache
from ._rotary import rotary_of

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "get_scheduler_metadata",
    "supports_native_heads",
]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: Hint = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Hint = None,
    num_splits: int = 0,
    pack_gqa: Hint = None,
    only_qv: bool = False,
    sm_margin: Hint = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Refused = None,
    aux_tensors: Sequence[Tensor] | None = None,
    sfq: Refused = None,
    sfk: Refused = None,
    sfv: Refused = None,
    rel_bias: Refused = None,
    rel_bias_prep_cache: Hint = None,
    ver: int = 3,
    out: Tensor | None = None,
    max_seqlen_k: Hint = None,
    mask_mod: ImageMaskMod | None = None,
    rel_bias_presheared: Hint = False,
) -> Any:
    """As `compat.flash_attn_3`'s. With `qv` and `ver=4`, the LSE has the heads last."""
    refuse(score_mod=score_mod, sfq=sfq, sfk=sfk, sfv=sfv, rel_bias=rel_bias)
    if only_qv:  # latent attention without a rotary part
        needs("with only_qv", qv=qv)
        excludes("with only_qv", k=k, v=v, rotary_cos=rotary_cos)
        assert qv is not None
        q, k_cache, k_descale = qv[..., :0], v_cache[..., :0], v_descale
    if ver == 4:
        window_size = with_offsets(window_size, causal)
    result = attend_to_cache(
        q, (k_cache, v_cache), (k, v), new_offsets=cu_seqlens_k_new, lengths=cache_seqlens,
        rows=cache_batch_idx, table=page_table, qv=qv, scale=softmax_scale, causal=causal,
        chunk=attention_chunk, softcap=softcap, cu_seqlens_q=cu_seqlens_q,
        descales=(q_descale, k_descale, v_descale), seqstart_k=cache_leftpad,
        rotary=rotary_of(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        sink=sinks, out=out, batch_invariant=num_splits == 1,
        return_lse=return_softmax_lse, heads_last=qv is not None and ver == 4,
        **image_options(mask_mod, aux_tensors, window_size),
    )  # fmt: skip
    return result if return_softmax_lse else result[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Hint = None,
    max_seqlen_k: Hint = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: Hint = 1,
    pack_gqa: Hint = None,
    only_qv: Refused = False,
    sm_margin: Hint = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Refused = None,
    aux_tensors: Sequence[Tensor] | None = None,
    sfq: Refused = None,
    sfk: Refused = None,
    sfv: Refused = None,
    rel_bias: Refused = None,
    rel_bias_prep_cache: Hint = None,
    ver: int = 3,
    out: Tensor | None = None,
    mask_mod: ImageMaskMod | None = None,
) -> Any:
    """The LSE is `(heads, tokens)`, but `(tokens, heads)` with `qv` and `ver=4`."""
    refuse(
        only_qv=only_qv, score_mod=score_mod, sfq=sfq, sfk=sfk, sfv=sfv, rel_bias=rel_bias,
    )  # fmt: skip
    if ver == 4:
        window_size = with_offsets(window_size, causal)
    result = attend(
        q, k, v, qv=qv, scale=softmax_scale, causal=causal,
        chunk=attention_chunk, softcap=softcap, descales=(q_descale, k_descale, v_descale),
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q,
        seqused_k=seqused_k, page_table=page_table, sink=sinks, out=out,
        return_lse=return_softmax_lse, heads_last=qv is not None and ver == 4,
        **image_options(mask_mod, aux_tensors, window_size),
    )  # fmt: skip
    return result if return_softmax_lse else result[0]


def get_scheduler_metadata(
    batch_size: Hint,
    max_seqlen_q: Hint,
    max_seqlen_k: Hint,
    num_heads: Hint,
    num_heads_k: Hint,
    headdim: Hint,
    cache_seqlens: Tensor,
    qkv_dtype: Hint = torch.bfloat16,
    headdim_v: Hint = None,
    cu_seqlens_q: Hint = None,
    cu_seqlens_k: Hint = None,
    cu_seqlens_k_new: Hint = None,
    seqused_q: Hint = None,
    leftpad_k: Hint = None,
    page_size: Hint = None,
    max_seqlen_k_new: Hint = 0,
    causal: Hint = False,
    window_size: Hint = (-1, -1),
    attention_chunk: Hint = 0,
    has_softcap: Hint = False,
    num_splits: Hint = 0,
    pack_gqa: Hint = None,
    sm_margin: Hint = 0,
) -> Tensor:
    """An int32 tensor that nothing reads: our kernels schedule themselves."""
    return unused_schedule(cache_seqlens)


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: Hint = None,
    num_heads_k: Hint = None,
    num_heads_q: Hint = None,
    is_fp8_kvcache: Hint = False,
    topk: Hint = None,
) -> tuple[Tensor, Tensor] | tuple[FlashMLASchedMeta, None]:
    """Given lengths, int32 tensors of `(1, 8)` and `(batch + 1,)`. Nothing reads either form."""
    return (FlashMLASchedMeta(), None) if cache_seqlens is None else unused_plan(cache_seqlens)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: Refused,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Hint = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    is_fp8_kvcache: Hint = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: Refused = None,
    *,
    use_legacy: bool = True,
    heads_per_group: Refused = 0,
) -> tuple[Tensor, Tensor]:
    """As `compat.flash_mla`'s, with descales for an e4m3 query.

    With `use_legacy`, the scales of DeepSeek-V4.1's caches lie apart from their keys.
    """
    require("head_dim_v", head_dim_v, 512)
    require("kv_format", kv_format, None, "V32", "V32_NO_ROPE")
    refuse(heads_per_group=heads_per_group)
    name = None
    if kv_format and k_cache.shape[-1:] != q.shape[-1:]:  # SGLang also names one for plain rows
        name = kv_format.lower()
    elif format_by_width(k_cache):  # the older form of the plan predates V4.1
        v41 = "v41_apart" if use_legacy else "v41"
        name = "v32_no_rope" if isinstance(tile_scheduler_metadata, Tensor) else v41
    return decode(
        q, k_cache, block_table, cache_seqlens, scale=softmax_scale, causal=causal,
        indices=indices, topk_length=topk_length, sink=attn_sink, descales=(descale_q, descale_k),
        extra_cache=extra_k_cache, extra_indices=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length, kv_format=name,
    )  # fmt: skip


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: Refused = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `compat.flash_mla`'s, but with `use_legacy` the largest score and LSE are in base 2."""
    require("d_v", d_v, 512)
    out, largest, lse = sparse_prefill(q, kv, indices, sm_scale, attn_sink, topk_length)
    return (out, largest.mul_(LOG2_E), lse.mul_(LOG2_E)) if use_legacy else (out, largest, lse)


def supports_native_heads() -> bool:
    """False. Any number of heads works here, but True would also promise `heads_per_group`."""
    return False
