"""FlashInfer's wrappers, and its build of TensorRT-LLM's XQA. Each compiles on its first call."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch, Layer
from ..case import int32
from ..stack import LayerCall


@cache
def _workspace(owner: str) -> Tensor:
    """XQA has its own, as it keeps semaphores there."""
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def _pages(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    keys_in_last_page = (batch.lengths - 1) % batch.shape.page + 1
    return batch.page_offsets, batch.page_list, keys_in_last_page


def _planned(wrapper: Any, batch: Batch, *offsets: Tensor, **options: Any) -> LayerCall:
    shape = batch.shape
    wrapper.plan(
        *offsets,
        *_pages(batch),
        shape.heads,
        shape.kv_heads,
        shape.qk_dim,
        shape.page,
        window_left=shape.window_left,
        sm_scale=shape.scale,
        q_data_type=shape.q_dtype,
        kv_data_type=shape.kv_dtype,
        o_data_type=torch.bfloat16,
        **options,
    )
    return lambda layer: wrapper.run(layer.q, (layer.k, layer.v))


def prefill(batch: Batch, backend: str) -> LayerCall:
    make = import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper
    wrapper = make(_workspace("wrappers"), kv_layout="NHD", backend=backend)
    return _planned(wrapper, batch, batch.cu_seqlens_q, causal=True)


def decode(batch: Batch, for_any_lengths: bool) -> LayerCall:
    """On tensor cores. An engine's graph needs the plan that serves any lengths."""
    make = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
    offsets, pages, last = (x.clone() if for_any_lengths else None for x in _pages(batch))
    wrapper = make(
        _workspace("wrappers"),
        kv_layout="NHD",
        use_cuda_graph=for_any_lengths,
        use_tensor_cores=True,
        paged_kv_indptr_buffer=offsets,
        paged_kv_indices_buffer=pages,
        paged_kv_last_page_len_buffer=last,
        backend="fa2",
    )
    return _planned(wrapper, batch)


def _causal_bits(requests: int, tokens: int) -> Tensor:
    """A word for each query, whose bit j says that it sees its request's draft token j."""
    words = int32([[[(2 << query) - 1] for query in range(tokens)]] * requests)
    return words.view(torch.uint16)


def xqa(batch: Batch) -> LayerCall:
    """It has no plan. It takes a 16-bit query, and over an FP8 cache rounds that itself."""
    run, shape = import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache, batch.shape
    options = {
        "workspace_buffer": _workspace("xqa"),
        "block_tables": batch.page_table,
        "seq_lens": batch.lengths,
        "max_seq_len": shape.max_keys,
        "bmm1_scale": shape.scale,
        "window_left": shape.window_left,
        "sinks": None if batch.sink is None else batch.sink.float(),
        "q_len_per_req": shape.max_queries,
        "mask": _causal_bits(shape.requests, shape.max_queries) if shape.max_queries > 1 else None,
    }
    return lambda layer: run(layer.q_bf16, (layer.k, layer.v), **options)


def mla(batch: Batch) -> LayerCall:
    make, shape = import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper, batch.shape
    wrapper = make(_workspace("wrappers"), backend="fa3")
    wrapper.plan(
        qo_indptr=batch.cu_seqlens_q,
        kv_indptr=batch.page_offsets,
        kv_indices=batch.page_list,
        kv_len_arr=batch.lengths,
        num_heads=shape.heads,
        head_dim_ckv=shape.v_dim,
        head_dim_kpe=shape.qk_dim - shape.v_dim,
        page_size=shape.page,
        causal=True,
        sm_scale=shape.scale,
        q_data_type=shape.q_dtype,
        kv_data_type=shape.kv_dtype,
    )

    def call(layer: Layer) -> Tensor:
        q_latent, q_rotary = layer.q.tensor_split([shape.v_dim], dim=-1)
        latent, rotary = layer.k.squeeze(2).tensor_split([shape.v_dim], dim=-1)
        return wrapper.run(q_nope=q_latent, q_pe=q_rotary, ckv_cache=latent, kpe_cache=rotary)

    return call
