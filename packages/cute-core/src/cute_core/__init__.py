"""Building blocks for CuTe DSL attention kernels. Importing this does not import the DSL."""

from . import fast_math
from .attention.sequences import Sequences, Span
from .attention.variants import Alibi, RelativeBias, Sigmoid, SoftCap, TraceError, Variant, where
from .errors import CompileError, UnsupportedDeviceError
from .record import Address, Long, Record, Static
from .runtime.cache import clear as clear_cache
from .runtime.cache import folder as cache_folder
from .runtime.precompiling import precompile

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
