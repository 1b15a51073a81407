"""Allocates for `sparse_mla` and launches its kernels, without PyTorch's dispatcher."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core.tensors import TensorInfo
from cute_core.variants.binding import Bound
from cute_mla_decode.sparse.plan import prepare

from ._arguments import describe_sparse
from ._plans import Layout, Plans, allocate, gpu_of, mark_written, run_with_workspace, stream_of


class _Plan(NamedTuple):
    run: Callable[[Sequence[int], int], None]
    out: Layout
    rows: Layout
    dtype: torch.dtype
    device: torch.device
    gpu: int  # -1 for none
    workspace_bytes: int


def _make_plan(tensors: tuple[Any, ...], options: tuple[Any, ...], _: Bound) -> _Plan:
    problem, q = describe_sparse(tensors, options[:-2]), tensors[0]
    out = problem.tensors.out or TensorInfo.contiguous(problem.out_shape, problem.tensors.q.dtype)
    rows = TensorInfo.contiguous(problem.out_shape[:-1], "float32")
    lse, max_score = (rows if wanted else None for wanted in options[-2:])
    infos = problem.tensors._replace(out=out, lse=lse, max_score=max_score)
    run, size = prepare(problem._replace(tensors=infos), gpu_of(q))
    return _Plan(run, out[:2], rows[:2], q.dtype, q.device, q.get_device(), size)


_plans = Plans(_make_plan)


def sparse_mla(
    tensors: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """In the order of `Tensors`, and of `Options` followed by the two `return_` flags."""
    plan, out, lse, top = _plans.get(tensors, options), tensors[-3], None, None
    device, addresses = plan.device, [0 if x is None else x.data_ptr() for x in tensors]
    stream, current = stream_of(plan.gpu)
    if out is None:
        out = allocate(plan.out, plan.dtype, device, current)
        addresses[-3] = out.data_ptr()
    else:
        mark_written((out,))
    if options[-2]:
        lse = allocate(plan.rows, torch.float32, device, current)
        addresses[-2] = lse.data_ptr()
    if options[-1]:
        top = allocate(plan.rows, torch.float32, device, current).fill_(-math.inf)
        addresses[-4] = top.data_ptr()
    if tensors[-1] is None and plan.workspace_bytes:
        run_with_workspace(plan.run, addresses, stream, plan.workspace_bytes, device, current)
    else:
        plan.run(addresses, stream)
    return out, lse, top
