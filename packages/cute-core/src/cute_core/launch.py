"""Runs a `Launch`: on a GPU from the kernel cache, or through a test's hook."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from . import cache
from .device import Device, get_device, is_current, made_current, require_driver
from .errors import UnsupportedDeviceError
from .spec import Launch
from .tensors import CPU, CUDA

Run = Callable[[tuple[int, ...], int], None]


class _Hook(Protocol):
    """Stands in for a GPU whose memory is the host's. Only tests install one."""

    device: Device

    def run(self, launch: Launch, addresses: tuple[int, ...]) -> None: ...


_hook: _Hook | None = None


@contextmanager
def _hooked(hook: _Hook | None) -> Iterator[None]:
    global _hook
    previous, _hook = _hook, hook
    try:
        yield
    finally:
        _hook = previous


def runs_host_tensors() -> bool:
    return _hook is not None


def device_of(device_type: int, ordinal: int) -> Device:
    """The device that runs kernels on tensors with this DLPack device."""
    if device_type == CUDA:
        return get_device(ordinal)
    if device_type == CPU and _hook is not None:
        return _hook.device
    raise UnsupportedDeviceError(
        f"kernels take CUDA tensors (DLPack device type {CUDA}), got type {device_type}"
    )


def launcher(launch: Launch, device: Device, *later: Launch) -> Run:
    """A function of (tensor addresses by slot, stream) that enqueues `launch`.

    `later` launches follow it; their slots are its first ones. All the work that does not depend
    on addresses is done here, so keep the function.
    """
    if launch.grid == 0:
        return lambda addresses, stream: None
    hooked, launches = _hook is not None and device == _hook.device, (launch, *later)
    launches = tuple(one for one in launches if one.grid)
    run = _run_hooked(launches) if hooked else _run_on_gpu(launches, device)
    empty = [tensor is not None and 0 in tensor.shape for tensor in launch.tensors]
    if not any(empty):
        return run
    # Nothing is read from an empty tensor, but a tensor map still needs a valid address.
    stand_in = next(i for i, tensor in enumerate(launch.tensors) if tensor and not empty[i])
    slots = [stand_in if is_empty else i for i, is_empty in enumerate(empty)]
    return lambda addresses, stream: run(tuple(addresses[slot] for slot in slots), stream)


def _run_on_gpu(launches: tuple[Launch, ...], device: Device) -> Run:
    import tvm_ffi

    require_driver()
    if not launches[0].spec.proven:
        _warn_once(device.arch)
    calls = [(cache.load(x.spec), tvm_ffi.convert(x.words()), x.slots) for x in launches]
    ordinal = device.ordinal

    def run(addresses: tuple[int, ...], stream: int) -> None:
        if is_current(ordinal):
            for kernel, words, slots in calls:
                kernel(words, stream, *addresses[:slots])
        else:
            with made_current(ordinal):
                for kernel, words, slots in calls:
                    kernel(words, stream, *addresses[:slots])

    return run


@functools.cache
def _warn_once(arch: str) -> None:
    warnings.warn(
        f"this call's {arch} kernels are simulated only: their authors have never run them on this "
        "kind of GPU. Check them with `cute-attention selftest`.",
        stacklevel=2,
    )


def _run_hooked(launches: tuple[Launch, ...]) -> Run:
    def run(addresses: tuple[int, ...], stream: Any) -> None:
        assert _hook is not None
        for launch in launches:
            _hook.run(launch, addresses)

    return run
