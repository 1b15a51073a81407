"""`torch.ops.cute_attention.mla_decode`: what `torch.compile` and other tracers see."""

from typing import Any

import torch
from torch import Tensor

from cute_core.attention.variants.arguments import check_lse
from cute_core.attention.variants.binding import Bound
from cute_mla_decode.dense.operation import NAMES, Tensors
from cute_mla_decode.sizes import LATENT

from .._runtime.routes import (
    VARIANT_SCHEMA,
    from_op,
    new_lse,
    refuse_gradients,
    register,
    runs_kernel,
    to_op,
)
from ..reference import _latent
from ..reference._attention import result_dtype
from . import eager as _eager

_INPUTS = Tensors._fields.index("out")
_TENSORS = ", ".join(
    f"Tensor{'' if name in ('q', 'kv_cache') else '?'} {name}" for name in Tensors._fields[:_INPUTS]
)
_OPTIONS = "bool causal, float? scale, float out_scale, bool batch_invariant"
_OPTIONS += f", {VARIANT_SCHEMA}, bool return_lse"


def through_op(
    tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound
) -> tuple[Tensor, Tensor]:
    """The op allocates its own workspace, which the compiler then plans."""
    inputs, out = tensors[:_INPUTS], tensors[_INPUTS]
    options = *options[:-1], *to_op(variant), options[-1]
    if out is None:
        return torch.ops.cute_attention.mla_decode(*inputs, *options)
    return out, torch.ops.cute_attention.mla_decode_out(*inputs, out, *options)


def _run(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    q, tensors = tensors[0], (*tensors, None, None)
    variant, options = from_op(*options[-5:-1]), (*options[:-5], options[-1])
    if runs_kernel("q", q):
        out, lse = _eager.mla_decode.run(tensors, options, variant)
    else:
        check_lse(variant, options[-1])
        out, lse = _latent.attend(Tensors(*tensors), options[:-1], variant)
    return out, lse if lse is not None and options[-1] else new_lse(q, False)


def _mla_decode(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _run((*arguments[:_INPUTS], None), arguments[_INPUTS:])


def _mla_decode_out(*arguments: Any) -> Tensor:
    refuse_gradients("mla_decode", NAMES, arguments, from_op(*arguments[-5:-1]))
    return _run(arguments[: _INPUTS + 1], arguments[_INPUTS + 1 :])[1]


def _fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out = q.new_empty((*q.shape[:-1], LATENT), dtype=result_dtype(q.dtype))
    return out, new_lse(q, rest[-1])


def _fake_out(q: Tensor, *rest: Any) -> Tensor:
    return new_lse(q, rest[-1])


register("mla_decode", f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)", _mla_decode, _fake)
register(
    "mla_decode_out",
    f"({_TENSORS}, Tensor(a!) out, {_OPTIONS}) -> Tensor",
    _mla_decode_out,
    _fake_out,
)
