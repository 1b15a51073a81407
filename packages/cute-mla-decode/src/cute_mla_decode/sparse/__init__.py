"""Latent attention over each token's top-k keys. `__all__` is what bindings need."""

from ..cache_formats import CACHE_FORMATS, LIKE_QUERY, PACKED_FP8, CacheFormat
from ..sizes import MISSING_INDEX
from .operation import SparseMla
from .plan import SPARSE_MLA
from .spec import kernel_spec

__all__ = [
    "CACHE_FORMATS",
    "LIKE_QUERY",
    "MISSING_INDEX",
    "PACKED_FP8",
    "SPARSE_MLA",
    "CacheFormat",
    "SparseMla",
    "kernel_spec",
]
