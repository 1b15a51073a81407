"""Which way a call goes: through its registered op, straight to a kernel, or to the reference.

Tensors come by the names that errors give them, the call's first one first.
"""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch
from torch import DispatchKey, Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from cute_core.runtime.hook import runs_host_tensors
from cute_core.runtime.wrappers import NEGATED, is_collective_result, refuse_wrapper, subclass_name

from . import torch_internals
from .torch_internals import TRACED_TYPES, constant, in_forward_mode

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_PRE_DISPATCH = DispatchKey.PreDispatch
#: Wrappers that the ops cannot take, outermost first. Inductor would drop a negated view's sign.
_WRAPPERS = (
    (DispatchKey.FuncTorchBatched, "one that vmap has batched: fold that axis into the batch"),
    (DispatchKey.FuncTorchGradWrapper, "one that torch.func differentiates: use torch.autograd"),
    (DispatchKey.Negative, NEGATED),
)


def is_traced(x: Any) -> bool:
    """For a call's first tensor: whether it is fake or meta, or a tracing mode is on."""
    return isinstance(x, Tensor) and (
        isinstance(x, TRACED_TYPES)
        or x.is_meta
        or torch_internals.count_dispatch_modes() > 0
        or torch_internals.has_dispatch_key(_PRE_DISPATCH)  # its modes have a stack of their own
        or torch.jit.is_tracing()
    )


def is_plain(tensors: Collection[Any]) -> bool:
    """Whether nothing wraps or traces a call's tensors, in the thread's present state."""
    return (
        _PLAIN_TYPES.issuperset(map(type, tensors))
        and not is_traced(next(iter(tensors)))
        and not torch_internals.in_func_transform()
    )


def needs_op(tensors: Mapping[str, Any]) -> bool:
    """Whether a call must go through the dispatcher. Raises for a tensor that no route takes.

    Tracers need the op. So do the wrappers that the dispatcher takes off: it waits for a
    collective's result, and brings a tensor of `functionalize` up to date.
    """
    if not is_compiling() and is_plain(tensors.values()):
        return False
    refuse_wrappers(tensors)
    first_name, first = next(iter(tensors.items()))
    if is_compiling() or is_traced(first):
        return True
    given = {name: x for name, x in tensors.items() if x is not None}
    if first is None or not all(isinstance(x, Tensor) for x in given.values()):
        return False  # the checks of the other routes name it
    if not runs_kernel(first_name, first):
        return False  # the reference is made of operators that take any tensor
    for name, x in given.items() if torch_internals.in_func_transform() else ():
        _check_transformed(name, x)
    return True


def refuse_wrappers(arguments: Mapping[str, Any]) -> None:
    """Those that an op cannot take."""
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            refuse_wrapper(name, _unknown_wrapper(type(x)))
            refuse_wrapper(name, _outer_wrapper(x) if is_compiling() else "")


def _outer_wrapper(x: Tensor) -> str:
    """One of the `_WRAPPERS`, if `x` is one."""
    if torch_internals.dispatch_keys is None:
        return NEGATED if x.is_neg() else ""
    keys = torch_internals.dispatch_keys(x)
    return next((wrapper for key, wrapper in _WRAPPERS if keys.has(key)), "")


@constant
def _unknown_wrapper(kind: type) -> str:
    """A subclass with operators of its own, such as DTensor, does not know what our ops mean."""
    is_known = issubclass(kind, TRACED_TYPES) or is_collective_result(kind)
    return "" if is_known else subclass_name(kind)


def _check_transformed(name: str, x: Tensor) -> None:
    """Of the transforms of `torch.func`, only `functionalize` can take the ops."""
    if name == "out":
        raise NotImplementedError("out must be None under a transform of torch.func, got a tensor")
    while (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        if (got := _outer_wrapper(x)) != NEGATED:
            refuse_wrapper(name, got)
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
                raise NotImplementedError(
                    f"{function} has no forward mode on CUDA or under torch.compile, "
                    f"and {name} requires a gradient in it"
                )
    if is_grad_enabled():
        for name, x in tensors.items():
            if x is not None and getattr(x, "requires_grad", False):
                return name
    return None


def refuse_gradients(function: str, tensors: Mapping[str, Any]) -> None:
    if name := requiring_gradient(function, tensors):
        no_backward_pass(function, name)


def no_backward_pass(
    function: str, name: str, where: str = "on CUDA or under torch.compile"
) -> NoReturn:
    raise NotImplementedError(
        f"{function} has no backward pass {where}, and {name} requires a gradient: "
        "use torch.no_grad(), or detach it"
    )
