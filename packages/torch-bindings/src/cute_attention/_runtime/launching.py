"""Runs a planned call on PyTorch's memory and stream, without its dispatcher."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_core.attention.variants.binding import Bound
from cute_core.runtime.counters import stream_counter
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Call, device_of
from cute_core.runtime.tensors import CPU, CUDA, TensorInfo
from cute_core.runtime.unrolled import unrolled
from cute_core.runtime.wrappers import check_addressable

from .plans import Plan

# Looking these up would add a microsecond to every call. A build without CUDA lacks them.
_C: Any = vars(torch._C)
_current_gpu, _current_stream = _C.get("_cuda_getDevice"), _C.get("_cuda_getCurrentRawStream")
_is_capturing = _C.get("_cuda_isCurrentStreamCapturing")
_mark_written = _C["_increment_version"]
# On the current GPU: Inductor's short cut to a tensor, and memory without one.
_empty = _C["_dynamo"].guards._empty_strided_cuda
_take = _C.get("_cuda_cudaCachingAllocator_raw_alloc")
_give_back = _C.get("_cuda_cudaCachingAllocator_raw_delete")


def gpu_of(x: Tensor) -> Device:
    return device_of(CUDA if x.is_cuda else CPU, x.get_device())


def named(names: Sequence[str], tensors: Sequence[Any], variant: Bound) -> dict[str, Any]:
    """What a `Plan` takes, by name. Raises for a tensor whose address a kernel cannot use."""
    every = (*names[: len(tensors)], *variant.names), (*tensors, *variant.tensors)
    given = dict(zip(*every, strict=True))
    for name, x in given.items():
        check_addressable(name, x)
    return given


def plan_of(call: Call, given: Mapping[str, Any], results: Mapping[str, TensorInfo | None]) -> Plan:
    """For calls with tensors like those `given` by `named`. It returns a list of the `results`.

    The first of those may be among the given, and None stands for one that is not wanted.
    """
    places = {name: i for i, (name, x) in enumerate(given.items()) if x is not None}
    device, gpu = (x := next(iter(given.values()))).device, x.get_device()
    out_place, count = places.get(next(iter(results), "")), len(results)
    new = {
        name: (i, x.shape, x.strides, getattr(torch, x.dtype))
        for i, (name, x) in enumerate(results.items())
        if x is not None and name not in places
    }
    layouts, counts = tuple(new.values()), call.wants_counter
    size = 0 if "workspace" in places else call.workspace_bytes
    run = call.bind((*places, *new, *["counter"] * counts, *["workspace"] * (size > 0)))
    addresses_of = unrolled("x", f"[{', '.join(f'x[{i}].data_ptr()' for i in places.values())}]")

    def empty_on_host(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def plan(tensors: tuple[Any, ...]) -> list[Any]:
        if gpu >= 0 and gpu != _current_gpu():
            with torch.cuda.device(gpu):
                return plan(tensors)
        stream, empty = (_current_stream(gpu), _empty) if gpu >= 0 else (0, empty_on_host)
        addresses = addresses_of(tensors)
        outputs: list[Any] = [None] * count
        if out_place is not None:
            outputs[0] = tensors[out_place]
            _mark_written((outputs[0],))
        for i, shape, strides, dtype in layouts:
            outputs[i] = output = empty(shape, strides, dtype)
            addresses.append(output.data_ptr())
        if counts:
            # A stream's launches run in turn and share a counter. A graph may be replayed on any
            # stream, so each captured call has its own, from the graph's memory.
            if gpu < 0 or not _is_capturing():
                addresses.append(stream_counter(gpu, stream))
            else:
                counter = torch.zeros(1, dtype=torch.int32, device=device)
                addresses.append(counter.data_ptr())
        if not size:
            run(addresses, stream)
        elif gpu >= 0:
            addresses.append(_take(size, stream))
            try:
                run(addresses, stream)
            finally:  # it stays the stream's or the graph's until the kernels end
                _give_back(addresses[-1])
        else:
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
            run([*addresses, workspace.data_ptr()], stream)
        return outputs

    return plan
