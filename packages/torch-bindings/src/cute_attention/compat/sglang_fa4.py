"""SGLang 1.0.1's `sglang.kernels.ops.attention.flash_attention_v4`.

Its arguments come in another order than those of `compat.sglang`. The LSE is `(heads, tokens)`, but
`(tokens, heads)` with `qv`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._arguments import Hint, Refused, refuse
from ._flash import Window, attend, with_offsets
from ._images import ImageMaskMod, image_options
from ._kvcache import attend_to_cache
from ._support import unsupported_reason

__all__ = [
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "is_flash_attention_v4_available",
    "make_image_mask_mod",
]


def is_flash_attention_v4_available() -> bool:
    return unsupported_reason() is None


def make_image_mask_mod(window_left: int = -1) -> ImageMaskMod:
    """The one `mask_mod` that these functions take. `aux_tensors` are `[ranges, cu_seqlens_q]`."""
    return ImageMaskMod(window_left)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    qv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: Hint = None,
    max_seqlen_k: Hint = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    window_size: Window = (-1, -1),
    learnable_sink: Tensor | None = None,
    sinks: Tensor | None = None,
    num_splits: Hint = 1,
    pack_gqa: Hint = None,
    score_mod: Refused = None,
    aux_tensors: Sequence[Tensor] | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sfq: Refused = None,
    sfk: Refused = None,
    sfv: Refused = None,
    rel_bias: Refused = None,
    rel_bias_prep_cache: Hint = None,
    return_softmax_lse: bool = False,
    mask_mod: ImageMaskMod | None = None,
    out: Tensor | None = None,
    rel_bias_presheared: Hint = False,
    **_: Hint,
) -> Any:
    """`sinks` is another name for `learnable_sink`. Like the peer, it drops unknown keywords."""
    refuse(score_mod=score_mod, sfq=sfq, sfk=sfk, sfv=sfv, rel_bias=rel_bias)
    window_size = with_offsets(window_size, causal)
    result = attend(
        q, k, v, qv=qv, scale=softmax_scale, causal=causal, softcap=softcap,
        descales=(q_descale, k_descale, v_descale), cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k, page_table=page_table,
        sink=sinks if learnable_sink is None else learnable_sink, out=out,
        return_lse=return_softmax_lse, heads_last=qv is not None,
        **image_options(mask_mod, aux_tensors, window_size),
    )  # fmt: skip
    return result if return_softmax_lse else result[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Refused = None,
    v: Refused = None,
    qv: Tensor | None = None,
    rotary_cos: Refused = None,
    rotary_sin: Refused = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Refused = None,
    cache_leftpad: Refused = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Hint = None,
    max_seqlen_q: Hint = None,
    rotary_seqlens: Refused = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: Refused = None,
    softcap: float = 0.0,
    rotary_interleaved: Hint = True,
    scheduler_metadata: Hint = None,
    num_splits: int = 0,
    pack_gqa: Hint = None,
    sm_margin: Hint = 0,
    sinks: Tensor | None = None,
    score_mod: Refused = None,
    aux_tensors: Sequence[Tensor] | None = None,
    sfq: Refused = None,
    sfk: Refused = None,
    sfv: Refused = None,
    rel_bias: Refused = None,
    rel_bias_prep_cache: Hint = None,
    return_softmax_lse: bool = False,
    mask_mod: ImageMaskMod | None = None,
    out: Tensor | None = None,
    rel_bias_presheared: Hint = False,
    **_: Hint,
) -> Any:
    """It appends nothing, as the peer does not. `num_splits=1` makes the call batch-invariant."""
    refuse(
        k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        attention_chunk=attention_chunk, score_mod=score_mod, sfq=sfq, sfk=sfk, sfv=sfv,
        rel_bias=rel_bias,
    )  # fmt: skip
    window_size = with_offsets(window_size, causal)
    result = attend_to_cache(
        q, (k_cache, v_cache), (None, None), new_offsets=None, lengths=cache_seqlens, rows=None,
        table=page_table, qv=qv, scale=softmax_scale, causal=causal,
        softcap=softcap, cu_seqlens_q=cu_seqlens_q, descales=(q_descale, k_descale, v_descale),
        sink=sinks, out=out, batch_invariant=num_splits == 1, return_lse=return_softmax_lse,
        heads_last=qv is not None,
        **image_options(mask_mod, aux_tensors, window_size),
    )  # fmt: skip
    return result if return_softmax_lse else result[0]
