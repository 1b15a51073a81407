"""What a launch needs to know of a DLPack tensor, read without importing its framework."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from math import prod
from typing import Any, NamedTuple

CPU, CUDA = 1, 2  # DLPack device types
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class TensorInfo(NamedTuple):
    """A tensor less its address and device. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: str) -> "TensorInfo":
        return cls(shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


class View(NamedTuple):
    info: TensorInfo
    address: int
    device: tuple[int, int]  # DLPack device type and index


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("unused", c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, POINTER(_DLTensor))),
        ("current_stream", ctypes.PYFUNCTYPE(c_int32, c_int32, c_int32, POINTER(c_void_p))),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _exchange_api(tensor: Any) -> _ExchangeApi | None:
    capsule = getattr(type(tensor), "__dlpack_c_exchange_api__", None)
    api = capsule and _ExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    return api if api and api.version[0] == 1 else None


def view(tensor: Any, name: str) -> View:
    """Describe `tensor`, which the caller keeps alive. `name` is for the error message."""
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"{name} must be a DLPack tensor, got {type(tensor).__name__}")
    if getattr(tensor, "requires_grad", False):
        raise NotImplementedError(
            f"{name} requires a gradient, and the kernels give none: detach it"
        )
    if (api := _exchange_api(tensor)) and api.describe:
        api.describe(tensor, ctypes.byref(raw := _DLTensor()))  # works whichever GPU is current
    else:
        on_gpu = tensor.__dlpack_device__()[0] == CUDA
        capsule = tensor.__dlpack__(stream=-1) if on_gpu else tensor.__dlpack__()  # -1: no sync
        raw = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = f"{_TYPE_NAMES.get(raw.code, f'code{raw.code}_')}{raw.bits}"
    info = TensorInfo.contiguous(tuple(raw.shape[: raw.ndim]), dtype)
    if raw.strides:
        info = info._replace(strides=tuple(raw.strides[: raw.ndim]))
    return View(info, (raw.data or 0) + raw.byte_offset, (raw.device[0], raw.device[1]))


def current_stream(tensor: Any, device: tuple[int, int]) -> int:
    """The stream that the tensor's framework is using, if it tells; else the default stream."""
    if device[0] != CUDA or not (api := _exchange_api(tensor)):
        return 0
    stream = c_void_p()
    api.current_stream(*device, ctypes.byref(stream))
    return stream.value or 0
