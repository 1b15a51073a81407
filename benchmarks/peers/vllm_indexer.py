"""What vLLM's sparse decode step needs beside its top-k and FlashMLA."""

from importlib import import_module
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor

_POSITIONS = 128  # of a program


def deep_gemm() -> ModuleType:
    """With programmatic dependent launch, which vLLM turns on."""
    module = import_module("deep_gemm")
    if hasattr(module, "set_pdl"):
        module.set_pdl(True)
    return module


@triton.jit
def _look_up(
    positions: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    table_stride: tl.tensor,
    REQUEST_POSITIONS: tl.constexpr,
    PAGE: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * POSITIONS
    position = tl.load(positions + first + tl.arange(0, POSITIONS))
    ids = table + first // REQUEST_POSITIONS * table_stride
    page = tl.load(ids + position // PAGE, position >= 0)
    slot = tl.where(position >= 0, page * PAGE + position % PAGE, -1)
    tl.store(slots + first + tl.arange(0, POSITIONS), slot)


def to_slots(positions: Tensor, table: Tensor, page: int) -> Tensor:
    """Stands in for vLLM's conversion, which imports only with the whole engine.

    That is a Triton kernel with the same grid. It also reads each row's request, and checks bounds.
    """
    slots, each = torch.empty_like(positions), positions.numel() // len(table)
    grid = (positions.numel() // _POSITIONS,)
    _look_up[grid](positions, table, slots, table.stride(0), each, page, _POSITIONS)
    return slots
