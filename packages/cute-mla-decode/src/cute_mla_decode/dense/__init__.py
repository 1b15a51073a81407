"""Latent attention over all of a request's keys. `__all__` is what bindings need."""

from ..heuristics import ROW_CLASSES, row_class
from ..sizes import KEY, LATENT, ROTARY
from .operation import MlaDecode
from .plan import MLA_DECODE
from .spec import kernel_spec

__all__ = [
    "KEY",
    "LATENT",
    "MLA_DECODE",
    "ROTARY",
    "ROW_CLASSES",
    "MlaDecode",
    "kernel_spec",
    "row_class",
]
