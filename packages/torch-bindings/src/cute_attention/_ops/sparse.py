"""The public `sparse_mla`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from cute_core.operation import split_pair
from cute_mla_decode.sparse import SPARSE_MLA

from ..reference._sparse import attend, wanted
from .op import Op

_OP = Op(SPARSE_MLA, attend, cache="kv", lengths="seqlens")


def sparse_mla(
    q: Tensor | Sequence[Tensor],
    kv: Tensor | Sequence[Tensor],
    indices: Tensor,
    *,
    topk_length: Tensor | None = None,
    page_table: Tensor | None = None,
    seqlens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    q_descale: Tensor | None = None,
    kv_descale: Tensor | Sequence[Tensor] | None = None,
    kv_format: str | None = None,
    causal: bool = False,
    scale: float | None = None,
    out_scale: float = 1.0,
    sink: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_max_score: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    validate: bool = False,
) -> Any:
    """Absorbed latent attention in which each token sees only the keys that `indices` lists.

    CUDA tensors run kernels or raise; CPU tensors run `reference.sparse_mla`.

    Args:
        q: `(batch, tokens, heads, width)` or `(tokens, heads, width)`; or a (latent, rotary) pair.
            The widths are 512 + 64, 512 + 0 or 256 + 64. bf16, fp16 or e4m3.
        kv: `(slots, width)` or `(pages, page size, width)`, with a head axis of size 1 before the
            last if you like. Either as wide as `q`, or a pair, in its dtype or e4m3; or for a
            16-bit `q`, any packed format that `append_mla_cache` writes.
        indices: int32 `(batch, tokens, k)` or `(tokens, k)`, in any order: slots, or with
            `page_table`, positions in the request. Those out of range are skipped, but
            `MISSING_INDEX` makes the token NaN.
        topk_length: int32, for each token or, with a batch axis, each request: how many of its
            indices are followed.
        page_table: int32 `(batch, pages a request)`.
        seqlens: int32 `(batch,)`: how many keys each request has. It goes with `page_table`.
        cu_seqlens_q: int32 `(batch + 1,)`: where each request starts on the only token axis, then
            where the last ends. Such a `q` needs it with `page_table`.
        extra_kv: A second cache, whose keys join the same softmax. It has pages of any size,
            and `kv`'s format or, beside one of V4.1's, the FP4 one of the same layout.
        extra_indices: Like `indices`, with any `k`; they are always slots of `extra_kv`.
        extra_topk_length: Like `topk_length`, for `extra_indices`.
        q_descale: With plain e4m3 rows: float32 with one element, which multiplies `q`.
        kv_descale: The same for both caches. For a 16-bit `q`, it may be a (latent, rotary) pair.
        kv_format: The name of `kv`'s format, if it is 528 or 288 wide or plain e4m3 in uint8.
        causal: Skip positions after the token's own. The last token sits at the last key.
        scale: Positive; `width ** -0.5` by default, which is not the scale of most models.
        out_scale: Multiplies the output.
        sink: `(heads,)`: a logit that joins each row's softmax denominator.
        batch_invariant: A token's bits do not depend on the rest of the batch.
        return_lse: Also return the natural log of each row's softmax denominator.
        return_max_score: Also return each row's largest scaled score, the sink aside.
        out: Written in place and returned. It must not overlap an input.
        workspace: uint8 of `mla_workspace_bytes`, in place of a temporary allocation.
        validate: Raise for an offset, length or page that is out of range. This waits for the GPU.

    Returns:
        The output, shaped like `q` without its rotary channels, in its dtype or bf16 for e4m3; or a
        tuple of it, the LSE and the largest scores, as far as they were asked for. Both are
        float32. Rows that see no key get zeros, a largest score of `-inf`, and an LSE of `-inf` or
        of their sink.
    """
    q, q_rotary = (q, None) if type(q) is Tensor else split_pair("q", q)
    kv, kv_rotary = (kv, None) if type(kv) is Tensor else split_pair("kv", kv)
    descale, rotary_descale = (
        (None, None) if kv_descale is None else split_pair("kv_descale", kv_descale)
    )
    call = _OP.with_options(
        kv_format=kv_format,
        causal=causal,
        scale=scale,
        out_scale=out_scale,
        batch_invariant=batch_invariant,
        return_lse=return_lse,
        return_max_score=return_max_score,
        validate=validate,
    )
    if extra_kv is not None or extra_indices is not None or extra_topk_length is not None:
        call = partial(  # apart, as more than 15 keywords are slow
            call,
            extra_kv=extra_kv,
            extra_indices=extra_indices,
            extra_topk_length=extra_topk_length,
        )
    results = call(
        q=q,
        q_rotary=q_rotary,
        kv=kv,
        kv_rotary=kv_rotary,
        indices=indices,
        topk_length=topk_length,
        page_table=page_table,
        seqlens=seqlens,
        cu_seqlens_q=cu_seqlens_q,
        q_descale=q_descale,
        kv_descale=descale,
        rotary_descale=rotary_descale,
        sink=sink,
        out=out,
        workspace=workspace,
    )
    return wanted(results, return_lse, return_max_score)
