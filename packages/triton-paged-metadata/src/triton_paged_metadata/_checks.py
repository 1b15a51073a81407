"""Building blocks of argument checks. Each error names what came and what is wanted."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._formats import MOST
from ._wrappers import Wrapper, waited_for

ALIGN_BYTES = 16
Shape = tuple[int | str, ...]  # a name stands for any size


def expect(
    condition: bool, name: str, wanted: object, got: object, error: Any = ValueError
) -> None:
    if not condition:
        raise error(f"{name} must {wanted}, got {got}")


def check_flag(name: str, value: Any) -> None:
    is_flag = isinstance(value, Integral) or type(value).__name__ in ("bool", "bool_")  # NumPy's
    expect(is_flag, name, "be a bool", repr(value), TypeError)


def check_count(name: str, value: Any, least: int = 0) -> None:
    is_int = isinstance(value, Integral | torch.SymInt) and not isinstance(value, bool)
    expect(is_int, name, "be an int", type(value).__name__, TypeError)
    expect(least <= value <= MOST, name, f"be from {least} to {MOST}", value)


def check_tensor(
    name: str, x: Any, dtypes: Collection[torch.dtype], *shapes: Shape, beside: Any = None
) -> None:
    """`x` has one of the dtypes and one of the shapes, and is on the device of `beside`."""
    if isinstance(x, Wrapper):
        raise TypeError(f"{name} must be a plain strided tensor, got {x.description}")
    expect(isinstance(x, Tensor), name, "be a torch.Tensor", type(x).__name__, TypeError)
    plain = x.layout == torch.strided and not x.is_nested
    expect(plain, name, "be a plain strided tensor", "a sparse or nested one", TypeError)
    if beside is not None and x.device != beside.device:
        raise ValueError(f"{name} must be on the others' device {beside.device}, got {x.device}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if not any(_fits(x, shape) for shape in shapes):
        wanted = " or ".join(str(shape).replace("'", "") for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}, got {tuple(x.shape)}")


def _fits(x: Tensor, shape: Shape) -> bool:
    return x.dim() == len(shape) and all(
        isinstance(wanted, str) or size == wanted
        for size, wanted in zip(x.shape, shape, strict=True)
    )


def check_no_overlap(name: str, x: Tensor) -> None:
    reach = 0
    for stride, size in sorted((s, n) for n, s in zip(x.shape, x.stride(), strict=True) if n > 1):
        expect(stride > reach or 0 in x.shape, name, "not overlap itself", f"strides {x.stride()}")
        reach += stride * (size - 1)


def strides(name: str, x: Tensor, align: int = 1) -> tuple[int, ...]:
    """All but the last, which must be 1. They are multiples of `align`; an axis of size 1 has 0."""
    *outer, last = (s if n > 1 else 0 for n, s in zip(x.shape, x.stride(), strict=True))
    usable = (last == 1 or x.shape[-1] == 1) and all(s % align == 0 for s in outer)
    others = f" and others that are multiples of {align}" if align > 1 else ""
    expect(usable or 0 in x.shape, name, f"have a last stride of 1{others}", x.stride())
    return tuple(outer)


def check_address(name: str, x: Tensor, align: int = ALIGN_BYTES) -> None:
    address = (x if type(x) is Tensor else waited_for(x)).data_ptr()
    if address % align:
        raise ValueError(
            f"{name} must start at a multiple of {align} bytes, got address {address:#x}"
        )


def refuse_gradients(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None
        if dual or (x.requires_grad and torch.is_grad_enabled()):
            raise NotImplementedError(
                f"this operation has no backward pass, and {name} requires a gradient: "
                "use torch.no_grad(), or detach it"
            )
