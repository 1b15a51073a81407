"""What a launch needs to know of a DLPack tensor, read without importing its framework."""

import ctypes
import re
from collections.abc import Mapping
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from functools import cache
from math import prod
from typing import Any, NamedTuple

from .wrappers import refuse_wrapper, waited_for, wrapper_name

CPU, CUDA = 1, 2  # DLPack device types
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FP8_NAMES = {10: "float8_e4m3fn", 12: "float8_e5m2"}
E4M3, E5M2 = FP8_DTYPES = tuple(_FP8_NAMES.values())


def out_dtype(dtype: str) -> str:
    """Of attention's output, for queries of this dtype."""
    return "bfloat16" if dtype in FP8_DTYPES else dtype


@cache
def element_bytes(dtype: str) -> int:
    return int([*re.findall(r"\d+", dtype), 8][0]) // 8  # a bool's name has no number


class TensorInfo(NamedTuple):
    """A tensor less its address and device. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: str) -> "TensorInfo":
        return cls(shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.dtype)

    @property
    def solid_bytes(self) -> int:
        """So many bytes from its address on are surely its own: all of them, if it has no gaps."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1 if last + 1 == prod(self.shape) else 1) * self.element_bytes

    def with_rank(self, rank: int) -> "TensorInfo":
        """With leading axes of size 1, such as a batch for a ragged tensor."""
        added = rank - len(self.shape)
        return TensorInfo((1,) * added + self.shape, (0,) * added + self.strides, self.dtype)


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
    refuse_wrapper(name, wrapper_name(tensor := waited_for(tensor)))
    if (api := _exchange_api(tensor)) and api.describe:
        api.describe(tensor, ctypes.byref(raw := _DLTensor()))  # works whichever GPU is current
    else:
        on_gpu = tensor.__dlpack_device__()[0] == CUDA
        capsule = tensor.__dlpack__(stream=-1) if on_gpu else tensor.__dlpack__()  # -1: no sync
        raw = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    kind = _TYPE_NAMES.get(raw.code, f"code{raw.code}_")
    dtype = _FP8_NAMES.get(raw.code, kind if kind == "bool" else f"{kind}{raw.bits}")
    shape = tuple(raw.shape[: raw.ndim])
    strides = raw.strides[: raw.ndim] if raw.strides else TensorInfo.contiguous(shape, "").strides
    info = TensorInfo(shape, tuple(strides), dtype)
    return View(info, (raw.data or 0) + raw.byte_offset, (raw.device[0], raw.device[1]))


def views_of(tensors: Mapping[str, Any]) -> dict[str, View]:
    """Describe tensors that must all be on the first one's device."""
    views = {name: view(tensor, name) for name, tensor in tensors.items()}
    first, place = next((name, found.device) for name, found in views.items())
    for name, found in views.items():
        if found.device != place:
            raise ValueError(
                f"{name} must be on {first}'s DLPack device {place}, got {found.device}"
            )
    return views


def current_stream(tensor: Any, device: tuple[int, int]) -> int:
    """The stream that the tensor's framework is using, if it tells; else the default stream."""
    if device[0] != CUDA or not (api := _exchange_api(tensor)):
        return 0
    stream = c_void_p()
    api.current_stream(*device, ctypes.byref(stream))
    return stream.value or 0
