"""Describes and checks PyTorch tensors in the kernel packages' terms."""

from typing import Any

import torch

from cute_core.tensors import TensorInfo
from cute_fmha_prefill.problem import Problem, Tensors, Window, check_options, check_shapes


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensors: Tensors, causal: bool, window: Window | None, scale: float | None) -> Problem:
    """The call as a problem that has a meaning; whether a kernel can run it is checked later."""
    check_options(causal, window, scale)
    infos: list[TensorInfo | None] = []
    for name, x in zip(Tensors._fields, tensors, strict=True):
        if x is None and name not in ("q", "k", "v"):
            infos.append(None)
            continue
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
        if x.device != tensors.q.device:
            raise ValueError(f"{name} must be on q's device {tensors.q.device}, got {x.device}")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a plain strided tensor, got a sparse or nested one")
        infos.append(TensorInfo(tuple(x.shape), x.stride(), dtype_name(x.dtype)))
    problem = Problem(Tensors(*infos), causal, window and (window[0], window[1]), scale)
    check_shapes(problem)
    return problem


def _first(bad: torch.Tensor) -> int | None:
    return int(bad.nonzero()[0]) if bad.any() else None


def check_values(tensors: Tensors) -> None:
    """Name the first offset or length that a kernel would have to clamp. This waits for the GPU."""
    for side in ("q", "k"):
        room: Any = getattr(tensors, side).shape[-3]
        if (offsets := getattr(tensors, f"cu_seqlens_{side}")) is not None:
            floor = torch.cat([offsets.new_zeros(1), offsets[:-1]])
            if (i := _first((offsets < floor) | (offsets > room))) is not None:
                raise ValueError(
                    f"cu_seqlens_{side}[{i}] must be from {int(floor[i])} "
                    f"to {side}'s {room} tokens, got {int(offsets[i])}"
                )
            room = offsets.diff()
        used = getattr(tensors, f"seqused_{side}")
        if used is not None and (i := _first(used > room)) is not None:
            limit = room if isinstance(room, int) else int(room[i])
            raise ValueError(
                f"seqused_{side}[{i}] must be at most the request's {limit} tokens, "
                f"got {int(used[i])}"
            )
