"""Describes and checks PyTorch's tensors in the kernel packages' terms."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from cute_core.operation import Operation
from cute_core.runtime.tensors import TensorInfo

Call = TypeVar("Call", bound=Operation)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def info_of(name: str, x: Any, first_name: str, first: Any) -> TensorInfo:
    """For a tensor that must be on the device of the call's `first`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.device != first.device:
        raise ValueError(f"{name} must be on {first_name}'s device {first.device}, got {x.device}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a plain strided tensor, got a sparse or nested one")
    return TensorInfo(tuple(x.shape), x.stride(), dtype_name(x.dtype))


def infos_of(operation: type[Operation], tensors: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """For a call's tensors, the operation's first one first. Those left out get none."""
    first_name, first = next(iter(tensors.items()))
    first_label, infos = operation.labels[first_name], {}
    for name, x in tensors.items():
        if x is not None or name in operation.required_inputs:
            infos[name] = info_of(operation.labels.get(name, name), x, first_label, first)
    return infos


def describe(call: Call) -> Call:
    """The checked description of a call that holds tensors. A kernel may still refuse it."""
    options = call.parse_options(vars(call))
    tensors = {name: getattr(call, name) for name in call.tensors} | call.variant.named
    infos = infos_of(type(call), tensors)
    variant = call.variant._replace(tensors=tuple(map(infos.pop, call.variant.named)))
    described = type(call)(**infos, **options, variant=variant)
    described.check()
    return described
