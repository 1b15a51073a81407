"""The public `mla_decode`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cute_mla_decode
from cute_core.attention.variants import Variants
from cute_core.attention.variants.binding import PLAIN
from cute_core.operation import split_pair
from cute_core.runtime.hook import runs_host_tensors
from cute_mla_decode.dense import MLA_DECODE

from .._runtime.variants import bind_variant
from ..reference._latent import attend
from .op import Op

_OP = Op(MLA_DECODE, attend, cache="kv_cache", lengths="seqlens")


def mla_decode(
    q: Tensor | Sequence[Tensor],
    kv_cache: Tensor | Sequence[Tensor],
    page_table: Tensor | None = None,
    seqlens: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    kv_descale: Tensor | Sequence[Tensor] | None = None,
    kv_format: str | None = None,
    out_scale: float = 1.0,
    sink: Tensor | None = None,
    variant: Variants | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    validate: bool = False,
) -> Any:
    """Absorbed latent attention: all heads share keys, whose latent channels are also the values.

    CUDA tensors run kernels or raise; CPU tensors run `reference.mla_decode`.

    Args:
        q: `(batch, tokens, heads, width)`, or `(tokens, heads, width)` with `cu_seqlens_q`; or a
            (latent, rotary) pair. The widths are 512 + 64, 512 + 0 or 256 + 64. bf16, fp16 or e4m3.
        kv_cache: `(pages, page size, width)` with `page_table`; else `(batch, tokens, width)`, or
            `(tokens, width)` with `cu_seqlens_k`. It may have an axis of KV heads before the last,
            and be a pair. It has `q`'s dtype, or e4m3; or for a 16-bit `q`,
            any packed format that `append_mla_cache` writes.
        page_table: int32 `(batch, pages a request)`.
        seqlens: int32 `(batch,)`: how many keys each request has. Others may hold anything.
        causal: A query sees no later key. The last query sits at the last key.
        scale: Positive; `width ** -0.5` by default, which is not the scale of most models.
        cu_seqlens_q: int32 `(batch + 1,)`: where each request starts, then where the last ends.
        cu_seqlens_k: The same for an unpaged cache.
        q_descale: float32, one number or one for each request; it multiplies `q`.
        kv_descale: The same for the cache. For a 16-bit `q` over plain e4m3 rows, it may also be a
            (latent, rotary) pair, with one element each.
        kv_format: The name of the cache's format, if it is 528 or 288 wide or plain e4m3 in uint8.
        out_scale: Multiplies the output.
        sink: `(heads,)`: a logit that joins each row's softmax denominator.
        variant: A `Variant`, or a list of them. Its output hook comes after `out_scale`.
        batch_invariant: A token has the same bits decoded, verified or prefilled, in any batch.
        return_lse: Also return the natural log of each row's softmax denominator.
        out: Written in place and returned. It must not overlap an input.
        workspace: uint8 of `mla_workspace_bytes`, in place of a temporary allocation.
        validate: Raise for an offset, length or page that is out of range. This waits for the GPU.

    Returns:
        The output, shaped like `q` without its rotary channels, in its dtype or bf16 for e4m3; with
        `return_lse`, a pair of that and the float32 LSE. Rows that see no key get zeros and an LSE
        of `-inf`, or of their sink.
    """
    q, q_rotary = (q, None) if type(q) is Tensor else split_pair("q", q)
    kv, kv_rotary = (
        (kv_cache, None) if type(kv_cache) is Tensor else split_pair("kv_cache", kv_cache)
    )
    descale, rotary_descale = (
        (None, None) if kv_descale is None else split_pair("kv_descale", kv_descale)
    )
    bound, sink = (PLAIN, sink) if variant is None else bind_variant(variant, q, sink)
    call = _OP.with_options(
        kv_format=kv_format,
        causal=causal,
        scale=scale,
        out_scale=out_scale,
        batch_invariant=batch_invariant,
        return_lse=return_lse,
        variant=bound,
        validate=validate,
    )
    results = call(
        q=q,
        q_rotary=q_rotary,
        kv_cache=kv,
        kv_rotary=kv_rotary,
        page_table=page_table,
        seqlens=seqlens,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        q_descale=q_descale,
        kv_descale=descale,
        rotary_descale=rotary_descale,
        sink=sink,
        out=out,
        workspace=workspace,
    )
    return (results["out"], results["lse"]) if return_lse else results["out"]


def mla_workspace_bytes(
    *,
    batch: int,
    heads: int,
    batch_invariant: bool = False,
    device: torch.device | str | int = "cuda",
) -> int:
    """The most workspace that `mla_decode` needs for these heads and up to this batch.

    Pass the calls' own `batch_invariant`. The size never depends on lengths, and without that flag
    on nothing but the GPU.
    """
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type != "cuda" and not runs_host_tensors():
        return 0  # the reference needs none
    current = place.index is None and place.type == "cuda" and torch.cuda.is_available()
    ordinal = torch.cuda.current_device() if current else place.index or 0
    return cute_mla_decode.workspace_bytes(
        batch=batch, heads=heads, batch_invariant=batch_invariant, device=ordinal
    )
