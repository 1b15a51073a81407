"""MHA and GQA decoder layers. One call of `attention` takes a whole batch, mixed or not."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
)

from cute_core import Alibi, SoftCap, Variant
from cute_fmha_prefill import workspace_bytes

from ..._ops.attention import attention
from .. import _limits
from .._warm_up import FP8, WarmUp
from . import cache_write
from .backend import FP8_CACHES, PAGE_MULTIPLE, PLAIN_CACHES, CuteBackend
from .gqa_dcp import Shard, ShardBuilder, ShardedAttention
from .images import ImageRanges


@dataclass  # without slots: Llama 4's wrapper adds attributes
class GqaMetadata:
    """Its tensors are the runner's own buffers, so a CUDA graph follows them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    shard: Shard | None  # under decode context parallelism
    #: By this name, Gemma 4 takes it away from the layers that stay causal.
    mm_prefix_query_range_tensor: ImageRanges | None = None


class GqaBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        is_sharded = _is_sharded(vllm_config, kv_cache_spec)
        self._shards = ShardBuilder(vllm_config, device) if is_sharded else None
        self.supports_draft_decode_metadata_update = not is_sharded

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # Across ranks, the length of the queries decides which calls a step makes. So do images.
        if _is_sharded(vllm_config, kv_cache_spec) or _has_images(vllm_config):
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> GqaMetadata:
        batch = common_attn_metadata
        return GqaMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
            shard=self._shards.build(batch) if self._shards else None,
            mm_prefix_query_range_tensor=ImageRanges.of(batch) if batch.causal else None,
        )

    def update_draft_decode_metadata(self, metadata: GqaMetadata) -> None:
        """There is no schedule to renew: the kernels make theirs from the lengths."""


def _is_sharded(vllm_config: Any, kv_cache_spec: Any) -> bool:
    """A draft's cache may be whole on every rank."""
    ranks = vllm_config.parallel_config.decode_context_parallel_size
    return ranks > 1 and kv_cache_spec.dcp_sharded


def _has_images(vllm_config: Any) -> bool:
    """Whose tokens see each other."""
    return vllm_config.model_config is not None and vllm_config.model_config.is_mm_prefix_lm


class GqaImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.sinks = sinks
        self._window = sliding_window
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._most_requests = get_current_vllm_config().scheduler_config.max_num_seqs
        self._has_images = _has_images(get_current_vllm_config())
        self._variants: list[Variant] = [SoftCap(logits_soft_cap)] if logits_soft_cap else []
        if alibi_slopes is not None:
            self._variants.append(Alibi(torch.as_tensor(alibi_slopes, dtype=torch.float32)))
        self._dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        self._kv_dtype = FP8_CACHES.get(kv_cache_dtype, self._dtype)
        self._sharded = None
        if self.dcp_world_size > 1:
            # Selection is not told of the first two, and MiMo's layers bypass it.
            extras = alibi_slopes, kv_sharing_target_layer_name, sliding_window, sinks
            if self._batch_invariant or any(x is not None for x in extras):
                raise NotImplementedError(
                    "CUTE has no decode context parallelism with ALiBi, a shared cache, a window, "
                    "sinks or batch invariance: choose another --attention-backend"
                )
            self._sharded = ShardedAttention(get_current_vllm_config())
        # An FP8 query doubles the MMAs' rate. Its output is bf16.
        self.supports_quant_query_input = (
            (self._dtype, self._kv_dtype) == (torch.bfloat16, FP8)
            and self._sharded is None
            and _limits.why_not_attention(FP8, FP8, head_size, head_size) is None
        )

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """vLLM's cache is `(pages, KV heads, page size, key then value)`."""
        return kv_cache.transpose(1, 2).tensor_split((self.head_size,), dim=-1)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._kv_dtype.itemsize == 1:
            kv_cache = kv_cache.view(self._kv_dtype)
        cache_write.write(key, value, kv_cache, slot_mapping, layer._k_scale, layer._v_scale)

    def _options(self, causal: bool) -> dict[str, Any]:
        reach = None if self._window is None else self._window - 1
        return {
            "scale": self.scale,
            "window": None if reach is None else (reach, 0 if causal else reach),
            "sink": self.sinks,
            "variant": self._variants or None,
            "batch_invariant": self._batch_invariant,
        }

    def _largest_workspace(self, value_dim: int) -> int:
        return workspace_bytes(
            batch=self._most_requests,
            head_dim=self.head_size,
            value_dim=value_dim,
            batch_invariant=True,
            device=_limits.gpu().ordinal,
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: GqaMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("CUTE does not quantise its output")
        if (batch := attn_metadata) is None:  # the run that measures memory
            if self._batch_invariant:  # the workspace then grows with the batch, to gigabytes
                query.new_empty(self._largest_workspace(output.shape[-1]), dtype=torch.uint8)
            return output.zero_()
        tokens = batch.num_actual_tokens
        q, out = (query, output) if len(query) == tokens else (query[:tokens], output[:tokens])
        options = self._options(batch.causal)
        options["cu_seqlens_q"] = batch.query_start_loc
        cached: dict[str, Any] = {"page_table": batch.block_table}
        if self._kv_dtype.itemsize == 1:
            kv_cache = kv_cache.view(self._kv_dtype)
            cached["k_descale"] = _descale(layer._k_scale)
            cached["v_descale"] = _descale(layer._v_scale)
            if q.itemsize == 1:
                cached["q_descale"] = _descale(layer._q_scale)
        k, v = self._keys_and_values(kv_cache)
        if self._sharded is None:
            options |= cached
            options["causal"] = batch.causal
            if (images := batch.mm_prefix_query_range_tensor) is not None:
                is_clamped = layer.mm_prefix_clamp_sliding_window
                options |= images.options(options, batch.query_start_loc, is_clamped)
            attention(q, k, v, seqused_k=batch.seq_lens, out=out, **options)
        else:
            assert batch.shard is not None
            self._sharded.attend(
                q,
                new=(key[:tokens], value[:tokens]),
                cache=(k, v),
                shard=batch.shard,
                causal=batch.causal,
                out=out,
                options=options,
                cache_options=cached,
            )
        return output

    def describe(self, layer: Any) -> str:
        """For the log. Layers with the same text need the same kernels."""
        dims = "/".join(map(str, dict.fromkeys((self.head_size, layer.head_size_v))))
        parts = [f"GQA with {self.num_heads}/{self.num_kv_heads} heads of dim {dims}"]
        parts += [f"a window of {self._window}"] * (self._window is not None)
        parts += ["sinks"] * (self.sinks is not None)
        parts += [type(variant).__name__ for variant in self._variants]
        parts += ["images"] * self._has_images
        parts += [f"an {self.kv_cache_dtype} cache"] * (self._kv_dtype.itemsize == 1)
        parts += ["FP8 queries"] * self.supports_quant_query_input
        return ", ".join(parts)

    def warm_up(self, layer: Any, calls: WarmUp) -> None:
        dims, heads = (self.head_size, layer.head_size_v), self.num_kv_heads
        key, value = (calls.zeros(1, heads, dim, dtype=self._dtype) for dim in dims)
        page = calls.zeros(1, heads, PAGE_MULTIPLE, sum(dims), dtype=self._kv_dtype)
        self.do_kv_cache_update(layer, key, value, page, calls.zeros(1, dtype=torch.int64))
        shared = self._options(causal=True)
        shared |= {"kv_heads": heads, "dims": dims}
        with_images = shared | {"variant": [*self._variants, calls.any_images()]}
        for options in (shared, with_images) if self._has_images else (shared,):
            calls.paged_attention(
                dtype=FP8 if self.supports_quant_query_input else self._dtype,
                kv_dtype=self._kv_dtype,
                heads=self.num_heads * self.dcp_world_size,
                page_size=PAGE_MULTIPLE,
                **options,
            )
        if self._sharded is not None:
            calls.ragged_attention(dtype=self._dtype, heads=self.num_heads, **shared)


def _descale(scale: Tensor) -> Tensor:
    """A checkpoint has one scale for the tensor, or one for each KV head."""
    return scale if scale.numel() == 1 else scale.view(1, -1)


class GqaBackend(CuteBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*PLAIN_CACHES, *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[GqaImpl]:
        return GqaImpl

    @staticmethod
    def get_builder_cls() -> type[GqaBuilder]:
        return GqaBuilder

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        dtype = torch.get_default_dtype()
        return _limits.why_not_attention(dtype, dtype, head_size, head_size_v) is None

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def why_not(cls, layer: Any) -> str | None:
        if layer.use_dcp and (
            layer.has_sliding_window or layer.has_sink or layer.use_batch_invariant
        ):
            return "decode context parallelism takes no window, sinks or batch invariance"
        if layer.use_mm_prefix and (layer.use_dcp or layer.use_batch_invariant):
            return "images take neither decode context parallelism nor batch invariance"
        if get_current_vllm_config().diffusion_config is not None:
            return "a diffusion model mixes causal requests with others"
        kv_dtype = FP8_CACHES.get(layer.kv_cache_dtype, layer.dtype)
        return _limits.why_not_attention(layer.dtype, kv_dtype, layer.head_size, layer.head_size)
