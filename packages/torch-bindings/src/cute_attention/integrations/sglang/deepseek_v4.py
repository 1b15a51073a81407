"""FlashMLA in the backend `dsv4`, for DeepSeek-V4 and V4.1; and DeepGEMM in V4's indexer.

The caches, the compressor and the window's lists of slots stay SGLang's.
"""

from collections import Counter
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec

from ...compat import deep_gemm
from ...compat.sglang import get_mla_metadata
from .. import _limits
from .._deepseek_v4 import FlashMla, Layer
from .hooks import hook

_LIBRARY = "sglang.kernels.ops.attention.flash_mla_interface"
_BACKEND_MODULE = "sglang.srt.layers.attention.deepseek_v4_backend"
_MODEL_LAYER = "sglang.srt.models.deepseek_v4.MqaAttentionBase"
#: By SGLang's `KVLayout`.
_FORMATS = {
    "v4": "v4",
    "v41": "v41_apart",
    "v41_fp4": "v41_fp4_apart",
    "v41_new": "v41",
    "v41_fp4_new": "v41_fp4",
}
_PADDED_HEADS = 64
_V4_INDEXER, _V41_INDEXER = "C4Indexer", "DeepseekV41Indexer"
_OWN_SCHEDULE = "sglang.kernels.ops.attention.dsv4.get_paged_mqa_logits_metadata"
_OTHER_LOGITS = "SGLANG_OPT_USE_TILELANG_INDEXER", "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH"

_ours: FlashMla  # a model and its draft have one layout


def why_not() -> str | None:
    kernels = get_exec().kernel
    if kernels.dsv4_attn_backend not in ("auto", "flashmla"):
        return f"--dsv4-attn-backend must be flashmla, got {kernels.dsv4_attn_backend}"
    if kernels.dsv4_prefill_backend not in ("auto", "flashmla_sparse"):
        return f"--dsv4-prefill-backend must be flashmla_sparse, got {kernels.dsv4_prefill_backend}"
    return None


def layers_of(runner: Any, modules: list[Any]) -> Counter[Layer]:
    """`modules` are the model's `RadixAttention`."""
    pool = runner.token_to_kv_pool
    window = _FORMATS[pool.get_swa_key_layout().value]
    found: Counter[Layer] = Counter()
    for module in modules:
        compressed = None
        if not runner.is_draft_worker and pool.layer_mapping[module.layer_id].compress_ratio:
            compressed = _FORMATS[pool.get_extra_key_layout(module.layer_id).value]
        heads = module.tp_q_head_num
        if runner.is_draft_worker and runner.spec_algorithm.is_dspark():  # it pads them itself
            heads = max(heads, _PADDED_HEADS)
        found[Layer(heads, window, compressed)] += 1
    return found


def take_over(runner: Any, *, deterministic: bool) -> None:
    global _ours
    _ours = FlashMla(_FORMATS[runner.token_to_kv_pool.get_swa_key_layout().value], deterministic)
    hook(f"{_LIBRARY}.get_mla_metadata", get_mla_metadata)
    hook(f"{_LIBRARY}.flash_mla_with_kvcache", _decode)
    hook(f"{_LIBRARY}.flash_mla_sparse_fwd", _prefill)
    hook(f"{_MODEL_LAYER}._kernel_num_heads", _unpadded)
    # On Blackwell, V4.1 would make FlashMLA's schedule itself, or decode with a kernel of its own.
    hook(f"{_BACKEND_MODULE}._maybe_precompute_flashmla_sched_meta", _decline)
    hook(f"{_BACKEND_MODULE}.can_use_swapab_attention", _decline)


def indexers_of(model: Any) -> list[Any]:
    return [x for x in model.modules() if type(x).__name__ in (_V4_INDEXER, _V41_INDEXER)]


def why_not_indexers(indexers: list[Any]) -> str | None:
    if any(type(x).__name__ == _V41_INDEXER or x.use_fp4_indexer for x in indexers):
        return "its cache must be FP8, got FP4"
    for name in _OTHER_LOGITS:
        if getattr(envs, name).get():
            return f"{name} is set"
    return _limits.why_not_indexer(indexers[0].n_heads, indexers[0].head_dim)


def take_over_indexer() -> None:
    """The backend imports these at each call, so the hooks are on the libraries."""
    hook(_OWN_SCHEDULE, deep_gemm.get_paged_mqa_logits_metadata)
    for name in ("get_paged_mqa_logits_metadata", "fp8_paged_mqa_logits", "fp8_mqa_logits"):
        hook(f"deep_gemm.{name}", getattr(deep_gemm, name))


def _decode(**keywords: Any) -> Any:
    return _ours.flash_mla_with_kvcache(**keywords)


def _prefill(**keywords: Any) -> Any:
    return _ours.flash_mla_sparse_fwd(**keywords)


def _unpadded(layer: Any, num_tokens: int) -> int:
    return layer.n_local_heads


def _decline(*arguments: Any, **keywords: Any) -> bool:
    return False
