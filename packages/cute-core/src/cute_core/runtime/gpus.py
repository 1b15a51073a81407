"""GPUs, asked through the CUDA driver so that no framework and no context is needed."""

import ctypes
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from functools import cache
from typing import Any, NamedTuple

from ..errors import UnsupportedDeviceError
from .architectures import arch_of

# CUdevice_attribute
_SM_COUNT, _MEMORY_KHZ, _BUS_BITS, _L2_BYTES, _MAJOR, _MINOR = 16, 36, 37, 38, 75, 76
_LIBRARY = "libcuda.so.1"
_OLDEST_DRIVER = 13000
_OnePointer = c_void_p * 1  # quicker than `byref`


class Device(NamedTuple):
    ordinal: int
    name: str
    arch: str  # as the compiler names it: "sm_90a"
    sm_count: int
    l2_bytes: int
    memory_gbps: int = 1 << 20  # nominal; by default more than the SMs can take

    @classmethod
    def any_of(cls, arch: str) -> "Device":
        """For a spec's example, whose numbers do not matter."""
        return cls(ordinal=0, name="", arch=arch, sm_count=2, l2_bytes=0)


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(function: str, *args: Any) -> None:
    if status := getattr(_driver(), function)(*args):
        raise RuntimeError(f"{function} failed with CUDA error {status}")


def _ask(function: str, *args: int) -> int:
    answer = c_int()
    _call(function, byref(answer), *args)
    return answer.value


def device_count() -> int:
    return _ask("cuDeviceGetCount") if _driver() else 0


@cache
def get_device(ordinal: int = 0) -> Device:
    if not 0 <= ordinal < device_count():
        raise UnsupportedDeviceError(f"there is no CUDA GPU {ordinal}: found {device_count()}")
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), ordinal)
    major, minor, sm_count, l2_bytes, khz, bits = (
        _ask("cuDeviceGetAttribute", attribute, ordinal)
        for attribute in (_MAJOR, _MINOR, _SM_COUNT, _L2_BYTES, _MEMORY_KHZ, _BUS_BITS)
    )
    gbps = 2 * khz * bits // 8 // 10**6  # two transfers a cycle
    return Device(ordinal, name.value.decode(), arch_of(major, minor), sm_count, l2_bytes, gbps)


def architectures_present() -> list[str]:
    """Those of the GPUs. Another process asks: after `cuInit`, a forked child cannot use CUDA."""
    script = (
        f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import device_count, get_device; "
        "print('\\n', *(get_device(i).arch for i in range(device_count())))"
    )
    command = [sys.executable, "-c", script, *sys.path]
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    return list(dict.fromkeys(printed.splitlines()[-1].split()))


def require_driver() -> None:
    if (version := _ask("cuDriverGetVersion")) < _OLDEST_DRIVER:
        raise UnsupportedDeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}; "
            "the kernels need CUDA 13 (driver 580 or later)"
        )


@cache
def context_test(ordinal: int) -> Callable[[], bool]:
    """Tells whether the calling thread has a context, and on that GPU. A new thread has none."""
    get_current = ctypes.PyDLL(_LIBRARY).cuCtxGetCurrent  # too short to release the GIL for
    # Frameworks use the primary context. It is retained here, so no other gets its handle.
    _call("cuDevicePrimaryCtxGetState", ordinal, byref(c_int()), byref(is_active := c_int()))
    primary = _primary_context(ordinal).value if is_active.value else None

    def is_current() -> bool:
        get_current(context := _OnePointer())
        if not (handle := context[0]):  # then asking for its GPU is an error
            return False
        return handle == primary or _ask("cuCtxGetDevice") == ordinal

    return is_current


@cache
def _primary_context(ordinal: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), ordinal)
    return context


@contextmanager
def made_current(ordinal: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
