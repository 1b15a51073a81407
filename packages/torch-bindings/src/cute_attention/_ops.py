"""`torch.ops.cute_attention.*`: what `torch.compile` and other tracers see."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cute_core.launch import runs_host_tensors

from . import _eager, reference

_NO_GRADIENT = (
    "attention has no backward pass on CUDA or under torch.compile, and {} requires a gradient: "
    "use torch.no_grad(), or detach it"
)

_ARGUMENTS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_q, Tensor? seqused_k, "
    "bool causal, SymInt? window_left, SymInt? window_right, float? scale, bool return_lse"
)
# The LSE is empty unless it was asked for. An op may not return what it mutates, hence two ops.
_library = torch.library.Library("cute_attention", "FRAGMENT")
_library.define(f"attention(Tensor q, Tensor k, Tensor v, {_ARGUMENTS}) -> (Tensor, Tensor)")
_library.define(
    f"attention_out(Tensor q, Tensor k, Tensor v, Tensor(a!) out, {_ARGUMENTS}) -> Tensor"
)


def refuse_gradients(tensors: tuple[Any, ...]) -> None:
    """`tensors` start with q, k, v and out."""
    backward, forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    for name, x in (
        zip(("q", "k", "v", "out"), tensors, strict=False) if backward or forward else ()
    ):
        if isinstance(x, Tensor) and (
            (backward and x.requires_grad)
            or (forward and forward_ad.unpack_dual(x).tangent is not None)
        ):
            raise NotImplementedError(_NO_GRADIENT.format(name))


def _run(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *lengths, causal, left, right, scale, return_lse = rest
    if q.is_cuda or runs_host_tensors():
        tensors = (q, k, v, out, None, *lengths)
        out, lse = _eager.attention(tensors, causal, (left, right), scale, return_lse)
    else:
        names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
        options: dict[str, Any] = dict(
            zip(names, lengths, strict=True), window=(left, right), scale=scale
        )
        out, lse = reference.attention(q, k, v, causal=causal, return_lse=True, out=out, **options)
    return out, lse if lse is not None and return_lse else _new_lse(q, False)


def _new_lse(q: Tensor, wanted: bool) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape[:-1] if wanted else (0,), dtype=dtype)


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _run(q, k, v, None, *rest)


def _attention_out(*arguments: Any) -> Tensor:
    refuse_gradients(arguments)
    return _run(*arguments)[1]


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), _new_lse(q, rest[-1])


def _fake_out(q: Tensor, *rest: Any) -> Tensor:
    return _new_lse(q, rest[-1])


def _backward(context: Any, *gradients: Tensor) -> None:
    raise NotImplementedError(_NO_GRADIENT.format("an input"))


for _name, _real, _abstract in (
    ("attention", _attention, _fake),
    ("attention_out", _attention_out, _fake_out),
):
    for _key in ("CPU", "CUDA"):
        _library.impl(_name, _real, _key)
    torch.library.register_fake(f"cute_attention::{_name}", _abstract, lib=_library)
torch.library.register_autograd("cute_attention::attention", _backward, lib=_library)
