"""The private names of PyTorch that this package uses, each with a way to do without.

They are here because the public way costs over half a microsecond, or because there is none. If a
release drops one, calls get slower or are refused, but they stay right and the import still works.
"""

import pkgutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])


def _find(name: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _assert_now(condition: torch.Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _lacking() -> None:
    raise NotImplementedError(f"this cannot be done in PyTorch {torch.__version__}")


#: Of (GPU): the handle of its current stream.
current_stream = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
#: Of (shape, strides, dtype), on the current GPU.
empty_on_gpu = _find(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
#: Of (bytes, stream): the address of memory without a tensor, on the current GPU.
allocate = _find(
    "torch._C:_cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
#: Tests tensors' signatures. Without it, they are compared in Python.
TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards", None)
#: Without it, every call goes through its op, where any mode can see it.
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 1)
#: Of (a dispatch key): whether the thread has turned it on. Without it, as above.
has_dispatch_key = _find("torch._C:_dispatch_tls_is_dispatch_key_included", lambda key: True)
#: Without it, planning refuses every tensor that `torch.func` has wrapped.
in_func_transform = _find("torch._C:_are_functorch_transforms_active", lambda: False)
#: All that Dynamo can ask of a tensor's wrappers.
dispatch_keys = _find("torch._C:_dispatch_keys", None)
#: Of (a bool tensor, a message): fails without making the host wait.
assert_async = _find("torch:_assert_async", _assert_now)
#: A context in which a subclass's methods are those of a plain tensor.
without_torch_function = _find("torch._C:DisableTorchFunctionSubclass", _lacking)
#: What `torch.compile` may ask of a tensor, besides its public attributes.
VIEW_QUESTIONS = tuple(name for name in ("_base", "_is_view") if hasattr(torch.Tensor, name))
#: The subclasses that tracers use.
TRACED_TYPES = tuple(
    kind
    for name in ("fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor")
    if (kind := _find(f"torch._subclasses.{name}", None))
)


def in_forward_mode() -> bool:
    """Whether tensors may have tangents."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def may_have_changed(x: torch.Tensor) -> bool:
    """Whether it was written in place since it was made."""
    return getattr(x, "_version", 1) > 0


def constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dynamo_internals() -> Any:
    """What it takes to guard a variant's code. Without it, compiling a variant raises."""
    from torch._dynamo import comptime, guards, source, variables

    return SimpleNamespace(
        variables=variables,
        comptime=comptime.comptime,
        GuardBuilder=guards.GuardBuilder,
        install_guard=guards.install_guard,
        guard_globals=guards._get_closure_vars,
        AttrSource=source.AttrSource,
        GlobalStateSource=source.GlobalStateSource,
        enable_torch_function=torch._C._EnableTorchFunction,
    )


def dynamo_builtins() -> Any:
    """Dynamo's class for Python's operators, or None. Without it, some of them break the graph."""
    builtins = _find("torch._dynamo.variables:BuiltinVariable", None)
    is_known = all(hasattr(builtins, x) for x in ("_make_handler", "call_function_handler_cache"))
    return builtins if is_known else None
