"""`get_paged_mqa_logits_metadata`. Each row of the schedule has a program, which finds it alone."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _arguments, _formats, reference
from ._checks import strides
from ._launch import Launch, Spec, output, planned, runs_kernel

SEGMENT = tl.constexpr(_formats.SEGMENT)


@triton.jit
def _segments(
    lens: tl.tensor, request: tl.tensor, batch: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    length = tl.load(lens + request.to(tl.int64) * stride, request < batch, other=0)
    return tl.where(length > 0, (length - 1) // SEGMENT + 1, 0).to(tl.int64)


@triton.jit
def _skip(
    lens: tl.tensor,
    first: tl.tensor,
    entry: tl.tensor,
    batch: tl.tensor,
    stride: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Passes runs of requests that end before `entry`, which counts from request `first`."""
    going = first + STEP < batch
    while going:
        count = tl.sum(_segments(lens, first + tl.arange(0, STEP), batch, stride))
        passed = count <= entry
        first, entry = tl.where(passed, first + STEP, first), tl.where(passed, entry - count, entry)
        going = passed & (first + STEP < batch)
    return first, entry


@triton.jit
def schedule(
    lens: tl.tensor,
    out: tl.tensor,
    batch: tl.int32,
    parts: tl.int32,
    last_column: tl.int64,
    stride: tl.int64,
    out_stride: tl.int64,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    part, lens = tl.program_id(0).to(tl.int64), lens + last_column
    counts = _segments(lens, tl.arange(0, NARROW), batch, stride)
    total = tl.sum(counts)
    for first in range(NARROW, batch, WIDE):
        total += tl.sum(_segments(lens, first + tl.arange(0, WIDE), batch, stride))
    entry = part * (total // parts) + tl.minimum(part, total % parts)
    request, idle = tl.arange(0, NARROW), entry == total
    if batch > NARROW:
        begin, entry = _skip(lens, tl.full((), 0, tl.int32), entry, batch, stride, WIDE)
        begin, entry = _skip(lens, begin, entry, batch, stride, NARROW)
        request += begin
        counts = _segments(lens, request, batch, stride)
    # The one thread whose request holds the entry writes it.
    segment = entry - (tl.cumsum(counts, 0) - counts)
    holds = (segment >= 0) & (segment < counts)
    row = out + part * out_stride + tl.zeros_like(request)
    tl.store(row, request, holds)
    tl.store(row + 1, segment.to(tl.int32), holds)
    if idle:
        tl.store(out + part * out_stride, batch)
        tl.store(out + part * out_stride + 1, 0)


SPEC = Spec(schedule, (torch.int32, torch.int32), (4096, 256), 8)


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
