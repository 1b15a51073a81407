"""Argument checks that the kernel packages share. Each error names what came and what is wanted."""

from numbers import Integral, Real
from typing import Any

from .tensors import TensorInfo

ALIGN_BYTES = 16
_MAX_STRIDE_BYTES = 1 << 40  # what TMA takes


def expect(
    condition: bool, name: str, wanted: object, got: object, error: Any = ValueError
) -> None:
    if not condition:
        raise error(f"{name} must {wanted}, got {got}")


def check_flag(name: str, value: Any) -> None:
    is_flag = isinstance(value, Integral) or type(value).__name__ in ("bool", "bool_")  # NumPy's
    expect(is_flag, name, "be a bool", repr(value), TypeError)


def check_scale(scale: Any) -> None:
    if scale is not None:
        expect(isinstance(scale, Real), "scale", "be a number or None", repr(scale), TypeError)
        expect(1e-30 <= scale <= 1e30, "scale", "be positive, from 1e-30 to 1e30", scale)


def check_lengths(name: str, x: TensorInfo, batch: int, extra: int) -> None:
    """Lengths, or with one `extra` entry, offsets."""
    expect(x.dtype == "int32", name, "be int32", x.dtype, TypeError)
    wanted = "have shape (batch + 1,)" if extra else "have shape (batch,)"
    expect(len(x.shape) == 1 and x.shape[0] >= extra, name, wanted, x.shape)
    expect(x.shape == (batch + extra,), name, f"{wanted} = {(batch + extra,)}", x.shape)


def check_output(name: str, x: TensorInfo, shape: tuple[int, ...]) -> None:
    expect(x.shape == shape, name, f"have shape {shape}", x.shape)
    reach = 0
    for stride, size in sorted(
        (abs(s), n) for n, s in zip(x.shape, x.strides, strict=True) if n > 1
    ):
        expect(stride > reach or 0 in shape, name, "not overlap itself", f"strides {x.strides}")
        reach += stride * (size - 1)


def check_contiguous(name: str, x: TensorInfo) -> None:
    """For a tensor with one axis."""
    expect(x.shape[0] <= 1 or x.strides == (1,), name, "be contiguous", f"strides {x.strides}")


def check_strides(name: str, x: TensorInfo) -> None:
    """Rows must be contiguous, and a multiple of `ALIGN_BYTES` apart."""
    align, limit = ALIGN_BYTES // x.element_bytes, _MAX_STRIDE_BYTES // x.element_bytes
    outer = [stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1]
    usable = x.strides[-1] == 1 and all(0 <= s < limit and s % align == 0 for s in outer)
    wanted = f"have a last stride of 1 and others that are non-negative multiples of {align}"
    expect(usable or 0 in x.shape, name, wanted, x.strides)


def check_address(name: str, address: int) -> None:
    wanted = f"start at a multiple of {ALIGN_BYTES} bytes"
    expect(address % ALIGN_BYTES == 0, name, wanted, f"address {address:#x}")
