"""Latent attention over the indexer's top-k keys, as in DeepSeek-V3.2, GLM-5 and GLM-5.3.

Prompts that are no longer than k go to `mla_prefill`. The heads are not padded. In the usual steps,
the kernel finds the listed positions in the page table; in others, vLLM turns them into slots.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention import sparse_mla_attention as base
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from cute_mla_decode.dense import CACHE_FORMATS

from ..._ops.sparse import sparse_mla
from .. import _limits
from .._limits import PACKED_FORMATS
from .._warm_up import WarmUp
from . import mla_prefill
from .backend import PLAIN_CACHES, CuteBackend
from .mla import why_not_width
from .mla_prefill import ExpandingImpl, Expansion
from .steps import Requests, Step, are_plain, shared_fields, upload

PACKED_FP8 = "fp8_ds_mla"
_OTHER_NAMES_OF_PACKED_FP8 = "fp8", "fp8_e4m3"
#: Up to this, a request is not worth expanding its keys for; see `mla`.
_MOST_ABSORBED_TOKENS = 128
#: That of DeepSeek-V3.2 and GLM-5. It calls the indexer by a name that can be rebound.
_ROUTED_LAYER = "DeepseekV32Attention"


def why_not_indexer(vllm_config: Any) -> str | None:
    attention, model = vllm_config.attention_config, vllm_config.model_config.hf_text_config
    if (cache := attention.resolve_indexer_kv_dtype("fp8")) != "fp8":
        return f"indexer_kv_dtype must be fp8, got {cache}"
    return _limits.why_not_indexer(model.index_n_heads, model.index_head_dim)


class Routing(NamedTuple):
    """What this layer's builder and the indexer's must agree on, as vLLM's own would."""

    top_k: int
    may_expand: bool
    shares_out_prefills: bool  # between the ranks, by tokens

    @classmethod
    def of(cls, vllm_config: Any) -> "Routing | None":
        """None if all steps are left to vLLM's builders. Drafts hide lengths from the host."""
        every = vllm_config.compilation_config.static_forward_context
        layers = {name: x for name, x in every.items() if hasattr(x, "kv_b_proj")}
        if (
            vllm_config.speculative_config is not None
            or {type(x).__name__ for x in layers.values()} != {_ROUTED_LAYER}
            or not are_plain(vllm_config, list(layers))
            or not all(isinstance(x.impl, SparseImpl) for x in layers.values())
            or why_not_indexer(vllm_config)
        ):
            return None
        return cls(
            top_k=vllm_config.model_config.hf_text_config.index_topk,
            may_expand=all(x.prefill_backend is not None for x in layers.values())
            and not vllm_config.attention_config.sparse_mla_force_mqa,
            shares_out_prefills=any(x.use_shardq for x in layers.values()),
        )

    def takes(self, batch: Any) -> bool:
        """Tokens may be padding only in a decode step, where each is a request without keys."""
        if batch.max_query_len == 1:
            return batch.num_actual_tokens == batch.num_reqs > 0
        tokens = batch.query_start_loc_cpu.numpy()[-1]
        return batch.num_actual_tokens == tokens > 0 and not self.shares_out_prefills

    def split(self, step: Step) -> tuple[Step, Step]:
        """The requests that are absorbed in any case, and the prompts."""
        return step.split(_MOST_ABSORBED_TOKENS)

    def expands(self, prompts: Step) -> bool:
        """Only if all of them keep all their keys. They then need no lists."""
        return self.may_expand and prompts.tokens > 0 and prompts.lengths.max() <= self.top_k


@dataclass(kw_only=True)
class SparseMetadata(base.SparseMLACommonMetadata):
    expansion: Expansion | None = None
    requests: Requests | None = None  # the absorbed ones, unless vLLM finds their slots
    visible_keys: Tensor | None = None  # of their tokens: our top-k puts unused entries last


