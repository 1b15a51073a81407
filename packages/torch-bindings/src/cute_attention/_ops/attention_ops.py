"""`torch.ops.cute_attention.attention`: what `torch.compile` and other tracers see."""

from typing import Any

import torch
from torch import Tensor

from cute_core.attention.variants.arguments import check_lse
from cute_fmha_prefill.forward.operation import OPTIONAL, Tensors

from .._runtime.routes import (
    VARIANT_SCHEMA,
    from_op,
    new_lse,
    refuse_gradients,
    register,
    runs_kernel,
)
from ..reference._attention import attend, result_dtype
from . import autograd as _autograd
from . import eager as _eager

_ARGUMENTS = "".join(f"Tensor? {name}, " for name in OPTIONAL) + (
    "bool causal, SymInt? window_left, SymInt? window_right, float? scale, bool batch_invariant, "
    f"{VARIANT_SCHEMA}, bool return_lse"
)
#: Of those. `attention` has two more, for its backward pass, which the dispatcher may leave out.
_COUNT = _ARGUMENTS.count(",") + 1


def _run(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *rest: Any, paired_lse: bool = False
) -> tuple[Tensor, Tensor]:
    *others, causal, left, right, scale, batch_invariant = rest[:-5]
    variant, return_lse = from_op(*rest[-5:-1]), rest[-1]
    tensors, options = (
        (q, k, v, out, None, *others),
        (causal, (left, right), scale, batch_invariant),
    )
    if runs_kernel("q", q):
        wanted = _eager.PAIRED if return_lse and paired_lse else return_lse
        out, lse = _eager.attention.run(tensors, (*options, wanted), variant)
    else:
        check_lse(variant, return_lse)
        out, lse = attend(Tensors(*tensors), *options, variant)
        lse = torch.stack([lse, torch.zeros_like(lse)], dim=-1) if paired_lse else lse
    return out, lse if lse is not None and return_lse else new_lse(q, False)


def _pairs_lse(rest: tuple[Any, ...]) -> bool:
    return rest[_COUNT + 1 :] == (True,)


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _run(q, k, v, None, *rest[:_COUNT], paired_lse=_pairs_lse(rest))


def _attention_out(*arguments: Any) -> Tensor:
    tensors, variant = (*arguments[:4], None, *arguments[4:]), from_op(*arguments[-5:-1])
    refuse_gradients("attention with out", Tensors._fields, tensors, variant)
    return _run(*arguments)[1]


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=result_dtype(q.dtype))
    lse = new_lse(q, return_lse := rest[_COUNT - 1])
    return out, lse.new_empty((*lse.shape, 2)) if return_lse and _pairs_lse(rest) else lse


def _fake_out(q: Tensor, *rest: Any) -> Tensor:
    return new_lse(q, rest[-1])


_INPUTS = "Tensor q, Tensor k, Tensor v"
_TRAINING = "bool deterministic=False, bool paired_lse=False"
register(
    "attention",
    f"({_INPUTS}, {_ARGUMENTS}, {_TRAINING}) -> (Tensor, Tensor)",
    _attention,
    _fake,
    _autograd.backward,
    _autograd.save,
)
register(
    "attention_out",
    f"({_INPUTS}, Tensor(a!) out, {_ARGUMENTS}) -> Tensor",
    _attention_out,
    _fake_out,
)
