"""Which way a call goes: through its registered op, straight to a kernel, or to the reference."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    DispatchKey,
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.runtime.launch import runs_host_tensors
from cute_core.runtime.wrappers import (
    NEGATED,
    is_collective_result,
    not_plain,
    overrides_dispatch,
    subclass_name,
)

from .describe import VARIANT_TENSOR

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_TRACED_TYPES = FakeTensor, FunctionalTensor
_functorch = torch._C._functorch
_BATCHED = "one that vmap has batched: fold that axis into the batch"
_DIFFERENTIATED = "one that torch.func differentiates: use torch.autograd"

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


def constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_traced(x: Any) -> bool:
    """For a call's first tensor: whether it is fake or meta, or a tracing mode is on."""
    if type(x) is not Tensor:
        if not isinstance(x, Tensor):
            return False
        if isinstance(x, _TRACED_TYPES):
            return True
    return x.is_meta or _len_torch_dispatch_stack() > 0 or _is_tracing()


def is_plain(x: Any) -> bool:
    """Whether `needs_op` has nothing against this argument, in the thread's present state."""
    return type(x) in _PLAIN_TYPES and not (is_traced(x) or _are_functorch_transforms_active())


def needs_op(names: Sequence[str], tensors: Sequence[Any], variant: Bound = PLAIN) -> bool:
    """Whether a call must go through the dispatcher. Raises for a tensor that no route takes.

    Tracers need the op. So do the wrappers that the dispatcher takes off: it waits for a
    collective's result, and brings a tensor of `functionalize` up to date.
    """
    every = (*tensors, *variant.tensors) if variant.tensors else tensors
    compiling = is_compiling()
    transformed = not compiling and _are_functorch_transforms_active()
    if not (compiling or transformed) and _PLAIN_TYPES.issuperset(map(type, every)):
        return is_traced(every[0])
    labels = (*names[: len(tensors)], *variant.names)
    refuse_wrappers(labels, every)
    if compiling or is_traced(every[0]):
        return True
    given = [(name, x) for name, x in zip(labels, every, strict=True) if x is not None]
    if every[0] is None or not all(isinstance(x, Tensor) for _, x in given):
        return False  # the checks of the other routes name it
    if not runs_kernel(names[0], every[0]):
        return False  # the reference is made of operators that take any tensor
    for name, x in given if transformed else ():
        _check_transformed(name, x)
    return True


def refuse_wrappers(names: Sequence[str], arguments: Sequence[Any]) -> None:
    """Those that an op cannot take."""
    for name, x in zip(names, arguments, strict=True):
        if isinstance(x, Tensor):
            if got := _unknown_wrapper(type(x)):
                raise not_plain(name, got)
            if is_compiling() and (got := _wrapper_in_graph(x)):
                raise not_plain(name, got)


def _wrapper_in_graph(x: Tensor) -> str:
    """Dynamo can ask for no more than a tensor's dispatch keys."""
    keys = torch._C._dispatch_keys(x)
    if keys.has(DispatchKey.Negative):  # Inductor would drop the sign
        return NEGATED
    if keys.has(DispatchKey.FuncTorchBatched):
        return _BATCHED
    return _DIFFERENTIATED if keys.has(DispatchKey.FuncTorchGradWrapper) else ""


@constant
def _unknown_wrapper(kind: type) -> str:
    """A subclass with operators of its own, such as DTensor, does not know what our ops mean."""
    is_known = issubclass(kind, _TRACED_TYPES) or is_collective_result(kind)
    return subclass_name(kind) if overrides_dispatch(kind) and not is_known else ""


def _check_transformed(name: str, x: Tensor) -> None:
    """Of the transforms of `torch.func`, only `functionalize` can take the ops."""
    if name == "out":
        raise NotImplementedError("out must be None under a transform of torch.func, got a tensor")
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            raise not_plain(name, _BATCHED)
        if _functorch.is_gradtrackingtensor(x):
            raise not_plain(name, _DIFFERENTIATED)
        x = _functorch.get_unwrapped(x)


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
