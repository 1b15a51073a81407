"""In plain PyTorch, those of vLLM's CUDA kernels that lie around attention: cache writes, gathers
and top-k. They have the names and the arguments of `vllm._custom_ops`."""

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from vllm.distributed import get_dcp_group
from vllm.forward_context import get_forward_context
from vllm.utils import deep_gemm

from cute_attention import reference

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _store(cache, slots, rows, kv_cache_dtype, scale):
    """`cache` starts with the axes (pages, page size). A slot of -1 is padding."""
    if kv_cache_dtype in FP8:
        largest = torch.finfo(FP8[kv_cache_dtype]).max
        scaled = rows.float() / scale.reshape(-1, 1)
        rows = scaled.clamp(-largest, largest).to(FP8[kv_cache_dtype]).view(torch.uint8)
        cache = cache.view(torch.uint8)
    used, size = slots >= 0, cache.shape[1]
    cache[slots[used] // size, slots[used] % size] = rows[: len(slots)][used]


def _places(page_size, block_table, offsets, starts=None):
    """The page and row of each token of the requests that `offsets` pack."""
    counts = offsets.diff().long()
    request = torch.arange(len(counts)).repeat_interleave(counts)
    position = torch.arange(len(request)) - offsets[request]
    position += 0 if starts is None else starts[request]
    return block_table[request, position // page_size].long(), position % page_size


def reshape_and_cache_flash(key, value, k_cache, v_cache, slots, kv_cache_dtype, k_scale, v_scale):
    _store(k_cache, slots, key, kv_cache_dtype, k_scale)
    _store(v_cache, slots, value, kv_cache_dtype, v_scale)


def write_gqa_cache(key, value, cache, slots, k_scale, v_scale):
    """In place of our own kernel, which the interpreter would run token by token."""
    name = next((name for name, dtype in FP8.items() if dtype == cache.dtype), "auto")
    caches = cache.transpose(1, 2).tensor_split((key.shape[-1],), dim=-1)
    reshape_and_cache_flash(key, value, *caches, slots, name, k_scale, v_scale)


def concat_and_cache_mla(latent, rotary, cache, slots, kv_cache_dtype, scale, skip_scale=False):
    rows = torch.cat([latent, rotary], dim=-1)[: len(slots)]
    if kv_cache_dtype == "fp8_ds_mla":
        reference.append_mla_cache(cache, rows, slots)
    else:
        _store(cache, slots, rows, kv_cache_dtype, scale)


def cp_gather_cache(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts=None):
    rows = src_cache[_places(src_cache.shape[1], block_table, cu_seq_lens, seq_starts)]
    dst[: len(rows)] = rows


def cp_gather_and_upconvert_fp8_kv_cache(
    src_cache, dst, block_table, workspace_starts, batch_size, seq_starts=None
):
    records = src_cache[_places(src_cache.shape[1], block_table, workspace_starts, seq_starts)]
    latent, scales, rotary = (x.contiguous() for x in records.split([512, 16, 128], dim=-1))
    scales = scales.view(torch.float32).repeat_interleave(128, dim=-1)
    dst[:, :512] = latent.view(torch.float8_e4m3fn).float() * scales
    dst[:, 512:] = rotary.view(torch.bfloat16)


def indexer_k_quant_and_cache(k, kv_cache, slot_mapping, quant_block_size, kv_cache_dtype):
    reference.append_indexer_cache(
        kv_cache,
        k,
        slot_mapping,
        power_of_two_scales=kv_cache_dtype == "ue8m0",  # but stored as a float32
        scale_format="ue8m0" if kv_cache_dtype == "mxfp8" else "float32",
    )


def cp_gather_indexer_k_quant_cache(kv_cache, dst_k, dst_scale, block_table, cu_seq_lens):
    (pages, size, _), dim = kv_cache.shape, dst_k.shape[1]
    keys, scales = kv_cache.flatten(1).split([size * dim, size * 4], dim=1)
    places = _places(size, block_table, cu_seq_lens)
    count = len(places[0])
    dst_k.view(torch.uint8)[:count] = keys.view(pages, size, dim)[places]
    dst_scale.view(torch.uint8)[:count] = scales.view(pages, size, 4)[places]


def top_k_per_row_prefill(logits, starts, ends, out, rows, stride0, stride1, k):
    out.copy_(reference.topk_indices(logits, ends - starts, k, starts=starts))


def top_k_per_row_decode(logits, next_n, seq_lens, out, rows, stride0, stride1, k):
    out.copy_(reference.topk_indices(logits, seq_lens.flatten(), k))


def _merge_ranks_top_k(logits, lists, k, rank, ranks, interleave, row_starts=None, **unused):
    """Each rank's lists of its own keys become the best of all ranks', as positions."""
    if ranks == 1:
        return
    columns = lists.clamp(min=0) + (0 if row_starts is None else row_starts[:, None])
    scores = logits.gather(1, columns.long().clamp(max=logits.shape[1] - 1)).float()
    positions = (lists // interleave * ranks + rank) * interleave + lists % interleave
    own = scores.masked_fill(lists < 0, -torch.inf), positions.masked_fill(lists < 0, -1)
    scores, positions = (get_dcp_group().all_gather(x, dim=1) for x in own)
    lists.copy_(positions.gather(1, scores.argsort(descending=True, stable=True)[:, :k]))


def _quantise_rows(x, group_size, column_major_scales, use_ue8m0):
    """vLLM has this in Triton, but the interpreter would take a minute over a prompt's heads."""
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    scales = scales.log2().ceil().exp2() if use_ue8m0 else scales
    return (x / scales).to(torch.float8_e4m3fn), scales


_STAND_INS = (
    reshape_and_cache_flash,
    concat_and_cache_mla,
    cp_gather_cache,
    cp_gather_and_upconvert_fp8_kv_cache,
    indexer_k_quant_and_cache,
    cp_gather_indexer_k_quant_cache,
    top_k_per_row_prefill,
    top_k_per_row_decode,
)


def _splat(builder, block_type, scalar, splat=InterpreterBuilder.create_splat):
    """The interpreter gives a comparison its operands' type, so a broadcast one becomes integers.

    Triton 3.9's then refuses that as a mask. Its compiler has no such fault.
    """
    if scalar.data.dtype == bool:
        scalar = TensorHandle(scalar.data, tl.int1)
    return splat(builder, block_type, scalar)


def install():
    from vllm import _custom_ops
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.model_executor.models import deepseek_v2

    from cute_attention.integrations.vllm import cache_write

    cache_write.write = write_gqa_cache
    for function in _STAND_INS:
        setattr(_custom_ops, function.__name__, function)
    deepseek_v2.per_token_group_quant_fp8 = _quantise_rows
    sparse_attn_indexer._merge_dcp_topk_global = _merge_ranks_top_k
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # With either feature, vLLM would ask its CPU extension to pack the weights.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.cuda.get_device_capability = lambda device=None: (9, 0)  # vLLM's Triton backend asks
    InterpretedFunction.constexprs = ()  # vLLM counts them, to launch a compiled kernel again
    InterpreterBuilder.create_splat = _splat
    SparseAttnIndexer.forward_cpu = SparseAttnIndexer.forward_cuda


def call_the_indexer_as_on_a_gpu(monkeypatch):
    """There the layer writes the keys, then calls a function by its name."""
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.models.deepseek_v32 import attention

    from cute_attention.integrations.vllm import sparse

    def forward(self, hidden_states, q, k, weights):
        name, cache = self.k_cache.prefix, self.k_cache.kv_cache
        if (context := get_forward_context()).attn_metadata is not None:
            slots = context.slot_mapping[name]
            scales = "mxfp8" if deep_gemm.mqa_logits_use_mx_scales() else self.scale_fmt
            indexer_k_quant_and_cache(k[: len(slots)], cache, slots, 128, scales)
        return attention.sparse_attn_indexer(
            hidden_states, name, cache, q, None, None, weights, self.quant_block_size,
            self.scale_fmt, self.topk_tokens, self.head_dim, self.max_model_len,
            self.max_total_seq_len, self.topk_indices_buffer, skip_k_cache_insert=True,
            use_pcp=False, pcp_shard_decode_requests=False, logits_dtype=self.logits_dtype,
            dense_mha_metadata_layer_name=self.dense_mha_metadata_layer_name,
        )  # fmt: skip

    monkeypatch.setattr(sparse, "_ROUTED_LAYER", "MLAAttention")
    monkeypatch.setattr(SparseAttnIndexer, "forward", forward)
