"""DeepSeek-V4 and V4.1. Their layers choose no backend, so their calls of FlashMLA are rebound.

The caches, the compressor and the lists of slots stay vLLM's. `indexer` has the indexer's logits.
"""

import sys
from typing import Any

from torch import Tensor
from vllm import envs

from .._deepseek_v4 import FlashMla, Layer

FUNCTIONS = "flash_mla_with_kvcache", "flash_mla_sparse_fwd"
#: Each has a class of this name. Its subclasses have fused kernels of their own.
_MODULES = "vllm.models.deepseek_v4.nvidia.flashmla", "vllm.models.deepseek_v41.nvidia.flashmla"
_CLASS = "DeepseekV4FlashMLAAttention"
_CANDIDATE_SCORERS = "CandidateIndexer", "SparseMQAIndexer"  # Hopper's and Blackwell's


def is_ours(layer: Any) -> bool:
    return type(layer).__module__ in _MODULES and type(layer).__name__ == _CLASS


def kind_of(layer: Any) -> Layer:
    is_v41 = type(layer).__module__ == _MODULES[1]
    window = "v41" if is_v41 and layer.kv_mxfp8 else "v4"
    compressed = "v41_fp4" if layer.kv_cache_dtype == "nvfp4_ds_mla" else window
    has_two = layer.compress_ratio > (0 if is_v41 else 1)  # V4 gives a ratio of 1 for none
    return Layer(layer.n_local_heads, window, compressed if has_two else None)


def indexer_page_sizes(layers: list[Any]) -> set[int]:
    """In compressed keys, of layers that have an indexer."""
    return {
        tokens // cache.compress_ratio
        for cache in (layer.indexer.k_cache for layer in layers)
        for tokens in cache.get_attn_backend().get_supported_kernel_block_sizes()
    }


def scores_only_candidates(layer: Any) -> bool:
    """V4.1's later indexers do, with other kernels than those that `indexer` rebinds."""
    return type(layer.indexer.indexer_op).__name__ in _CANDIDATE_SCORERS


def take_over(layer: Any) -> None:
    """The functions are rebound for the rest of the worker's process."""
    ours = FlashMla(kind_of(layer).kv_format, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))
    for name in FUNCTIONS:
        setattr(sys.modules[type(layer).__module__], name, getattr(ours, name))
    stock, heads = type(layer).forward_mqa, layer.n_local_heads

    def forward_mqa(q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        """vLLM pads both buffers to 64 or 128 heads, and reads only the real ones back."""
        stock(layer, q[:, :heads], kv, positions, output[:, :heads])

    layer.forward_mqa = forward_mqa
