"""Every operation in plain PyTorch: the definition of right, and what CPU tensors run on.

It computes in float32, or in float64 for float64 inputs, on any device, and is differentiable.
"""

from triton_paged_metadata.reference import (
    append_indexer_cache,
    append_mla_cache,
    get_paged_mqa_logits_metadata,
    mqa_logits,
    page_table_from_csr,
    paged_mqa_logits,
    topk_indices,
)

from ._attention import attention
from ._latent import mla_decode
from ._merge import merge_states
from ._sparse import sparse_mla

__all__ = [
    "append_indexer_cache",
    "append_mla_cache",
    "attention",
    "get_paged_mqa_logits_metadata",
    "merge_states",
    "mla_decode",
    "mqa_logits",
    "page_table_from_csr",
    "paged_mqa_logits",
    "sparse_mla",
    "topk_indices",
]
