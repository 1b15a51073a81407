"""Drafts over a latent cache under decode context parallelism.

A rank's keys are not consecutive, so no causal mask fits them. Instead each query token becomes a
request of its own, whose length is the number of the rank's keys that it sees.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import max_decode_query_len

from .gqa_dcp import local_lengths
from .steps import Requests


class OneTokenRequests:
    """Its results are views of buffers that stay, as a CUDA graph needs."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self._config = vllm_config
        most_tokens = max(
            vllm_config.scheduler_config.max_num_seqs * max_decode_query_len(vllm_config),
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._offsets = torch.arange(most_tokens + 1, dtype=torch.int32, device=device)
        self._lengths = torch.zeros(most_tokens, dtype=torch.int32, device=device)
        self._page_table: Tensor | None = None  # the first batch tells its width

    def build(self, whole: Requests, tokens: int) -> Requests:
        """The lengths of `whole` count all ranks' keys."""
        page_table, lengths, offsets = whole
        if self._page_table is None:
            self._page_table = page_table.new_zeros(len(self._lengths), page_table.shape[1])
        token, ends = self._offsets[:tokens], offsets[1:]
        request = torch.searchsorted(ends, token, right=True).clamp_(max=len(ends) - 1)
        later_tokens = ends[request] - 1 - token  # negative for padding
        seen = (lengths[request] - later_tokens).clamp_(min=0).masked_fill_(later_tokens < 0, 0)
        return Requests(
            torch.index_select(page_table, 0, request, out=self._page_table[:tokens]),
            self._lengths[:tokens].copy_(local_lengths(seen, self._config)),
            self._offsets[: tokens + 1],
        )
