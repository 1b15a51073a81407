"""Allocates `attention`'s outputs and launches its kernel, without PyTorch's dispatcher."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_core.counters import stream_counter
from cute_core.tensors import TensorInfo
from cute_core.variants.arguments import check_lse
from cute_core.variants.binding import Bound
from cute_fmha_prefill.prepared import Prepared, prepare
from cute_fmha_prefill.problem import Tensors
from cute_fmha_prefill.spec import out_dtype

from ._arguments import describe
from ._plans import Layout, Plans, allocate, gpu_of, mark_written, run_with_workspace, stream_of

_COUNTER = TensorInfo.contiguous((1,), "int32")


class _Plan(NamedTuple):
    call: Prepared
    out: Layout
    lse: Layout
    dtype: torch.dtype
    device: torch.device
    gpu: int  # -1 for none


def _make_plan(tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound) -> _Plan:
    causal, window, scale, batch_invariant, return_lse = options
    problem = describe(Tensors(*tensors), causal, window, scale, batch_invariant, variant)
    q, dtype = tensors[0], out_dtype(problem.tensors.q.dtype)
    check_lse(variant, return_lse)
    out = problem.tensors.out or TensorInfo.contiguous(problem.out_shape, dtype)
    lse = TensorInfo.contiguous(problem.out_shape[:-1], "float32")
    infos = problem.tensors._replace(out=out, lse=lse if return_lse else None, counter=_COUNTER)
    call = prepare(problem._replace(tensors=infos), gpu_of(q), allocates=True)
    return _Plan(call, out[:2], lse[:2], getattr(torch, dtype), q.device, q.get_device())


_plans = Plans(_make_plan)


def _is_capturing(device: torch.device, current: bool) -> bool:
    if current:
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def attention(
    tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound
) -> tuple[Tensor, Tensor | None]:
    """`tensors` end with the descales, and have no LSE; `options` end with `return_lse`."""
    call, out_layout, lse_layout, dtype, device, gpu = _plans.get(tensors, options, variant)
    out, lse, (stream, current) = tensors[3], None, stream_of(gpu)
    addresses = [0 if x is None else x.data_ptr() for x in tensors + variant.tensors]
    addresses += 0, 0
    if out is None:
        out = allocate(out_layout, dtype, device, current)
        addresses[3] = out.data_ptr()
    else:
        mark_written((out,))
    if options[-1]:
        lse = allocate(lse_layout, torch.float32, device, current)
        addresses[4] = lse.data_ptr()
    if call.wants_counter:
        # A stream's launches run in turn and share a counter. A graph may be replayed on any
        # stream, so each captured call has its own, from the graph's memory.
        if gpu >= 0 and not _is_capturing(device, current):
            addresses[-2] = stream_counter(gpu, stream)
        else:
            own_counter = torch.zeros(1, dtype=torch.int32, device=device)
            addresses[-2] = own_counter.data_ptr()
    if call.workspace_bytes:
        run_with_workspace(call.run, addresses, stream, call.workspace_bytes, device, current)
    else:
        call.run(addresses, stream)
    return out, lse
