"""Which way a call goes: through its registered op, straight to a kernel, or to the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from cute_core.launch import runs_host_tensors
from cute_core.variants.binding import PLAIN, Bound

from ._arguments import VARIANT_TENSOR

_NO_GRADIENT = (
    "{} has no backward pass on CUDA or under torch.compile, and {} requires a gradient: "
    "use torch.no_grad(), or detach it"
)
_NO_TANGENT = (
    "{} has no forward mode on CUDA or under torch.compile, and {} requires a gradient in it"
)

#: How an op takes a `Bound`.
VARIANT_SCHEMA = "str variant, float[] floats, SymInt[] ints, Tensor[] tables"

library = torch.library.Library("cute_attention", "FRAGMENT")


def is_traced(a: Any, b: Any, c: Any) -> bool:
    """Whether a call must go through the dispatcher: fake or meta tensors, or a tracing mode."""
    if type(a) is type(b) is type(c) is Tensor:
        return a.is_meta or _len_torch_dispatch_stack() > 0 or _is_tracing()
    return all(isinstance(x, Tensor) for x in (a, b, c)) and not all(
        type(x) in (Tensor, torch.nn.Parameter) for x in (a, b, c)
    )


def runs_kernel(name: str, x: Any) -> bool:
    """Else the reference runs, and it reports an argument that is no tensor."""
    if getattr(x, "is_cuda", False) or runs_host_tensors():
        return True
    if isinstance(x, Tensor) and not x.is_cpu:
        raise NotImplementedError(f"{name} must be on a CUDA device or the CPU, got {x.device}")
    return False


def refuse_tangents(function: str, names: Sequence[str], tensors: Sequence[Any]) -> None:
    for name, x in zip(names, tensors, strict=False):
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(_NO_TANGENT.format(function, name))


def refuse_gradients(
    function: str, names: Sequence[str], tensors: Sequence[Any], variant: Bound = PLAIN
) -> None:
    if variant.tensors:
        refuse_gradients(function, [VARIANT_TENSOR] * len(variant.tensors), variant.tensors)
    if forward_ad._current_level >= 0:
        refuse_tangents(function, names, tensors)
    if is_grad_enabled():
        for x in tensors:
            if x is not None and getattr(x, "requires_grad", False):
                name = next(n for n, y in zip(names, tensors, strict=False) if y is x)
                raise NotImplementedError(_NO_GRADIENT.format(function, name))


def to_op(variant: Bound) -> tuple[Any, ...]:
    return variant.program, list(variant.floats), list(variant.ints), list(variant.tensors)


def from_op(program: str, floats: list[float], ints: list[int], tables: list[Tensor]) -> Bound:
    return Bound(program, tuple(floats), tuple(ints), tuple(tables)) if program else PLAIN


def new_lse(q: Tensor, wanted: bool) -> Tensor:
    """An op's LSE is empty unless it was asked for."""
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return q.new_empty(q.shape[:-1] if wanted else (0,), dtype=dtype)


def register(
    name: str, schema: str, real: Any, fake: Any, backward: Any = None, save: Any = None
) -> None:
    """Define an op. An op may not return what it mutates, so `out=` takes one of its own."""

    def refuse(context: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(_NO_GRADIENT.format(name, "an input"))

    library.define(name + schema)
    for key in ("CPU", "CUDA"):
        library.impl(name, real, key)
    torch.library.register_fake(f"cute_attention::{name}", fake, lib=library)
    if "!" not in schema:
        torch.library.register_autograd(
            f"cute_attention::{name}", backward or refuse, setup_context=save, lib=library
        )
