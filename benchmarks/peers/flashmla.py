"""FlashMLA, as SGLang and vLLM build it."""

from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..batch import Batch, Layer
from ..stack import LayerCall

#: Each peer's module. Only SGLang's has a dense kernel for FP8.
BUILDS = {
    "flashmla": "sgl_kernel.flash_mla",
    "vllm-flashmla": "vllm.third_party.flashmla.flash_mla_interface",
}
FEWEST_SPARSE_HEADS = 64  # its callers pad to this


def decode(batch: Batch, build: str) -> LayerCall:
    """Over an FP8 cache, it takes an FP8 query."""
    module, shape = import_module(BUILDS[build]), batch.shape
    plan, splits = module.get_mla_metadata()  # the first call fills it, before the graph
    descales = {}
    if shape.is_fp8:
        rows = shape.max_queries * shape.heads
        plan, splits = module.get_mla_metadata(batch.lengths, rows, 1, is_fp8_kvcache=True)
        descales = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device="cuda"))

    def call(layer: Layer) -> Tensor:
        out, _ = module.flash_mla_with_kvcache(
            q=batch.with_batch_axis(layer.q_as_cache),
            k_cache=layer.k,
            block_table=batch.page_table,
            cache_seqlens=batch.lengths,
            head_dim_v=shape.v_dim,
            tile_scheduler_metadata=plan,
            num_splits=splits,
            softmax_scale=shape.scale,
            causal=shape.max_queries > 1,
            **descales,
        )
        return out

    return call


def sparse(batch: Batch, build: str) -> LayerCall:
    """Its prefill kernel, the only one for a 16-bit cache. Padding the heads is not timed."""
    module, shape = import_module(BUILDS[build]), batch.shape
    assert batch.slots is not None
    slots, spare = batch.slots[:, None], -shape.heads % FEWEST_SPARSE_HEADS
    padded = {id(layer): pad(layer.q, (0, 0, 0, spare)) for layer in batch.layers}

    def call(layer: Layer) -> Tensor:
        keys = layer.k.flatten(0, 1)
        out = module.flash_mla_sparse_fwd(padded[id(layer)], keys, slots, shape.scale)[0]
        return out[:, : shape.heads]

    return call
