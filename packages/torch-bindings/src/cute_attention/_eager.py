"""Allocates `attention`'s outputs and launches its kernel, without PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core.counters import stream_counter
from cute_core.launch import launcher
from cute_core.tensors import TensorInfo
from cute_fmha_prefill.plan import plan, wants_counter
from cute_fmha_prefill.problem import Tensors, Window, check_addresses

from ._arguments import describe
from ._plans import Layout, Plans, allocate, gpu_of, is_current

_COUNTER = TensorInfo.contiguous((1,), "int32")


class _Plan(NamedTuple):
    run: Callable[[tuple[int, ...], int], None]
    out: Layout
    lse: Layout
    device: torch.device
    wants_counter: bool


def _make_plan(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> _Plan:
    *shared, return_lse = options
    problem, q = describe(Tensors(*tensors), *shared), tensors[0]
    out = problem.tensors.out or TensorInfo.contiguous(problem.out_shape, problem.tensors.q.dtype)
    lse = TensorInfo.contiguous(problem.out_shape[:-1], "float32")
    infos = problem.tensors._replace(out=out, lse=lse if return_lse else None, counter=_COUNTER)
    device = gpu_of(q)
    launch = plan(problem._replace(tensors=infos), device)
    return _Plan(launcher(launch, device), out[:2], lse[:2], q.device, wants_counter(launch))


_plans = Plans(_make_plan)


def _is_capturing(device: torch.device, current: bool) -> bool:
    if current:
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def attention(
    tensors: tuple[Any, ...],
    causal: bool,
    window: Window | None,
    scale: float | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """`tensors` are in the order of `Tensors`, without an LSE or a counter."""
    found = _plans.get(tensors, (causal, window, scale, return_lse))
    q, k, v, out, _, *lengths = tensors
    device, on_gpu = found.device, q.is_cuda
    current = on_gpu and is_current(device.index)
    if out is None:
        out = allocate(found.out, q.dtype, device, current)
    else:
        torch.autograd.graph.increment_version(out)
    lse = allocate(found.lse, torch.float32, device, current) if return_lse else None
    stream = torch._C._cuda_getCurrentRawStream(device.index) if on_gpu else 0
    counter = 0
    if found.wants_counter:
        # A stream's launches run in turn and share a counter. A graph may be replayed on any
        # stream, so each captured call has its own, from the graph's memory.
        if on_gpu and not _is_capturing(device, current):
            counter = stream_counter(device.index, stream)
        else:
            own_counter = torch.zeros(1, dtype=torch.int32, device=device)
            counter = own_counter.data_ptr()
    addresses = (
        *[0 if x is None else x.data_ptr() for x in (q, k, v, out, lse, *lengths)],
        counter,
    )
    check_addresses(addresses)
    found.run(addresses, stream)
    return out, lse
