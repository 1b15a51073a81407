"""Building blocks for CuTe DSL attention kernels. Importing this does not import the DSL."""

from . import fast_math
from .cache import clear as clear_cache
from .cache import folder as cache_folder
from .errors import CompileError, UnsupportedDeviceError
from .precompiling import precompile
from .record import Address, Long, Record, Static
from .sequences import Sequences, Span
from .variants import Alibi, RelativeBias, Sigmoid, SoftCap, TraceError, Variant, where

__all__ = [
    "Address",
    "Alibi",
    "CompileError",
    "Long",
    "Record",
    "RelativeBias",
    "Sequences",
    "Sigmoid",
    "SoftCap",
    "Span",
    "Static",
    "TraceError",
    "UnsupportedDeviceError",
    "Variant",
    "cache_folder",
    "clear_cache",
    "fast_math",
    "precompile",
    "where",
]
