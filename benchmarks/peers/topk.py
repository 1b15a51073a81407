"""The engines' top-k kernels. A layer's call takes its logits, and returns indices in any order."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from ..stack import LayerCall
from .libraries import SGLANG_OPS, VLLM_OPS, operators

_MOST_CLUSTERED_ROWS = 64
_MOST_LACKING = 1e-3


class Rows(NamedTuple):
    lengths: Tensor
    longest: int
    k: int


def difference(theirs: Tensor, ours: Tensor) -> float:
    """For `Case.compare`. Peers break ties differently, so they may lack a few of our indices."""
    theirs = theirs.to(ours.dtype).sort().values
    places = torch.searchsorted(theirs, ours).clamp(max=theirs.shape[1] - 1)
    return float((theirs.gather(1, places) != ours).float().mean()) / _MOST_LACKING


def _returning(rows: Rows, fill: Callable[[Tensor, Tensor], None]) -> LayerCall:
    def call(logits: Tensor) -> Tensor:
        indices = rows.lengths.new_empty(len(logits), rows.k)
        fill(logits, indices)
        return indices

    return call


def vllm_decode(rows: Rows) -> LayerCall:
    """As vLLM chooses: a cluster for each of a few rows, and otherwise a persistent kernel."""
    ops = operators(VLLM_OPS)
    op = ops.cooperative_topk if len(rows.lengths) <= _MOST_CLUSTERED_ROWS else ops.persistent_topk
    workspace = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")

    def fill(logits: Tensor, indices: Tensor) -> None:
        op(logits, rows.lengths, indices, workspace, k=rows.k, max_seq_len=rows.longest)

    return _returning(rows, fill)


def _vllm_prefill(rows: Rows) -> LayerCall:
    op, starts = operators(VLLM_OPS).top_k_per_row_prefill, torch.zeros_like(rows.lengths)

    def fill(logits: Tensor, indices: Tensor) -> None:
        op(logits, starts, rows.lengths, indices, len(logits), *logits.stride(), rows.k)

    return _returning(rows, fill)


def _sglang(rows: Rows) -> LayerCall:
    op = operators(SGLANG_OPS).fast_topk
    return _returning(rows, lambda logits, out: op(logits, out, rows.lengths, row_starts=None))


def _flashinfer(rows: Rows) -> LayerCall:
    select = import_module("flashinfer").top_k_ragged_transform
    offsets = torch.zeros_like(rows.lengths)
    return lambda logits: select(logits, offsets, rows.lengths, rows.k)


PEERS = {
    "vllm-topk": vllm_decode,
    "vllm-topk-row": _vllm_prefill,
    "sglang-topk": _sglang,
    "fi-topk": _flashinfer,
}
