"""A call's signature: all that its plan depends on, which is everything but addresses."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from . import torch_internals


def signature_of(tensors: Iterable[Any], options: Hashable) -> tuple[Hashable, tuple[int, ...]]:
    """All of it but the sizes and strides, and then those."""
    kind, sizes = [options], []
    for x in tensors:  # flat, as nested tuples are slower
        if x is None:
            kind.append(None)
        else:
            sizes += (shape := x.shape)
            sizes += x.stride()
            kind += len(shape), x.dtype, x.device
    return tuple(kind), tuple(sizes)


def likeness_test(tensors: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """An expression that says whether its variables are like these, and the names that it uses.

    Dynamo's guards do that quicker than Python. They cover whether gradients are required, and
    the tensors' and the thread's dispatch keys, so no wrapper passes for a plain tensor. But they
    overlook the modes of PyTorch's own tracers.

    They take neither None nor the same tensor twice, and a nested one makes them abort the process.
    """
    tests = []
    distinct: dict[str, Any] = {}
    scope: dict[str, Any] = {}
    seen = {id(None): "None"}
    for variable, x in tensors.items():
        if id(x) in seen:
            tests.append(f"{variable} is {seen[id(x)]}")
        else:
            scope[kind := f"type{len(distinct)}"] = type(x)
            tests.append(f"type({variable}) is {kind} and not {variable}.is_nested")
            seen[id(x)] = variable
            distinct[variable] = x
    scope["check"] = torch_internals.TensorGuards(
        *distinct.values(),
        dynamic_dims_sizes=[list(x.shape) for x in distinct.values()],
        dynamic_dims_strides=[list(x.stride()) for x in distinct.values()],
    ).check
    return " and ".join([*tests, f"check({', '.join(distinct)})"]), scope
