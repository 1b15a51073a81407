"""The public `attention`: chooses between the kernel, the registered op and the reference."""

from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from cute_core.mask import UNBOUNDED
from cute_fmha_prefill.problem import Tensors, Window

from . import _eager, _ops, reference  # noqa: F401 (importing `_ops` registers them)
from ._arguments import describe
from ._routes import is_traced, refuse_gradients, runs_kernel
from ._validate import check_values


class _Options(TypedDict, total=False):
    causal: bool
    window: Window | None
    scale: float | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_q: Tensor | None
    seqused_k: Tensor | None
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
    return_lse: bool = False,
    out: Tensor | None = None,
    validate: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each request and head.

    CUDA tensors run a kernel or raise; CPU tensors run `reference.attention`.

    Args:
        q: `(batch, tokens, heads, dim)`, or `(tokens, heads, dim)` with `cu_seqlens_q`.
        k: Likewise, with `cu_seqlens_k`; its number of heads divides that of `q`.
        v: Like `k`; its head dim may differ.
        causal: A query sees no later key. The last query sits at the last key.
        window: `(left, right)`: how many keys a query sees before and after its own position, with
            None for no bound.
        scale: Positive; `dim ** -0.5` by default.
        cu_seqlens_q: int32 `(batch + 1,)`: where each request starts, then where the last ends.
        cu_seqlens_k: The same for `k` and `v`.
        seqused_q: int32 `(batch,)`: how many of a request's queries are in use.
        seqused_k: The same for keys. Those not in use may hold anything.
        return_lse: Also return the natural log of each row's softmax denominator.
        out: Written in place and returned. It must not overlap k or v, nor q unless it is q.
        validate: Raise for an offset or length that is out of range, in place of clamping it.
            This waits for the GPU.

    Returns:
        The output, shaped like `q` with `v`'s head dim; with `return_lse`, a pair of that and the
        float32 LSE, which has no last axis. Rows that see no key, or are not in use, get zeros and
        an LSE of `-inf`.
    """
    tensors = (q, k, v, out, None, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    compiling = torch.compiler.is_compiling()
    if validate or (not compiling and getattr(q, "is_meta", False)):
        describe(Tensors(*tensors), causal, window, scale)
    if validate:
        check_values(Tensors(*tensors))
    if compiling or is_traced(q, k, v):
        refuse_gradients("attention", Tensors._fields, tensors)
        result, lse = _through_op(tensors, causal, window, scale, return_lse)
    elif runs_kernel("q", q):
        refuse_gradients("attention", Tensors._fields, tensors)
        window = tuple(window) if type(window) is list else window
        result, lse = _eager.attention(tensors, causal, window, scale, return_lse)
    else:
        options: dict[str, Any] = dict(zip(Tensors._fields[5:], tensors[5:], strict=False))
        options |= {"causal": causal, "window": window, "scale": scale, "out": out}
        return reference.attention(q, k, v, return_lse=return_lse, **options)
    return (result, lse) if return_lse else result


def _through_op(
    tensors: tuple[Any, ...], causal: bool, window: Window | None, scale: float | None, lse: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, out, _, *lengths = tensors
    left, right = (b if b is None else min(b, UNBOUNDED) for b in window or (None, None))
    rest = (*lengths, causal, left, right, scale, lse)
    if out is None:
        return torch.ops.cute_attention.attention(q, k, v, *rest)
    return out, torch.ops.cute_attention.attention_out(q, k, v, out, *rest)
