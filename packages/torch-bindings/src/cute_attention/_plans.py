"""Keeps launch plans by signature.

All checking and planning depends on shapes, strides and options alone, so it is done once for each
such signature. A model's layers share one, and a repeated call only reads addresses.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from cute_core.device import Device
from cute_core.launch import device_of
from cute_core.tensors import CPU, CUDA
from cute_core.variants.binding import PLAIN, Bound

P = TypeVar("P")

_MAX_PLANS = 1024


def gpu_of(x: Tensor) -> Device:
    return device_of(CUDA if x.is_cuda else CPU, x.get_device())


Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


def is_current(gpu: int) -> bool:
    """`gpu` is -1 for the CPU."""
    return gpu >= 0 and gpu == torch._C._cuda_getDevice()


def allocate(layout: Layout, dtype: torch.dtype, device: torch.device, current: bool) -> Tensor:
    """On the current GPU, by the short cut that Inductor's code takes: it halves the time."""
    if current:
        return torch._C._dynamo.guards._empty_strided_cuda(*layout, dtype)  # type: ignore
    return torch.empty_strided(*layout, dtype=dtype, device=device)


def run_with_workspace(
    run: Callable[[Sequence[int], int], None],
    addresses: list[int],
    stream: int,
    size: int,
    device: torch.device,
    current: bool,
) -> None:
    """As the last address. Freed, it stays the stream's or the graph's until the kernels end."""
    if not current:
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        return run([*addresses[:-1], workspace.data_ptr()], stream)
    # The allocator itself, as making a tensor would be a tenth of the call.
    addresses[-1] = torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
    try:
        run(addresses, stream)
    finally:
        torch._C._cuda_cudaCachingAllocator_raw_delete(addresses[-1])


class Plans(Generic[P]):
    def __init__(self, make: Callable[[tuple[Any, ...], tuple[Any, ...], Bound], P]) -> None:
        self._make = make
        self._known: dict[tuple[Any, ...], P] = {}

    def get(self, tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound = PLAIN) -> P:
        key: tuple[Any, ...] | None = None
        try:
            parts: list[Any] = [options] if variant is PLAIN else [options, *variant[:3]]
            for x in tensors + variant.tensors:  # flat, as nested tuples are slower
                parts += (None,) if x is None else (x.shape, x.stride(), x.dtype, x.device)
            return self._known[key := tuple(parts)]
        except KeyError:
            pass
        except (AttributeError, TypeError, RuntimeError):  # planning says what is wrong
            key = None
        plan = self._make(tensors, options, variant)
        if len(self._known) >= _MAX_PLANS:
            self._known.clear()
        if key is not None:
            self._known[key] = plan
        return plan
