"""`torch.ops.cute_attention.sparse_mla`: what `torch.compile` and other tracers see."""

from typing import Any

import torch
from torch import Tensor

from cute_mla_decode.sizes import LATENT
from cute_mla_decode.sparse.operation import NAMES, REQUIRED, Tensors

from .._runtime.routes import new_lse, refuse_gradients, register, runs_kernel
from ..reference import _sparse
from . import eager as _eager

_INPUTS = Tensors._fields.index("max_score")
_TENSORS = ", ".join(f"Tensor{'?' * (n not in REQUIRED)} {n}" for n in Tensors._fields[:_INPUTS])
_OPTIONS = "bool causal, float? scale, float out_scale, bool batch_invariant"
_OPTIONS += ", bool return_lse, bool return_max_score"


def through_op(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The op allocates its own workspace, which the compiler then plans."""
    inputs, out = tensors[:_INPUTS], tensors[-3]
    if out is None:
        return torch.ops.cute_attention.sparse_mla(*inputs, *options)
    return out, *torch.ops.cute_attention.sparse_mla_out(*inputs, out, *options)


def _run(inputs: tuple[Any, ...], out: Any, options: tuple[Any, ...]) -> tuple[Any, ...]:
    q, tensors = inputs[0], Tensors(*inputs)._replace(out=out)
    out, *rows = (
        _eager.sparse_mla.run(tensors, options)
        if runs_kernel("q", q)
        else _sparse.attend(tensors, options[:-2])
    )
    return out, *(
        x if ask else new_lse(q, False) for x, ask in zip(rows, options[-2:], strict=True)
    )


def _sparse_mla(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(arguments[:_INPUTS], None, arguments[_INPUTS:])


def _sparse_mla_out(*arguments: Any) -> tuple[Tensor, ...]:
    refuse_gradients("sparse_mla", (*NAMES[:_INPUTS], "out"), arguments)
    return _run(arguments[:_INPUTS], arguments[_INPUTS], arguments[_INPUTS + 1 :])[1:]


def _fake(q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return q.new_empty((*q.shape[:-1], LATENT)), *_fake_out(q, *rest)


def _fake_out(q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return new_lse(q, rest[-2]), new_lse(q, rest[-1])


register("sparse_mla", f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", _sparse_mla, _fake)
register(
    "sparse_mla_out",
    f"({_TENSORS}, Tensor(a!) out, {_OPTIONS}) -> (Tensor, Tensor)",
    _sparse_mla_out,
    _fake_out,
)
