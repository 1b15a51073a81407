"""Keeps launch plans by signature.

All checking and planning depends on shapes, strides and options alone, so it is done once for each
such signature. A model's layers share one, and a repeated call only reads addresses.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from cute_core.device import Device
from cute_core.launch import device_of
from cute_core.tensors import CPU, CUDA
from cute_core.variants.binding import PLAIN, Bound

P = TypeVar("P")

Check = Callable[[tuple[Any, ...]], bool]

_MAX_PLANS = 1024

# Looking these up would add a microsecond to every call. A build without CUDA lacks them.
_C: Any = vars(torch._C)
_current_gpu, _current_stream = _C.get("_cuda_getDevice"), _C.get("_cuda_getCurrentRawStream")
_take = _C.get("_cuda_cudaCachingAllocator_raw_alloc")
_give_back = _C.get("_cuda_cudaCachingAllocator_raw_delete")
_empty = _C["_dynamo"].guards._empty_strided_cuda
mark_written = _C["_increment_version"]


def gpu_of(x: Tensor) -> Device:
    return device_of(CUDA if x.is_cuda else CPU, x.get_device())


Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


def stream_of(gpu: int) -> tuple[int, bool]:
    """Its current stream, and whether it is the current GPU. `gpu` is -1 for the CPU."""
    return (0, False) if gpu < 0 else (_current_stream(gpu), gpu == _current_gpu())


def allocate(layout: Layout, dtype: torch.dtype, device: torch.device, current: bool) -> Tensor:
    """On the current GPU, by the short cut that Inductor's code takes: it halves the time."""
    if current:
        return _empty(layout[0], layout[1], dtype)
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
    addresses[-1] = _take(size, stream)
    try:
        run(addresses, stream)
    finally:
        _give_back(addresses[-1])


def _check_like(tensors: tuple[Any, ...]) -> Check:
    """Dynamo's test for these tensors' signatures, which is quicker than reading them in Python.

    It takes neither None nor the same tensor twice, so those are tested by identity.
    """
    firsts = {id(x): i for i, x in reversed(list(enumerate(tensors))) if x is not None}
    places = [(i, firsts.get(id(x))) for i, x in enumerate(tensors)]
    twins = [(i, first) for i, first in places if first not in (None, i)]
    own, absent = _picker(firsts.values()), _picker(i for i, first in places if first is None)
    sizes: Any = [list(x.shape) for x in own(tensors)]
    strides: Any = [list(x.stride()) for x in own(tensors)]
    guards = torch._C._dynamo.guards.TensorGuards(
        *own(tensors), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    nones, check = absent(tensors), guards.check

    def matches(given: tuple[Any, ...]) -> bool:
        for i, first in twins:
            if given[i] is not given[first]:
                return False
        for x in (present := own(given)):
            if x is None or x.is_nested:  # a nested one makes the guards abort the process
                return False
        return absent(given) == nones and check(*present)

    return matches


def _picker(places: Iterable[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    chosen = tuple(places)
    return itemgetter(*chosen) if len(chosen) > 1 else lambda x: tuple(x[i] for i in chosen)


class Plans(Generic[P]):
    def __init__(self, make: Callable[[tuple[Any, ...], tuple[Any, ...], Bound], P]) -> None:
        self._make = make
        # By signature; the latest to have been used with some options is also under those.
        self._known: dict[tuple[Any, ...], tuple[P, Check]] = {}

    def get(self, tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound = PLAIN) -> P:
        key: tuple[Any, ...] | None = None
        every, known = tensors + variant.tensors, self._known
        try:
            head = (options,) if variant is PLAIN else (options, *variant[:3])
            if (entry := known.get(head)) and entry[1](every):
                return entry[0]
            parts: list[Any] = [*head]
            for x in every:  # flat, as nested tuples are slower
                parts += (None,) if x is None else (x.shape, x.stride(), x.dtype, x.device)
            if entry := known.get(key := tuple(parts)):
                if not entry[1](every):  # it also tests what plans ignore, like inference mode
                    entry = known[key] = entry[0], _check_like(every)
                known[head] = entry
                return entry[0]
        except (AttributeError, TypeError, ValueError, RuntimeError):  # planning says what is wrong
            key = None
        plan = self._make(tensors, options, variant)
        if len(known) >= _MAX_PLANS:
            known.clear()
        if key is not None:
            known[key] = known[head] = plan, _check_like(every)
        return plan
