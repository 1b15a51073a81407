"""Latent attention over all of a request's keys. `__all__` is what bindings need."""

from ..cache_formats import CACHE_FORMATS, WIDTHS, CacheFormat, format_named
from ..heuristics import ROW_CLASSES, narrowings_of, row_class
from .operation import MlaDecode
from .plan import MLA_DECODE
from .spec import kernel_spec

__all__ = [
    "CACHE_FORMATS",
    "MLA_DECODE",
    "ROW_CLASSES",
    "WIDTHS",
    "CacheFormat",
    "MlaDecode",
    "format_named",
    "kernel_spec",
    "narrowings_of",
    "row_class",
]
