"""The indexer of sparse attention in Triton: schedule, logits, top-k and cache writes."""

from . import reference
from ._append import append_indexer_cache, append_mla_cache
from ._csr import page_table_from_csr
from ._formats import MISSING_INDEX
from ._logits import mqa_logits, paged_mqa_logits
from ._precompile import precompile
from ._schedule import get_paged_mqa_logits_metadata
from ._topk import topk_indices

__all__ = [
    "MISSING_INDEX",
    "append_indexer_cache",
    "append_mla_cache",
    "get_paged_mqa_logits_metadata",
    "mqa_logits",
    "page_table_from_csr",
    "paged_mqa_logits",
    "precompile",
    "reference",
    "topk_indices",
]
