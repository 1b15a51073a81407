"""FlashMLA in the backends `flashmla` and `dsa`, FlashInfer in `dsa`, and DeepGEMM in the indexer.

Most hooks are on those backends, not on the libraries, which other models call with other formats.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType
from torch import Tensor

from ..._ops.sparse import sparse_mla
from ...compat import deep_gemm, flashinfer
from ...compat import sglang as ours
from .hooks import hook, warn_once

_DENSE = "sglang.srt.layers.attention.flashmla_backend.FlashMLABackend"
_SPARSE_MODULE = "sglang.srt.layers.attention.dsa_backend"
_SPARSE = f"{_SPARSE_MODULE}.DeepseekSparseAttnBackend"
_INDEXER = "sglang.srt.layers.attention.dsa.utils"


def take_over_dense() -> None:
    hook(f"{_DENSE}._call_get_mla_metadata", _plan)
    hook(f"{_DENSE}._call_flash_mla_with_kvcache", _dense_decode)


def take_over_sparse() -> None:
    hook(f"{_SPARSE}._call_get_mla_metadata", _plan)
    hook(f"{_SPARSE}._dcp_flashmla_sched_meta", _no_plan)
    hook(f"{_SPARSE}._call_flash_mla_with_kvcache", _sparse_decode)
    hook(f"{_SPARSE}._call_flash_mla_sparse_fwd", _sparse_prefill)
    # SGLang would pad the heads to 64 or 128, or pack tokens to fill those.
    hook(f"{_SPARSE_MODULE}._flashmla_kv_padded_heads", _unpadded)
    hook(f"{_SPARSE}.__init__", _pad_no_prefill, HookType.AFTER)


def take_over_trtllm() -> None:
    """The kernel `trtllm` of the backend `dsa`, which is the default on Blackwell."""
    hook("flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla", _trtllm, HookType.AROUND)


def take_over_indexer() -> None:
    """The three go together, as the schedule is for the paged logits."""
    hook(f"{_INDEXER}.resolve_paged_mqa_logits_metadata_fn", _find_schedule)
    hook(f"{_INDEXER}.resolve_fp8_paged_mqa_logits_fn", _find_paged_logits)
    hook(f"{_INDEXER}.resolve_fp8_mqa_logits_fn", _find_logits)
    hook(f"{_INDEXER}.fp8_mqa_logits_bf16", _bf16_logits)


def has_bf16_prefill_logits() -> bool:
    """As `SGLANG_DSA_INDEXER_BF16_LOGITS` asks."""
    from sglang.srt.layers.attention.dsa.utils import use_bf16_indexer_logits

    return use_bf16_indexer_logits()


def _plan(backend: Any, *arguments: Any, **keywords: Any) -> Any:
    return ours.get_mla_metadata(*arguments, **keywords)


def _no_plan(backend: Any, *arguments: Any) -> None:
    return None


def _dense_decode(backend: Any, *, block_table: Tensor, **keywords: Any) -> Any:
    """The table is the first columns of a wider buffer, and in a graph's capture only one of them.

    FlashMLA ignores the width, but to our kernels a key past the table is NaN.
    """
    requests, width = len(block_table), block_table.stride(0)
    whole_rows = block_table.as_strided((requests, width), (width, 1))
    return ours.flash_mla_with_kvcache(block_table=whole_rows, **keywords)


def _sparse_decode(backend: Any, **keywords: Any) -> Any:
    return ours.flash_mla_with_kvcache(**keywords)


def _trtllm(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Only sparse calls are the backend `dsa`'s. One that we refuse has written nothing."""
    if keywords.get("sparse_mla_top_k"):
        try:
            return flashinfer.trtllm_batch_decode_with_kv_cache_mla(*arguments, **keywords)
        except NotImplementedError as refusal:
            warn_once(f"CUTE leaves some calls to FlashInfer: {refusal}.")
    return stock(*arguments, **keywords)


def _sparse_prefill(
    backend: Any,
    *,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
) -> tuple[Tensor, None, None]:
    """The backend drops the largest scores and the LSE, and the former would cost a launch."""
    out = sparse_mla(
        q,
        kv,
        indices[:, 0],
        topk_length=topk_length,
        scale=sm_scale,
        sink=attn_sink,
        batch_invariant=backend.num_splits == 1,
    )
    return out, None, None


def _unpadded(num_heads: int) -> int:
    return num_heads


def _pad_no_prefill(result: None, backend: Any, *arguments: Any, **keywords: Any) -> None:
    backend.flashmla_sparse_head_padding = 1
    backend.sparse_prefill_small_heads = False
    backend.flashmla_prefill_token_packing = False


def _bf16_logits(q: Tensor, kv: Any, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """SGLang would round the weights to bf16 first, which takes a launch and gains nothing here."""
    return deep_gemm.fp8_fp4_mqa_logits(
        q, kv, weights, starts, ends, clean_logits=False, logits_dtype=torch.bfloat16
    )


def _find_schedule() -> Any:
    return deep_gemm.get_paged_mqa_logits_metadata


def _find_paged_logits() -> Any:
    return deep_gemm.fp8_paged_mqa_logits


def _find_logits() -> Any:
    return deep_gemm.fp8_mqa_logits
