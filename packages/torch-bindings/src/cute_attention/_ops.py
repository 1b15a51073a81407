"""`torch.ops.cute_attention.attention`: what `torch.compile` and other tracers see."""

from typing import Any

from torch import Tensor

from cute_fmha_prefill.problem import Tensors

from . import _eager, reference
from ._routes import new_lse, refuse_gradients, register, runs_kernel

_ARGUMENTS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_q, Tensor? seqused_k, "
    "bool causal, SymInt? window_left, SymInt? window_right, float? scale, bool return_lse"
)


def _run(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *lengths, causal, left, right, scale, return_lse = rest
    if runs_kernel("q", q):
        tensors = (q, k, v, out, None, *lengths)
        out, lse = _eager.attention(tensors, causal, (left, right), scale, return_lse)
    else:
        names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
        options: dict[str, Any] = dict(
            zip(names, lengths, strict=True), window=(left, right), scale=scale
        )
        out, lse = reference.attention(q, k, v, causal=causal, return_lse=True, out=out, **options)
    return out, lse if lse is not None and return_lse else new_lse(q, False)


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _run(q, k, v, None, *rest)


def _attention_out(*arguments: Any) -> Tensor:
    refuse_gradients("attention", Tensors._fields, arguments[:4])
    return _run(*arguments)[1]


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), new_lse(q, rest[-1])


def _fake_out(q: Tensor, *rest: Any) -> Tensor:
    return new_lse(q, rest[-1])


_INPUTS = "Tensor q, Tensor k, Tensor v"
register("attention", f"({_INPUTS}, {_ARGUMENTS}) -> (Tensor, Tensor)", _attention, _fake)
register(
    "attention_out",
    f"({_INPUTS}, Tensor(a!) out, {_ARGUMENTS}) -> Tensor",
    _attention_out,
    _fake_out,
)
