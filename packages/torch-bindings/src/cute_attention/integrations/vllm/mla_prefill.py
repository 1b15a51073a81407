"""Latent layers' long prefills: `attention` takes the expanded keys and values.

Usually all of a step's keys are expanded at once, by `Expansion`. Else vLLM expands the new tokens
and each chunk of the cached ones, calls `MlaPrefill` for each, and merges the results.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from cute_attention_plugins import BACKEND

from ..._ops.attention import attention
from .._warm_up import WarmUp
from .backend import PLAIN_CACHES
from .steps import Step, upload

_SIXTEEN_BYTES = torch.complex128  # PyTorch copies strided rows element by element


class Expansion(NamedTuple):
    """A step's long prefills, whose cached keys and new ones go into one causal call."""

    page_table: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    gathered: Tensor | None  # room for the latent keys, unless all are new

    @classmethod
    def of(cls, builder: Any, batch: Any, prompts: Step) -> "Expansion | None":
        """None if they take vLLM's way. `builder` is a latent layer's."""
        if not isinstance(builder._prefill_backend, MlaPrefill):
            return None
        key_offsets, gathered = prompts.key_offsets(), None
        if (keys := int(key_offsets[-1])) > prompts.tokens:
            # From an FP8 cache, the new keys would come back rounded.
            is_exact = builder.vllm_config.cache_config.cache_dtype in PLAIN_CACHES
            if not is_exact or keys > builder.chunked_prefill_workspace_size:
                return None
            gathered = builder.chunked_prefill_workspace[:keys]
        query_offsets = prompts.offsets - prompts.offsets[0]
        of_queries, of_keys = upload(query_offsets, key_offsets, device=builder.device)
        return cls(batch.block_table_tensor[prompts.requests], of_queries, of_keys, gathered)

    def attend(
        self, impl: Any, q: Tensor, latent: Tensor, rotary: Tensor, cache: Tensor, out: Tensor
    ) -> None:
        """`latent` and `rotary` are the new keys, which `cache` has too."""
        if self.gathered is not None:
            requests = self.page_table.shape[0]
            _custom_ops.cp_gather_cache(
                cache, self.gathered, self.page_table, self.key_offsets, requests
            )
            latent, rotary = self.gathered.split_with_sizes((latent.shape[-1], rotary.shape[-1]), 1)
        else:
            rotary = rotary.squeeze(1)
        heads, dims = impl.num_heads, (impl.qk_nope_head_dim, impl.v_head_dim)
        k, v = impl.kv_b_proj(latent)[0].view(-1, heads, sum(dims)).split_with_sizes(dims, 2)
        if rotary.shape[-1]:
            shared = rotary.view(_SIXTEEN_BYTES).unsqueeze(1).expand(-1, heads, -1)
            k = torch.cat((k.view(_SIXTEEN_BYTES), shared), dim=2).view(k.dtype)
        attention(
            q,
            k,
            v,
            causal=True,
            scale=impl.scale,
            cu_seqlens_q=self.query_offsets,
            cu_seqlens_k=self.key_offsets,
            out=out.view(-1, heads, impl.v_head_dim),
        )

    def as_vllms(self, batch: Any) -> dict[str, Any]:
        """The fields that vLLM's metadata of a prefill must have."""
        return {
            "block_table": self.page_table,
            "query_start_loc": self.query_offsets,
            "max_query_len": batch.max_query_len,
        }


class ExpandingImpl:
    """Comes before vLLM's base class of a latent layer's impl."""

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        tensors = q, kv_c_normed, k_pe, kv_c_and_k_pe_cache
        if (expansion := attn_metadata.expansion) is None:
            super().forward_mha(*tensors, attn_metadata, k_scale, output, output_scale)  # type: ignore[misc]
        else:  # `output_scale` is only for a backend that asks for it
            expansion.attend(self, *tensors, output)


class MlaPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return BACKEND

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise NotImplementedError("CUTE does not quantise its output")
        offsets = self._prefill_metadata.query_start_loc
        options = {"causal": True, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "out": out}
        if return_softmax_lse:
            return self._with_lse(q, k, v, **options)
        return attention(q, k, v, scale=self.scale, **options)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._with_lse(
            q, k, v, cu_seqlens_q=chunk.query_start_loc, cu_seqlens_k=chunk.cu_seq_lens, out=out
        )

    def _with_lse(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """vLLM's merge wants the LSE as `(heads, tokens)`."""
        out, lse = attention(q, k, v, scale=self.scale, return_lse=True, **options)
        return out, lse.mT.contiguous()


def make_default() -> None:
    """vLLM has a second flag for this backend. A layer reads it just after it makes its impl."""
    config = get_current_vllm_config().attention_config
    if config.mla_prefill_backend is None:
        config.mla_prefill_backend = MLAPrefillBackendEnum[BACKEND]


def describe(layer: Any) -> str:
    """The end of a latent layer's line in the log."""
    backend = layer.prefill_backend
    if backend is None:
        return ""
    if not isinstance(backend, MlaPrefill):
        return f"; its prefill is left to {backend.get_name()}, as mla_prefill_backend says"
    return ", prefill at dim {}/{}".format(*_dims(backend))


def warm_up(layer: Any, calls: WarmUp) -> None:
    if isinstance(backend := layer.prefill_backend, MlaPrefill):
        dtype, heads = backend.vllm_config.model_config.dtype, backend.num_heads
        calls.ragged_attention(dtype=dtype, heads=heads, kv_heads=heads, dims=_dims(backend))


def _dims(backend: MlaPrefill) -> tuple[int, int]:
    return backend.qk_nope_head_dim + backend.qk_rope_head_dim, backend.v_head_dim