class SparseBuilder(base.SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Each token has a list of its own, so the ranks' shards need no mask.
        self._init_reorder_batch_threshold(
            _MOST_ABSORBED_TOKENS, supports_spec_as_decode=True, supports_dcp_with_varlen=True
        )
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1
        self._routing = Routing.of(vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseMetadata:
        batch = common_attn_metadata
        if self._routing is None or not self._routing.takes(batch):
            return super().build(common_prefix_len, batch, fast_build)
        decodes, decode_tokens = batch.num_reqs, batch.num_actual_tokens
        visible_keys, expansion, prefill = batch.seq_lens, None, None
        if batch.max_query_len > 1:
            absorbed = Step.of(batch)
            short, prompts = self._routing.split(absorbed)
            if self._routing.expands(prompts):
                if (expansion := Expansion.of(self, batch, prompts)) is None:
                    return super().build(common_prefix_len, batch, fast_build)
                route = base.SparseMLAPrefillRoute.DENSE_MHA
                prefill = base.SparseMLAPrefillMetadata(**expansion.as_vllms(batch), route=route)
                absorbed = short
            decodes, decode_tokens = len(absorbed.lengths), absorbed.tokens
            (visible_keys,) = upload(absorbed.visible_keys(), device=self.device)
        return SparseMetadata(
            **shared_fields(batch, decodes=decodes, decode_tokens=decode_tokens),
            block_table=batch.block_table_tensor,
            req_id_per_token=None,
            prefill=prefill,
            expansion=expansion,
            requests=Requests.leading(batch, decodes),
            visible_keys=visible_keys,
        )

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Only each token's request is not read from the runner's own buffers."""
        if tokens := metadata.num_decode_tokens:
            requests = metadata.req_id_per_token
            compute_token_to_req_indices(metadata.query_start_loc, requests, tokens, tokens)


class SparseImpl(ExpandingImpl, base.SparseMLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False
    supports_shardq = True  # a long prefill may be shared out by tokens, each with all heads
    group_conversion_decode_only = True  # sharing slots between layers costs a second stream

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        self._format = CACHE_FORMATS[f"{self.kv_lora_rank}+{self.qk_rope_head_dim}"]
        if self.kv_cache_dtype == PACKED_FP8:
            self._format = CACHE_FORMATS[PACKED_FORMATS[self.head_size]]
            # vLLM's gather of packed keys, for a prefill, always writes rotary channels.
            self.supports_dense_mha_prefill = self.qk_rope_head_dim > 0
        mla_prefill.make_default()

    def record_logical_topk_ready(self) -> None:
        """The event is only for layers that share their lists' slots."""
        if self.index_group is not None and self.index_group.num_layers > 1:
            super().record_logical_topk_ready()

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: SparseMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if (requests := attn_metadata.requests) is None:
            return super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)
        out = sparse_mla(
            q,
            self._keys(kv_c_and_k_pe_cache),
            self.topk_indices_buffer[: attn_metadata.num_decode_tokens],
            topk_length=attn_metadata.visible_keys,
            page_table=requests.page_table,
            seqlens=requests.lengths,
            cu_seqlens_q=requests.offsets,
            kv_format=self._format.name,
            scale=self.scale,
        )
        return out, None

    def _keys(self, cache: Tensor) -> Tensor:
        """In packed rows without rotary channels, vLLM keeps their room."""
        return cache[..., : self._format.width] if self._format.name == "v32_no_rope" else cache

    def _forward_mqa_kernel(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """vLLM's slots count the rows of other layers' pages too, so the cache is viewed flat."""
        rows, _ = flat_kv_row_view(kv_cache, block_size)
        result = sparse_mla(
            q,
            self._keys(rows),
            topk_indices,
            topk_length=valid_counts,
            kv_format=self._format.name,
            scale=self.scale,
            return_lse=self.need_to_return_lse_for_decode,
        )
        return result if self.need_to_return_lse_for_decode else (result, None)

    def describe(self, layer: Any) -> str:
        """For the log. Layers with the same text need the same kernels."""
        parts = [f"sparse MLA with {self.num_heads} heads"]
        parts += [f"an {PACKED_FP8} cache"] * (self.kv_cache_dtype == PACKED_FP8)
        parts += ["long prefills shared out by tokens"] * layer.use_shardq
        return ", ".join(parts) + mla_prefill.describe(layer)

    def warm_up(self, layer: Any, calls: WarmUp) -> None:
        ranks = {self.dcp_world_size}  # whose heads a call has
        if layer.use_shardq:
            ranks.add(get_tensor_model_parallel_world_size())
        for count in ranks:
            heads = self.num_heads * count
            calls.sparse_mla(dtype=self._dtype, heads=heads, kv_format=self._format.name)
        mla_prefill.warm_up(layer, calls)


class SparseBackend(CuteBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *PLAIN_CACHES,
        PACKED_FP8,
        *_OTHER_NAMES_OF_PACKED_FP8,
    ]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def why_not(cls, layer: Any) -> str | None:
        if layer.use_batch_invariant:
            return "the order of vLLM's top-k lists varies, and with it the bits"
        is_packed = layer.kv_cache_dtype in (PACKED_FP8, *_OTHER_NAMES_OF_PACKED_FP8)
        if is_packed and layer.dtype != torch.bfloat16:
            return f"vLLM's {PACKED_FP8} cache is for bfloat16 models"
        if is_packed and layer.head_size not in PACKED_FORMATS:
            return f"an {PACKED_FP8} cache is for keys 576 or 512 wide, got {layer.head_size}"
        if not hasattr(get_current_vllm_config().model_config.hf_text_config, "index_topk"):
            return "a sparse model's configuration must have index_topk"
        return why_not_width(layer.head_size)


def _cache_format(attn_backend: type, kv_cache_dtype: str) -> str:
    """`--kv-cache-dtype fp8` means the packed format, which vLLM grants only to its own names."""
    if issubclass(attn_backend, SparseBackend) and kv_cache_dtype in _OTHER_NAMES_OF_PACKED_FP8:
        return PACKED_FP8
    return _stock_cache_format(attn_backend, kv_cache_dtype)


_stock_cache_format = mla_attention._canonicalize_sparse_mla_kv_cache_dtype
mla_attention._canonicalize_sparse_mla_kv_cache_dtype = _cache_format
