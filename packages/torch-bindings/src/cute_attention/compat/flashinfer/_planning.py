"""What a wrapper keeps between `plan` and `run`, and the forms of its results."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import LOG2_E, Hint


class Buffers:
    """A plan's int32 arrays on the device. For a CUDA graph, each keeps its address."""

    def __init__(self, workspace: Tensor, fixed: bool, **given: Tensor | None) -> None:
        self.device, self.fixed = workspace.device, fixed
        self.kept = {name: x for name, x in given.items() if fixed and x is not None}
        for name, x in self.kept.items():
            if x.dtype != torch.int32 or x.dim() != 1 or x.device != self.device:
                got = f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
                raise ValueError(f"{name}'s buffer must be 1-D int32 on {self.device}, got {got}")

    def moved(self, name: str, x: Tensor, non_blocking: bool = True) -> Tensor:
        if x.is_floating_point():
            raise TypeError(f"{name} must hold integers, got {x.dtype}")
        return x.to(self.device, torch.int32, non_blocking and self.device.type == "cuda")

    def hold(self, name: str, x: Tensor, non_blocking: bool = True, up_to: bool = False) -> Tensor:
        """With `up_to`, `x` may fill only the start of its buffer."""
        x = self.moved(name, x, non_blocking).flatten()
        if not self.fixed:
            return x.contiguous()
        if name not in self.kept:
            self.kept[name] = x.new_empty(len(x))
        buffer = self.kept[name]
        if len(x) > len(buffer) or (len(x) < len(buffer) and not up_to):
            wanted = f"{'at most ' * up_to}{len(buffer)} entries with use_cuda_graph"
            raise ValueError(f"{name} must have {wanted}, got {len(x)}")
        buffer[: len(x)].copy_(x)
        return buffer


class Wrapper:
    _buffers: Buffers

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers.fixed

    def reset_workspace_buffer(
        self, float_workspace_buffer: Hint, int_workspace_buffer: Hint
    ) -> None:
        """Does nothing: a call takes what it needs from PyTorch's allocator."""


def planned(plan: Any) -> Any:
    if plan is None:
        raise RuntimeError("plan() must succeed before run()")
    return plan


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def check_page_size(name: str, cache: Tensor, size: int) -> None:
    if cache.dim() < 3 or cache.shape[1] != size:
        got = f"shape {tuple(cache.shape)}, tokens second"
        raise ValueError(f"{name} must have pages of {size} as planned, got {got}")


def check_out_dtype(name: str, dtype: torch.dtype | str | None, q: Tensor) -> None:
    ours = torch.bfloat16 if q.itemsize == 1 else q.dtype
    if dtype is not None and (getattr(torch, dtype) if isinstance(dtype, str) else dtype) != ours:
        raise NotImplementedError(f"{name} must be {ours} for a query of {q.dtype}, got {dtype}")


def check_lse(buffer: Tensor | None, q: Tensor, *shapes: tuple[int, ...]) -> None:
    if buffer is not None and (
        buffer.shape not in shapes or buffer.dtype != torch.float32 or buffer.device != q.device
    ):
        wanted = f"float32 of shape {' or '.join(str(tuple(x)) for x in shapes)} on {q.device}"
        got = f"{buffer.dtype} of shape {tuple(buffer.shape)} on {buffer.device}"
        raise ValueError(f"lse must be {wanted}, got {got}")


def converted(lse: Tensor, buffer: Tensor | None, natural: bool) -> Tensor:
    """Contiguous or in `buffer`, and in the base that is asked for, by one kernel in inference."""
    if buffer is None and natural:
        return lse.contiguous()
    buffer = lse.new_empty(lse.shape) if buffer is None else buffer
    factor = 1.0 if natural else LOG2_E
    return buffer.copy_(lse * factor) if lse.requires_grad else torch.mul(lse, factor, out=buffer)
