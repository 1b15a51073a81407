"""The sparse models' indexer. It has no backend, so some of vLLM's functions are rebound.

Those of DeepGEMM always are. For the usual steps of the usual models, `indexer_steps` also replaces
the function that calls them, and with it the top-k. The cache writes stay vLLM's, as they are fused
with the rotary embedding.
"""

import sys
from collections.abc import Iterable
from typing import Any

from vllm.config import get_layers_from_vllm_config
from vllm.utils import deep_gemm

from ...compat import vllm as ours
from .. import _limits
from .._warm_up import WarmUp
from . import indexer_steps
from .backend import logger
from .sparse import Routing

#: They go together, as the schedule that the last one makes is for the second.
FUNCTIONS = "fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits", "get_paged_mqa_logits_metadata"
_LEAST_POOLED_HEADS = 32  # vLLM pads fewer


def rebind(name: str, function: Any) -> None:
    """In every module of vLLM that has imported it, or will."""
    present = getattr(deep_gemm, name)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is present:
            setattr(module, name, function)


def take_over(vllm_config: Any, calls: WarmUp, page_sizes: Iterable[int]) -> None:
    """For the rest of the worker's process."""
    for name in FUNCTIONS:
        rebind(name, getattr(ours, name))
    model = vllm_config.model_config.hf_text_config
    formats = indexer_steps.Formats.of(vllm_config)
    heads = model.index_n_heads
    if getattr(model, "index_kpool", 1) > 1:  # GLM-5.3, whose page size is chosen later
        heads, page_sizes = max(heads, _LEAST_POOLED_HEADS), deep_gemm.get_paged_mqa_page_sizes()
    for page_size in page_sizes:
        calls.indexer_logits(
            heads=heads,
            dim=model.index_head_dim,
            scale_format=formats.scales,
            weights_dtype=formats.weights,
            logits_dtype=formats.logits,
            page_size=page_size,
        )
    if Routing.of(vllm_config) is None:
        logger.info_once("CUTE runs the indexer's logits. Its top-k stays vLLM's.")
    else:
        logger.info_once("CUTE runs the indexer's logits and top-k.")
        _take_over_steps(vllm_config)
        calls.topk(k=model.index_topk, dtype=formats.logits)


def _take_over_steps(vllm_config: Any) -> None:
    """Only such a model's worker imports these."""
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
    from vllm.models.deepseek_v32 import attention

    from . import queries

    if _limits.gpu().arch == "sm_90a":  # vLLM has a good kernel for Blackwell
        attention.fused_q = queries.fused_q
    attention.sparse_attn_indexer = indexer_steps.sparse_attn_indexer
    for cache in get_layers_from_vllm_config(vllm_config, DeepseekV32IndexerCache).values():
        cache.get_attn_backend = lambda: indexer_steps.IndexerBackend
