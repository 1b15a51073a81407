"""The sparse models' indexer. It has no backend, so vLLM's calls of DeepGEMM are rebound.

The cache writes and the top-k stay vLLM's: its writes are fused with the rotary embedding.
"""

import sys
from typing import Any

import torch
from vllm.utils import deep_gemm

from ...compat import vllm as ours
from .. import _limits
from .._warm_up import INDEXER_PAGE_SIZE, WarmUp

#: They go together, as the schedule that the last one makes is for the second.
FUNCTIONS = "fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits", "get_paged_mqa_logits_metadata"
_LEAST_POOLED_HEADS = 32  # vLLM pads fewer


def why_not(vllm_config: Any) -> str | None:
    attention, model = vllm_config.attention_config, vllm_config.model_config.hf_text_config
    if (cache := attention.resolve_indexer_kv_dtype("fp8")) != "fp8":
        return f"indexer_kv_dtype must be fp8, got {cache}"
    return _limits.why_not_indexer(model.index_n_heads, model.index_head_dim)


def rebind(name: str, function: Any) -> None:
    """In every module of vLLM that has imported it, or will."""
    present = getattr(deep_gemm, name)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is present:
            setattr(module, name, function)


def take_over(vllm_config: Any, calls: WarmUp) -> None:
    """For the rest of the worker's process."""
    for name in FUNCTIONS:
        rebind(name, getattr(ours, name))
    model = vllm_config.model_config.hf_text_config
    dtype = getattr(torch, vllm_config.attention_config.resolve_indexer_logits_dtype("float32"))
    on_blackwell = deep_gemm.mqa_logits_use_mx_scales()
    heads, page_sizes = model.index_n_heads, (INDEXER_PAGE_SIZE,)
    if getattr(model, "index_kpool", 1) > 1:  # GLM-5.3, whose page size is chosen later
        heads, page_sizes = max(heads, _LEAST_POOLED_HEADS), deep_gemm.get_paged_mqa_page_sizes()
    for page_size in page_sizes:
        calls.indexer_logits(
            heads=heads,
            dim=model.index_head_dim,
            scale_format="ue8m0" if on_blackwell else "float32",
            weights_dtype=dtype if on_blackwell else torch.float32,
            logits_dtype=dtype,
            page_size=page_size,
        )
