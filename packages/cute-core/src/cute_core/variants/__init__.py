"""Changes to attention, written in plain Python.

`values` and `tracing` turn a variant's hooks into a `program`, `arguments` carries its numbers and
tensors to a kernel, and `emit`, the only module that imports the DSL, puts it there.
"""

from .builtin import Alibi, RelativeBias, Sigmoid, SoftCap
from .values import TraceError, where
from .variant import Variant, Variants

__all__ = [
    "Alibi",
    "RelativeBias",
    "Sigmoid",
    "SoftCap",
    "TraceError",
    "Variant",
    "Variants",
    "where",
]
