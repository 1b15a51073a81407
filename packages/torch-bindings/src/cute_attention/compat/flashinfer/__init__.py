"""FlashInfer 0.7.8's wrappers for prefill and latent attention.

The LSE is `(tokens, heads)` and in base 2 by default, and `-inf` for a row without keys.
"""

from ._cute_dsl import BatchMLADecodeCuteDSLWrapper, BatchPrefillCuteDSLWrapper
from ._mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from ._paged import BatchPrefillWithPagedKVCacheWrapper
from ._ragged import BatchPrefillWithRaggedKVCacheWrapper
from ._trtllm import trtllm_batch_decode_with_kv_cache_mla

__all__ = [
    "BatchMLADecodeCuteDSLWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillCuteDSLWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "MLAPlanMetadata",
    "trtllm_batch_decode_with_kv_cache_mla",
]
