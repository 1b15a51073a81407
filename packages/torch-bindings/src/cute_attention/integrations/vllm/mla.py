"""Latent attention (MLA). vLLM's base classes split a batch, and project queries and outputs.

Requests with few query tokens take the absorbed form, here. The others go to `mla_prefill`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as base
from vllm.v1.attention.backend import AttentionCGSupport

from cute_mla_decode.dense import WIDTHS

from ..._ops.mla import mla_decode, mla_workspace_bytes
from .. import _limits
from .._warm_up import FP8, WarmUp
from . import mla_prefill
from .backend import FP8_CACHES, PAGE_MULTIPLE, PLAIN_CACHES, CuteBackend
from .mla_dcp import OneTokenRequests
from .mla_prefill import ExpandingImpl, Expansion
from .steps import Requests, Step, are_plain, shared_fields

#: Absorbed, a score takes 3.4 times the FLOPs. Expanding the cached keys costs as much as that
#: does for 170 query tokens, and a dozen more launches, which outweigh few heads' FLOPs.
_MOST_ABSORBED_TOKENS = 170
_MOST_ABSORBED_TOKENS_OF_FEW_HEADS = 512
_FEW_HEADS = 32


@dataclass
class DecodeMetadata(base.MLACommonDecodeMetadata):
    requests: Requests  # for the kernel; vLLM's merge of the ranks reads the fields above


@dataclass
class MlaMetadata(base.MLACommonMetadata):
    expansion: Expansion | None = None


class MlaBuilder(base.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = base.QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        arguments = kv_cache_spec, layer_names, vllm_config, device
        super().__init__(*arguments, metadata_cls=MlaMetadata, supports_dcp_with_varlen=True)
        self._is_plain = are_plain(vllm_config, layer_names)
        self._one_token_requests = None
        if self.dcp_world_size > 1:
            most_absorbed = 1  # and drafts, which the next call adds
            self._one_token_requests = OneTokenRequests(vllm_config, device)
        elif envs.VLLM_BATCH_INVARIANT:  # the two forms round differently, so one must take all
            most_absorbed = vllm_config.scheduler_config.max_num_batched_tokens
        elif self.num_heads <= _FEW_HEADS:
            most_absorbed = _MOST_ABSORBED_TOKENS_OF_FEW_HEADS
        else:
            most_absorbed = _MOST_ABSORBED_TOKENS
        self._init_reorder_batch_threshold(
            most_absorbed, supports_spec_as_decode=True, supports_dcp_with_varlen=True
        )
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> MlaMetadata:
        batch = common_attn_metadata
        if not self._is_plain or batch.causal is not True:
            return super().build(common_prefix_len, batch, fast_build)
        decodes, decode_tokens = batch.num_reqs, batch.num_actual_tokens
        expansion = prefill = decode = None
        if batch.max_query_len > self.reorder_batch_threshold:
            absorbed, prompts = Step.of(batch).split(self.reorder_batch_threshold)
            if not prompts.tokens or (expansion := Expansion.of(self, batch, prompts)) is None:
                return super().build(common_prefix_len, batch, fast_build)
            decodes, decode_tokens = len(absorbed.lengths), absorbed.tokens
            prefill = base.MLACommonPrefillMetadata(**expansion.as_vllms(batch))
        if decodes:
            requests = Requests.leading(batch, decodes)
            decode = DecodeMetadata(requests.page_table, requests.lengths, None, requests)
        return MlaMetadata(
            **shared_fields(batch, decodes=decodes, decode_tokens=decode_tokens),
            prefill=prefill,
            decode=decode,
            expansion=expansion,
        )

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **unused: Any,
    ) -> DecodeMetadata:
        requests = Requests(block_table_tensor, seq_lens_device, query_start_loc_device)
        if self._one_token_requests is not None and max_query_len > 1:
            assert dcp_tot_seq_lens_device is not None
            whole = requests._replace(lengths=dcp_tot_seq_lens_device)
            requests = self._one_token_requests.build(whole, num_decode_tokens)
        return DecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            requests=requests,
        )

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """There is no schedule to renew: the kernel makes its own from the lengths."""


class MlaImpl(ExpandingImpl, base.MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        # Over an FP8 cache, vLLM quantises the absorbed query.
        self._q_dtype = FP8_CACHES.get(self.kv_cache_dtype, torch.get_default_dtype())
        self._most_requests = get_current_vllm_config().scheduler_config.max_num_seqs
        mla_prefill.make_default()

    def reserve_workspace(self) -> None:
        """In the run that measures memory. Only invariant calls' grows with the batch."""
        if self._batch_invariant:
            device = next(self.kv_b_proj.parameters()).device
            size = mla_workspace_bytes(
                batch=self._most_requests, heads=self.num_heads, batch_invariant=True, device=device
            )
            torch.empty(size, dtype=torch.uint8, device=device)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """A (latent, rotary) pair is read in place."""
        requests, is_fp8 = attn_metadata.decode.requests, self._q_dtype == FP8
        result = mla_decode(
            q,
            kv_c_and_k_pe_cache,
            requests.page_table,
            requests.lengths,
            causal=True,
            scale=self.scale,
            cu_seqlens_q=requests.offsets,
            q_descale=layer._q_scale if is_fp8 else None,
            kv_descale=layer._k_scale if is_fp8 else None,
            batch_invariant=self._batch_invariant,
            return_lse=self.need_to_return_lse_for_decode,
        )
        return result if self.need_to_return_lse_for_decode else (result, None)

    def describe(self, layer: Any) -> str:
        """For the log. Layers with the same text need the same kernels."""
        cache = f", an {self.kv_cache_dtype} cache" * (self._q_dtype == FP8)
        return f"MLA with {self.num_heads} heads{cache}{mla_prefill.describe(layer)}"

    def warm_up(self, layer: Any, calls: WarmUp) -> None:
        calls.mla_decode(
            dtype=self._q_dtype,
            heads=self.num_heads * self.dcp_world_size,
            width=self.head_size,
            page_size=PAGE_MULTIPLE,
            batch_invariant=self._batch_invariant,
        )
        if not self._batch_invariant:
            mla_prefill.warm_up(layer, calls)


class MlaBackend(CuteBackend, base.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*PLAIN_CACHES, "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[MlaBuilder]:
        return MlaBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def why_not(cls, layer: Any) -> str | None:
        if layer.use_dcp and layer.use_batch_invariant:
            return "decode context parallelism takes no batch invariance"
        if layer.kv_cache_dtype in FP8_CACHES and layer.dtype != torch.bfloat16:
            return "over an FP8 latent cache the output is bfloat16, and the model is not"
        return why_not_width(layer.head_size)


def why_not_width(head_size: int) -> str | None:
    """Selection is told only the sum of the latent and rotary channels; the model has the parts."""
    model = get_current_vllm_config().model_config.hf_text_config
    latent, rotary = (getattr(model, name, 0) or 0 for name in ("kv_lora_rank", "qk_rope_head_dim"))
    if latent + rotary == head_size:
        return _limits.why_not_latent(latent, rotary)
    if _limits.plain_format(head_size):
        return None
    wanted = " or ".join(str(sum(widths)) for widths in WIDTHS)
    return f"latent keys must be {wanted} wide, got {head_size}"
