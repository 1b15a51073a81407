"""Allocates for `mla_decode` and launches its kernels, without PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core.tensors import TensorInfo
from cute_core.variants.arguments import check_lse
from cute_core.variants.binding import Bound
from cute_mla_decode.prepared import prepare
from cute_mla_decode.sizes import out_dtype

from ._arguments import describe_latent
from ._plans import Layout, Plans, allocate, gpu_of, mark_written, run_with_workspace, stream_of


class _Plan(NamedTuple):
    run: Callable[[Sequence[int], int], None]
    out: Layout
    lse: Layout
    dtype: torch.dtype
    device: torch.device
    gpu: int  # -1 for none
    workspace_bytes: int


def _make_plan(tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound) -> _Plan:
    problem, q = describe_latent(tensors, options[:-1], variant), tensors[0]
    check_lse(variant, options[-1])
    dtype = out_dtype(problem.tensors.q.dtype)
    out = problem.tensors.out or TensorInfo.contiguous(problem.out_shape, dtype)
    lse = TensorInfo.contiguous(problem.out_shape[:-1], "float32")
    infos = problem.tensors._replace(out=out, lse=lse if options[-1] else None)
    run, size = prepare(problem._replace(tensors=infos), gpu_of(q))
    return _Plan(run, out[:2], lse[:2], getattr(torch, dtype), q.device, q.get_device(), size)


_plans = Plans(_make_plan)


def mla_decode(
    tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound
) -> tuple[Tensor, Tensor | None]:
    """In the order of `Tensors`, without an LSE, and of `Options`, followed by `return_lse`."""
    run, out_layout, lse_layout, dtype, device, gpu, size = _plans.get(tensors, options, variant)
    out, lse, (stream, current) = tensors[-3], None, stream_of(gpu)
    addresses = [0 if x is None else x.data_ptr() for x in tensors]
    if variant.tensors:
        addresses[-3:-3] = [x.data_ptr() for x in variant.tensors]
    if out is None:
        out = allocate(out_layout, dtype, device, current)
        addresses[-3] = out.data_ptr()
    else:
        mark_written((out,))
    if options[-1]:
        lse = allocate(lse_layout, torch.float32, device, current)
        addresses[-2] = lse.data_ptr()
    if tensors[-1] is None:
        run_with_workspace(run, addresses, stream, size, device, current)
    else:
        run(addresses, stream)
    return out, lse
