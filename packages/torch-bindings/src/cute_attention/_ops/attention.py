"""The public `attention`."""

from typing import Any, Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from cute_core.attention.variants import Variants
from cute_core.attention.variants.binding import PLAIN
from cute_core.operation.arguments import Window
from cute_core.runtime.checks import check_flag
from cute_fmha_prefill.forward import ATTENTION

from .._runtime.block_masks import bind_block_mask
from .._runtime.variants import bind_variant
from ..reference._attention import attend
from .autograd import AttentionOp

_OP = AttentionOp(ATTENTION, attend)


class _Options(TypedDict, total=False):
    causal: bool
    window: Window | None
    scale: float | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_q: Tensor | None
    seqused_k: Tensor | None
    seqstart_k: Tensor | None
    page_table: Tensor | None
    sink: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    variant: Variants | None
    block_mask: Any
    batch_invariant: bool
    deterministic: bool
    out: Tensor | None
    validate: bool


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    seqstart_k: Tensor | None = None,
    page_table: Tensor | None = None,
    sink: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    variant: Variants | None = None,
    block_mask: Any = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    validate: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each request and head.

    CUDA tensors run a kernel or raise; CPU tensors run `reference.attention`. `q`, `k`, `v`,
    `sink` and a variant's tensors get gradients, through the output and the LSE, except with pages,
    FP8 or `out`.

    Args:
        q: `(batch, tokens, heads, dim)`, or `(tokens, heads, dim)` with `cu_seqlens_q`.
            bf16, fp16 or FP8.
        k: Likewise, with `cu_seqlens_k`; or `(pages, page size, heads, dim)` with `page_table`.
            Its number of heads divides that of `q`. It has `q`'s dtype, or is FP8 (or uint8).
        v: Like `k`; its head dim may differ.
        causal: A query sees no later key. The last query sits at the last key.
        window: `(left, right)`: how many keys a query sees before and after its own position, with
            None for no bound.
        scale: Positive; `dim ** -0.5` by default.
        cu_seqlens_q: int32 `(batch + 1,)`: where each request starts, then where the last ends.
        cu_seqlens_k: The same for `k` and `v`.
        seqused_q: int32 `(batch,)`: how many of a request's queries are in use.
        seqused_k: The same for keys. Those not in use may hold anything.
        seqstart_k: int32 `(batch,)`: how many of those keys, at the start, are padding.
        page_table: int32 `(batch, pages a request)`; it needs `seqused_k`.
        sink: `(heads,)`: a logit that joins each row's softmax denominator.
        q_descale: For FP8 keys: float32, one number or `(batch, KV heads)`; it multiplies `q`.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        variant: A `Variant`, such as `SoftCap(50)`, or a list of them.
        block_mask: A `BlockMask`, ours or FlexAttention's. Blocks that it hides are never loaded.
        batch_invariant: A token has the same bits decoded, verified or prefilled, in any batch.
        deterministic: The backward pass gives the same bits on every run, as the forward pass
            always does. `torch.use_deterministic_algorithms(True)` has the same effect.
        return_lse: Also return the natural log of each row's softmax denominator.
        out: Written in place and returned. It must not overlap k or v, nor q unless it is q.
        validate: Raise for an offset, length or page that is out of range, which otherwise makes
            its request NaN. This waits for the GPU.

    Returns:
        The output, shaped like `q` with `v`'s head dim, in `q`'s dtype or bf16 for FP8; with
        `return_lse`, a pair of that and the float32 LSE, which has no last axis. Rows that see no
        key, or are not in use, get zeros and an LSE of `-inf`, or of their sink if they are in use.
    """
    bound, sink = (PLAIN, sink) if variant is None else bind_variant(variant, q, sink)
    with_options = _OP.with_options
    if block_mask is not None:
        lists, bound = bind_block_mask(block_mask, bound, q, k, v, sink, cu_seqlens_q, page_table)
        with_options = _OP.with_options_and(lists)
    if deterministic is not False:  # a traced call would leave this to the dispatcher
        check_flag("deterministic", deterministic)
    call = with_options(
        causal=causal,
        window=tuple(window) if type(window) is list else window,
        scale=scale,
        batch_invariant=batch_invariant,
        return_lse=return_lse,
        deterministic=deterministic,
        variant=bound,
        validate=validate,
    )
    results = call(
        q=q,
        k=k,
        v=v,
        out=out,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        seqstart_k=seqstart_k,
        page_table=page_table,
        sink=sink,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    return (results["out"], results["lse"]) if return_lse else results["out"]
