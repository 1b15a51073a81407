"""Lets a test put a simulator in the GPU's place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from ..errors import UnsupportedDeviceError
from .gpus import Device, get_device
from .spec import Launch
from .tensors import CPU, CUDA


class Hook(Protocol):
    """Stands in for a GPU whose memory is the host's."""

    device: Device
    counter: int  # the address of its one stream's tile counter

    def run(self, launch: Launch, addresses: Mapping[str, int]) -> None: ...


installed: Hook | None = None


@contextmanager
def hooked(hook: Hook | None) -> Iterator[None]:
    global installed
    previous, installed = installed, hook
    try:
        yield
    finally:
        installed = previous


def runs_host_tensors() -> bool:
    return installed is not None


def device_of(device_type: int, ordinal: int) -> Device:
    """The device that runs kernels on tensors with this DLPack device."""
    if device_type == CUDA:
        return get_device(ordinal)
    if device_type == CPU and installed is not None:
        return installed.device
    raise UnsupportedDeviceError(
        f"kernels take CUDA tensors (DLPack device type {CUDA}), got type {device_type}"
    )


def numbered_gpu(ordinal: int) -> Device:
    return get_device(ordinal) if installed is None else installed.device
