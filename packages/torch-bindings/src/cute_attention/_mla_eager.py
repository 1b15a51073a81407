"""Allocates for `mla_decode` and launches its kernels, without PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core.tensors import TensorInfo
from cute_mla_decode.prepared import prepare
from cute_mla_decode.sizes import out_dtype

from ._arguments import describe_latent
from ._plans import Plans, gpu_of


class _Plan(NamedTuple):
    run: Callable[[tuple[int, ...], int], None]
    out: tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides
    lse: tuple[tuple[int, ...], tuple[int, ...]]
    dtype: torch.dtype
    device: torch.device
    workspace_bytes: int


def _make_plan(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> _Plan:
    problem, q = describe_latent(tensors, options[:-1]), tensors[0]
    dtype = out_dtype(problem.tensors.q.dtype)
    out = problem.tensors.out or TensorInfo.contiguous(problem.out_shape, dtype)
    lse = TensorInfo.contiguous(problem.out_shape[:-1], "float32")
    infos = problem.tensors._replace(out=out, lse=lse if options[-1] else None)
    run, size = prepare(problem._replace(tensors=infos), gpu_of(q))
    return _Plan(run, out[:2], lse[:2], getattr(torch, dtype), q.device, size)


_plans = Plans(_make_plan)


def mla_decode(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """In the order of `Tensors`, without an LSE, and of `Options`, followed by `return_lse`."""
    plan, (*inputs, out, lse, workspace) = _plans.get(tensors, options), tensors
    device = plan.device
    if out is None:
        out = torch.empty_strided(*plan.out, dtype=plan.dtype, device=device)
    else:
        torch.autograd.graph.increment_version(out)
    if options[-1]:
        lse = torch.empty_strided(*plan.lse, dtype=torch.float32, device=device)
    if workspace is None:
        # Freed on return, it stays the stream's or the graph's until the kernels are done.
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
    stream = 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)
    addresses = [0 if x is None else x.data_ptr() for x in (*inputs, out, lse, workspace)]
    plan.run(tuple(addresses), stream)
    return out, lse
