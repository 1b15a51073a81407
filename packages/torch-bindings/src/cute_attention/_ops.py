"""`torch.ops.cute_attention.attention`: what `torch.compile` and other tracers see."""

from typing import Any

from torch import Tensor

from cute_fmha_prefill.problem import OPTIONAL, Tensors

from . import _eager
from ._routes import new_lse, refuse_gradients, register, runs_kernel
from .reference._attention import attend

_ARGUMENTS = "".join(f"Tensor? {name}, " for name in OPTIONAL) + (
    "bool causal, SymInt? window_left, SymInt? window_right, float? scale, bool batch_invariant, "
    "bool return_lse"
)


def _run(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *others, causal, left, right, scale, batch_invariant, return_lse = rest
    tensors, options = (
        (q, k, v, out, None, *others),
        (causal, (left, right), scale, batch_invariant),
    )
    if runs_kernel("q", q):
        out, lse = _eager.attention(tensors, (*options, return_lse))
    else:
        out, lse = attend(Tensors(*tensors), *options)
    return out, lse if lse is not None and return_lse else new_lse(q, False)


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _run(q, k, v, None, *rest)


def _attention_out(*arguments: Any) -> Tensor:
    refuse_gradients("attention", Tensors._fields, (*arguments[:4], None, *arguments[4:]))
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
