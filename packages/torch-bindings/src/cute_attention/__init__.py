"""Fast attention kernels for PyTorch."""

from cute_core import CompileError, UnsupportedDeviceError

from . import reference
from ._attention import attention
from ._precompile import precompile

__all__ = ["CompileError", "UnsupportedDeviceError", "attention", "precompile", "reference"]
