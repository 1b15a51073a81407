"""Which way a call goes: through its registered op, straight to a kernel, or to the reference.

Tensors come by the names that errors give them, the call's first one first.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from cute_core.runtime.hook import runs_host_tensors
from cute_core.runtime.wrappers import (
    NEGATED,
    is_collective_result,
    not_plain,
    overrides_dispatch,
    subclass_name,
)

from . import torch_internals
from .torch_internals import TRACED_TYPES, constant, in_forward_mode

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_BATCHED = "one that vmap has batched: fold that axis into the batch"
_DIFFERENTIATED = "one that torch.func differentiates: use torch.autograd"

NO_GRADIENT = (
    "{} has no backward pass on CUDA or under torch.compile, and {} requires a gradient: "
    "use torch.no_grad(), or detach it"
)
_NO_TANGENT = (
    "{} has no forward mode on CUDA or under torch.compile, and {} requires a gradient in it"
)


def is_traced(x: Any) -> bool:
    """For a call's first tensor: whether it is fake or meta, or a tracing mode is on."""
    if type(x) is not Tensor:
        if not isinstance(x, Tensor):
            return False
        if isinstance(x, TRACED_TYPES):
            return True
    return x.is_meta or torch_internals.count_dispatch_modes() > 0 or torch.jit.is_tracing()


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether `needs_op` has nothing against a call's tensors, in the thread's present state."""
    has_wrappers = not _PLAIN_TYPES.issuperset(map(type, tensors))
    return not (has_wrappers or is_traced(tensors[0]) or torch_internals.in_func_transform())


def needs_op(tensors: Mapping[str, Any]) -> bool:
    """Whether a call must go through the dispatcher. Raises for a tensor that no route takes.

    Tracers need the op. So do the wrappers that the dispatcher takes off: it waits for a
    collective's result, and brings a tensor of `functionalize` up to date.
    """
    first_name, first = next(iter(tensors.items()))
    compiling = is_compiling()
    transformed = not compiling and torch_internals.in_func_transform()
    if not (compiling or transformed) and _PLAIN_TYPES.issuperset(map(type, tensors.values())):
        return is_traced(first)
    refuse_wrappers(tensors)
    if compiling or is_traced(first):
        return True
    given = {name: x for name, x in tensors.items() if x is not None}
    if first is None or not all(isinstance(x, Tensor) for x in given.values()):
        return False  # the checks of the other routes name it
    if not runs_kernel(first_name, first):
        return False  # the reference is made of operators that take any tensor
    for name, x in given.items() if transformed else ():
        _check_transformed(name, x)
    return True


def refuse_wrappers(arguments: Mapping[str, Any]) -> None:
    """Those that an op cannot take."""
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            if got := _unknown_wrapper(type(x)):
                raise not_plain(name, got)
            if is_compiling() and (got := _outer_wrapper(x)):
                raise not_plain(name, got)


def _outer_wrapper(x: Tensor) -> str:
    """One that the ops cannot take, if `x` is one. Inductor would drop a negated view's sign."""
    if torch_internals.dispatch_keys is None:
        return NEGATED if x.is_neg() else ""
    keys = torch_internals.dispatch_keys(x)
    if keys.has(DispatchKey.FuncTorchBatched):
        return _BATCHED
    if keys.has(DispatchKey.FuncTorchGradWrapper):
        return _DIFFERENTIATED
    return NEGATED if keys.has(DispatchKey.Negative) else ""


@constant
def _unknown_wrapper(kind: type) -> str:
    """A subclass with operators of its own, such as DTensor, does not know what our ops mean."""
    is_known = issubclass(kind, TRACED_TYPES) or is_collective_result(kind)
    return subclass_name(kind) if overrides_dispatch(kind) and not is_known else ""


def _check_transformed(name: str, x: Tensor) -> None:
    """Of the transforms of `torch.func`, only `functionalize` can take the ops."""
    if name == "out":
        raise NotImplementedError("out must be None under a transform of torch.func, got a tensor")
    while (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        if (got := _outer_wrapper(x)) in (_BATCHED, _DIFFERENTIATED):
            raise not_plain(name, got)
        x = inner


def runs_kernel(name: str, x: Any) -> bool:
    """Else the reference runs, and it reports an argument that is no tensor."""
    if getattr(x, "is_cuda", False) or runs_host_tensors():
        return True
    if isinstance(x, Tensor) and not x.is_cpu:
        raise NotImplementedError(f"{name} must be on a CUDA device or the CPU, got {x.device}")
    return False


def requiring_gradient(function: str, tensors: Mapping[str, Any]) -> str | None:
    """The name of the first tensor that needs a gradient. Raises for one that has a tangent."""
    if in_forward_mode():
        for name, x in tensors.items():
            if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
                raise NotImplementedError(_NO_TANGENT.format(function, name))
    if is_grad_enabled():
        for name, x in tensors.items():
            if x is not None and getattr(x, "requires_grad", False):
                return name
    return None


def refuse_gradients(function: str, tensors: Mapping[str, Any]) -> None:
    if name := requiring_gradient(function, tensors):
        raise NotImplementedError(NO_GRADIENT.format(function, name))
