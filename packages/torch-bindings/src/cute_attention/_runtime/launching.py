"""Runs a planned call on PyTorch's memory and stream, without its dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import caching_allocator_delete, current_device, is_current_stream_capturing

from cute_core.operation import Planner
from cute_core.runtime.counters import new_counter, stream_counter
from cute_core.runtime.gpus import Device
from cute_core.runtime.hook import device_of
from cute_core.runtime.tensors import CPU, CUDA

from .describe import infos_of
from .torch_internals import allocate, current_stream, empty_on_gpu

Results = dict[str, Tensor]
#: Takes the addresses of the given tensors, in the declared order and then the variant's, and the
#: results among them. It adds to both what it allocates.
Runner = Callable[[list[int], Results], Results]


def gpu_of(x: Tensor) -> Device:
    return device_of(CUDA if x.is_cuda else CPU, x.get_device())


def runner_maker(
    planner: Planner, arguments: Mapping[str, Any]
) -> Callable[[Sequence[int]], Runner]:
    """For calls that differ from this one in sizes alone. It takes each shape and its strides."""
    call = planner.operation(**arguments)
    infos = infos_of(call, kernel_reads=True)
    first = arguments[next(iter(infos))]
    prepare = planner.preparer(gpu_of(first), infos, arguments, call.variant, allocates=True)
    declared = call.tensors  # a runner must not keep the call's tensors alive
    has_workspace = "workspace" in infos
    device, gpu, on_gpu = first.device, first.get_device(), first.is_cuda

    def empty_on_host(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    empty = empty_on_gpu if on_gpu else empty_on_host

    def make_runner(sizes: Sequence[int]) -> Runner:
        launcher, missing, needs_counter, workspace_bytes = prepare(sizes)
        made = [
            (name, shape, strides, getattr(torch, dtype), declared[name].fill)
            for name, (shape, strides, dtype) in missing.items()
        ]
        workspace_bytes = 0 if has_workspace else workspace_bytes
        run = launcher.ready()
        # Launches find their GPU by themselves; allocators and graph capture do not.
        needs_current_gpu = on_gpu and bool(made or needs_counter or workspace_bytes)

        def runner(addresses: list[int], results: Results) -> Results:
            if needs_current_gpu and gpu != current_device():
                with torch.cuda.device(gpu):
                    return runner(addresses, results)
            stream = current_stream(gpu) if on_gpu else 0
            for name in results:
                increment_version(results[name])
            for name, shape, strides, dtype, fill in made:
                results[name] = result = empty(shape, strides, dtype)
                addresses.append(result.data_ptr())
                if fill is not None:
                    result.fill_(fill)
            if needs_counter:
                is_captured = stream and is_current_stream_capturing()  # the default never is
                addresses.append(new_counter(gpu) if is_captured else stream_counter(gpu, stream))
            if not workspace_bytes:
                run(addresses, stream)
            elif on_gpu:
                addresses.append(workspace_address := allocate(workspace_bytes, stream))
                try:
                    run(addresses, stream)
                finally:  # it stays the stream's or the graph's until the kernels end
                    caching_allocator_delete(workspace_address)
            else:
                workspace = empty((workspace_bytes,), (1,), torch.uint8)
                run([*addresses, workspace.data_ptr()], stream)
            return results

        return runner

    return make_runner
