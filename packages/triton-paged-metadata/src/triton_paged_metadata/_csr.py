"""`page_table_from_csr`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _arguments, _validate, reference
from ._checks import strides
from ._launch import Launch, Spec, output, planned, runs_kernel

_BLOCK = 1024


@triton.jit
def page_table(
    indptr: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    width: tl.int32,
    indptr_stride: tl.int64,
    indices_stride: tl.int64,
    out_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    request = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(indptr + request * indptr_stride)
    end = tl.minimum(tl.load(indptr + (request + 1) * indptr_stride), count)
    entry = tl.where(start < 0, count, start).to(tl.int64) + column
    ids = tl.load(indices + entry * indices_stride, entry < end, other=-1)
    tl.store(out + request * out_stride + column, ids, column < width)


SPEC = Spec(page_table, (torch.int32,) * 3, (_BLOCK,), 4)


@planned
def _plan(indptr: Tensor, indices: Tensor, width: int, out: Any) -> Launch:
    batch = _arguments.check_csr(indptr, indices, width, out)[0]
    layout = indptr.stride(0), indices.stride(0), width if out is None else strides("out", out)[0]
    programs = batch * triton.cdiv(width, _BLOCK)
    return Launch(SPEC, indptr.device, programs, len(indices), width, *layout)


def page_table_from_csr(
    indptr: Tensor,
    indices: Tensor,
    width: int,
    *,
    out: Tensor | None = None,
    validate: bool = False,
) -> Tensor:
    """Turn lists of pages into a page table.

    Args:
        indptr: int32 `(batch + 1,)`: where each request's list starts, then where the last ends.
        indices: int32 `(pages,)`: the lists. A page outside them is -1, as is a whole list that
            starts outside.
        width: The table's. A longer list is cut, and a shorter one is padded with -1. A request
            whose length needs a page that the table lacks gets NaN from the kernels that read it.
        out: Written in place and returned.
        validate: Raise for a list that is out of range or too long. This waits for the GPU.

    Returns:
        int32 `(batch, width)`.
    """
    if validate:
        _arguments.check_csr(indptr, indices, width, out)
        _validate.check_offsets(indptr, len(indices), width)
    if not runs_kernel("indptr", indptr):
        return reference.page_table_from_csr(indptr, indices, width, out=out)
    launch = _plan(indptr, indices, width, out)
    out = output(out, (indptr.shape[0] - 1, width), torch.int32, indptr)
    launch(indptr, indices, out)
    return out
