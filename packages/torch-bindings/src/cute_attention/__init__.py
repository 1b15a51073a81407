"""Fast attention kernels for PyTorch."""

from cute_core import (
    Alibi,
    CompileError,
    RelativeBias,
    Sigmoid,
    SoftCap,
    TraceError,
    UnsupportedDeviceError,
    Variant,
    where,
)

from . import reference
from ._attention import attention
from ._merge import merge_states
from ._mla import mla_decode, mla_workspace_bytes
from ._precompile import precompile

__all__ = [
    "Alibi",
    "CompileError",
    "RelativeBias",
    "Sigmoid",
    "SoftCap",
    "TraceError",
    "UnsupportedDeviceError",
    "Variant",
    "attention",
    "merge_states",
    "mla_decode",
    "mla_workspace_bytes",
    "precompile",
    "reference",
    "where",
]
