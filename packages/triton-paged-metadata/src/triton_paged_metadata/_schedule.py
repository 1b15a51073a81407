"""`get_paged_mqa_logits_metadata`. Each row of the schedule has a program, which finds it alone."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _formats, reference
from . import arguments as _arguments
from ._checks import strides
from ._launch import Launch, Spec, output, planned, runs_kernel

SEGMENT = tl.constexpr(_formats.SEGMENT)
RUN = tl.constexpr(256)  # requests; their segments can always be summed in 32 bits
RUNS = tl.constexpr(16)  # that are read at once
LANES = tl.constexpr(16)


@triton.jit
def _segments(entries: tl.tensor, exists: tl.tensor) -> tl.tensor:
    length = tl.maximum(tl.load(entries, exists, other=0), 0).to(tl.uint32)
    return (length + (SEGMENT - 1)) // SEGMENT


@triton.jit
def _run_sums(lens: tl.tensor, first: tl.tensor, batch: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The segments of each run from request `first` on. Half a warp reads a run."""
    thread = first + tl.arange(0, LANES)[:, None, None] + tl.arange(0, RUNS)[None, :, None] * RUN
    offset = tl.arange(0, RUN // LANES)[None, None, :] * LANES
    entries = lens + thread.to(tl.int64) * stride + offset.to(tl.int64) * stride
    return tl.sum(tl.sum(_segments(entries, offset < batch - thread), 2), 0).to(tl.int64)


@triton.jit
def _share(parts: tl.tensor, total: tl.tensor) -> tl.tensor:
    """How many segments come before this program's part."""
    part, parts = tl.program_id(0).to(total.dtype), parts.to(total.dtype)
    return part * (total // parts) + tl.minimum(part, total % parts)


@triton.jit
def _write(
    row: tl.tensor,
    first: tl.tensor,
    counts: tl.tensor,
    entry: tl.tensor,
    idle: tl.tensor,
    batch: tl.tensor,
) -> None:
    """The thread whose request holds `entry`, which counts from request `first`, writes it."""
    thread = tl.arange(0, RUN)
    segment = entry - (tl.cumsum(counts, 0) - counts)  # wraps for later requests
    holds = tl.where(idle, thread == 0, segment < counts)
    row += tl.zeros_like(thread)
    tl.store(row, tl.where(idle, batch, first + thread), holds)
    tl.store(row + 1, tl.where(idle, 0, segment.to(tl.int32)), holds)


@triton.jit
def _among_many(
    lens: tl.tensor, row: tl.tensor, batch: tl.tensor, parts: tl.tensor, stride: tl.tensor
) -> None:
    """Finds the run that holds the part's first segment, then the request."""
    sums = _run_sums(lens, 0, batch, stride)
    count = tl.sum(sums)
    total = count
    for later in range(RUNS * RUN, batch, RUNS * RUN):
        total += tl.sum(_run_sums(lens, later, batch, stride))
    entry, first = _share(parts, total), 0
    idle = entry == total
    while (count <= entry) & (entry < total):
        first, entry, total = first + RUNS * RUN, entry - count, total - count
        sums = _run_sums(lens, first, batch, stride)
        count = tl.sum(sums)
    ends = tl.cumsum(sums, 0)
    first += RUN * tl.sum((ends <= entry).to(tl.int32))
    entry -= tl.max(tl.where(ends <= entry, ends, 0))
    request = first + tl.arange(0, RUN)
    counts = _segments(lens + request.to(tl.int64) * stride, request < batch)
    _write(row, first, counts, entry.to(tl.uint32), idle, batch)


@triton.jit
def schedule(
    lens: tl.tensor,
    out: tl.tensor,
    batch: tl.int32,
    parts: tl.int32,
    last_column: tl.int64,
    stride: tl.int64,
    out_stride: tl.int64,
) -> None:
    """Fetching cold code takes longer than running it, so a usual batch has a short path."""
    lens, row = lens + last_column, out + tl.program_id(0).to(tl.int64) * out_stride
    if batch <= RUN:
        request = tl.arange(0, RUN)
        counts = _segments(lens + request.to(tl.int64) * stride, request < batch)
        total = tl.sum(counts)
        entry = _share(parts, total)
        _write(row, 0, counts, entry, entry == total, batch)
    else:
        _among_many(lens, row, batch, parts, stride)


SPEC = Spec(schedule, (torch.int32, torch.int32), (), RUN.value // 32)


@planned
def _plan(lens: Tensor, block_size: int, parts: int, out: Any) -> Launch:
    _arguments.check_schedule(lens, block_size, parts, out)
    last_column = (lens.shape[1] - 1) * lens.stride(1) if lens.dim() == 2 else 0
    layout = last_column, lens.stride(0), 2 if out is None else strides("out", out)[0]
    return Launch(SPEC, lens.device, parts + 1, len(lens), parts, *layout)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_size: int, num_sms: int, *, out: Tensor | None = None
) -> Tensor:
    """Share out the keys of `paged_mqa_logits` evenly. A model's layers can use one schedule.

    Args:
        context_lens: int32 `(batch,)`, or `(batch, tokens)`, of which the last column counts.
        block_size: The cache's page size. The schedule is the same for all.
        num_sms: How many parts to make: the GPU's number of SMs.
        out: Written in place and returned.

    Returns:
        int32 `(num_sms + 1, 2)`: the request, and the segment of 256 keys in it, where each part
        begins. A part without work begins at `(batch, 0)`, and so does the last row.
    """
    if not runs_kernel("context_lens", context_lens):
        return reference.get_paged_mqa_logits_metadata(context_lens, block_size, num_sms, out=out)
    launch = _plan(context_lens, block_size, num_sms, out)
    out = output(out, (num_sms + 1, 2), torch.int32, context_lens)
    launch(context_lens, out)
    return out
