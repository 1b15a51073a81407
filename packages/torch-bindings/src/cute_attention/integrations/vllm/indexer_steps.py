"""The indexer in the steps that `sparse.Routing` takes: its metadata, its logits and its top-k.

Tokens that keep all their keys are not scored, and those that attend to expanded keys get no list.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import _custom_ops, envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as stock
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.mla import indexer as base

from ..._ops.indexer import (
    get_paged_mqa_logits_metadata,
    mqa_logits,
    paged_mqa_logits,
    topk_indices,
)
from .._warm_up import FP8, INDEXER_PAGE_SIZE
from .sparse import Routing
from .steps import Step, leading, upload

_LOGIT_BYTES = 4  # by which vLLM sets memory aside, whatever their dtype


class Formats(NamedTuple):
    scales: str
    weights: torch.dtype
    logits: torch.dtype

    @classmethod
    def of(cls, vllm_config: Any) -> "Formats":
        name = vllm_config.attention_config.resolve_indexer_logits_dtype("float32")
        logits = getattr(torch, name)
        if deep_gemm.mqa_logits_use_mx_scales():  # on Blackwell
            return cls("ue8m0", weights=logits, logits=logits)
        return cls("float32", weights=torch.float32, logits=logits)


class Decodes(NamedTuple):
    """The step's first requests, of a token each, which read the cache in place."""

    page_table: Tensor
    lengths: Tensor
    schedule: Tensor
    scheduling_layer: str  # the first fills it, so that a CUDA graph spares the host that launch


class Gather(NamedTuple):
    """Some longer requests' keys, copied out of their pages."""

    page_table: Tensor
    offsets: Tensor
    keys: Tensor
    scale_bytes: Tensor
    scales: Tensor  # a view of those


class Rows(NamedTuple):
    """Consecutive tokens of those requests."""

    tokens: slice
    lengths: Tensor
    starts: Tensor  # of the gathered keys that each one scores
    ends: Tensor
    longest: int


class Metadata(NamedTuple):
    formats: Formats
    decodes: Decodes | None
    groups: list[tuple[Gather | None, list[Rows]]]  # None if nothing is to be scored


class IndexerBuilder(base.DeepseekV32IndexerMetadataBuilder):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        routing, model = Routing.of(self.vllm_config), self.vllm_config.model_config
        assert routing is not None
        self._routing = routing
        self._formats = Formats.of(self.vllm_config)
        self._most_keys = model.max_model_len
        self._most_logits = (envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB << 20) // _LOGIT_BYTES
        self._dim = model.hf_text_config.index_head_dim
        in_order = self.vllm_config.compilation_config.static_forward_context
        self._first_layer = next(name for name in in_order if name in self.layer_names)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        if not self._routing.takes(batch):
            return super().build(common_prefix_len, batch, fast_build)
        if batch.max_query_len == 1:
            return Metadata(self._formats, self._decodes(batch, batch.num_reqs), [])
        single, longer = Step.of(batch).split(1)
        absorbed, prompts = self._routing.split(longer)
        groups = list((absorbed if self._routing.expands(prompts) else longer).cut(self._most_keys))
        return Metadata(
            self._formats,
            self._decodes(batch, len(single.lengths)) if single.tokens else None,
            list(self._groups(batch, groups)) if groups else [],
        )

    def _decodes(self, batch: Any, count: int) -> Decodes:
        """Its tensors are views of buffers that stay, as a CUDA graph needs."""
        page_table, lengths = (
            leading(x, count) for x in (batch.block_table_tensor, batch.seq_lens)
        )
        return Decodes(page_table, lengths, self.scheduler_metadata_buffer, self._first_layer)

    def _groups(self, batch: Any, groups: list[Step]) -> Iterator[tuple[Gather | None, list[Rows]]]:
        """All groups and layers gather into the same room, in turn."""
        room = max(int(group.lengths.sum()) for group in groups)
        keys = torch.empty((room, self._dim), dtype=FP8, device=self.device)
        scale_bytes = torch.empty((room, 4), dtype=torch.uint8, device=self.device)
        scales = scale_bytes.view(torch.int32 if self._formats.scales == "ue8m0" else torch.float32)
        for group in groups:
            key_offsets, visible = group.key_offsets(), group.visible_keys()
            starts = key_offsets[:-1].repeat(group.query_lengths())
            ends = starts + np.where(visible > self._routing.top_k, visible, 0)
            offsets, *by_token = upload(key_offsets, visible, starts, ends, device=self.device)
            first, longest = int(group.offsets[0]), int(group.lengths.max())
            gather, rows, most_rows = None, [], max(self._most_logits // longest, 1)
            if longest > self._routing.top_k:
                used = (leading(x, int(key_offsets[-1])) for x in (keys, scale_bytes, scales))
                gather = Gather(batch.block_table_tensor[group.requests], offsets, *used)
            for start in range(0, group.tokens, most_rows):
                end = min(start + most_rows, group.tokens)
                lengths, firsts, lasts = (x[start:end] for x in by_token)
                rows.append(
                    Rows(slice(first + start, first + end), lengths, firsts, lasts, longest)
                )
            yield gather, rows


class IndexerBackend(base.DeepseekV32IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder


def sparse_attn_indexer(*arguments: Any, **keywords: Any) -> Tensor:
    """In place of vLLM's function. The layer has already written its keys to the cache."""
    _, name, cache, q, _, _, weights, _, _, k, _, width, _, lists = arguments
    every = get_forward_context().attn_metadata
    step = every[name] if isinstance(every, dict) else None
    if not isinstance(step, Metadata):
        return stock.sparse_attn_indexer(*arguments, **keywords)
    formats = step.formats
    if weights.dtype != formats.weights:
        weights = weights.to(formats.weights)
    if (decodes := step.decodes) is not None:
        count = decodes.lengths.shape[0]
        if name == decodes.scheduling_layer:
            parts = decodes.schedule.shape[0] - 1
            get_paged_mqa_logits_metadata(
                decodes.lengths, INDEXER_PAGE_SIZE, parts, out=decodes.schedule
            )
        logits = paged_mqa_logits(
            q[:count, None],
            cache.unsqueeze(2),
            weights[:count],
            decodes.lengths,
            decodes.page_table,
            decodes.schedule,
            width,
            scale_format=formats.scales,
            out=q.new_empty((count, width), dtype=formats.logits),
        )
        topk_indices(logits, decodes.lengths, k, out=lists[:count])
    for gather, pieces in step.groups:
        if gather is not None:
            _custom_ops.cp_gather_indexer_k_quant_cache(
                cache, gather.keys, gather.scale_bytes, gather.page_table, gather.offsets
            )
        for tokens, lengths, starts, ends, longest in pieces:
            logits = _new_logits(q, lengths.shape[0], longest, formats.logits)
            if gather is not None:
                scored = q[tokens], gather.keys, gather.scales, weights[tokens], starts, ends
                mqa_logits(*scored, max_keys=logits.shape[1], out=logits)
            topk_indices(logits, lengths, k, out=lists[tokens])
            del logits  # before the next are allocated
    return lists


def _new_logits(like: Tensor, rows: int, longest: int, dtype: torch.dtype) -> Tensor:
    """Rows start on whole cache lines, and successive steps share their plans."""
    return like.new_empty((rows, -(-longest // 256) * 256), dtype=dtype)
