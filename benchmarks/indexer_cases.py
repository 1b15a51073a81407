"""The indexer's cases. DeepGEMM is the peer, and the engines' kernels for top-k."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import triton_paged_metadata as indexer
from triton_paged_metadata import reference

from . import gpu
from .case import FP8, Call, Case, causal_scores, int32, randn, serving_lengths, size
from .peers import topk, vllm_indexer
from .stack import ONE_LAYER, LayerCall, Stack

PAGE, DIM, TOP_K, CONTEXT = 64, 128, 2048, 32768
_LIMIT = 1e-3
_CHECKED_ROWS = 16


def _deep_gemm(make: Callable[[Any], Call]) -> dict[str, Callable[[], Call]]:
    return {"deepgemm": lambda: make(vllm_indexer.deep_gemm())}


def _sm_count() -> int:
    return gpu.properties().multi_processor_count


def _equal_to(make: Call) -> Callable[[Tensor], float]:
    exact = cache(make)
    return lambda out: 0.0 if torch.equal(out, exact()) else math.inf


def close_to(make: Call, clean: bool) -> Callable[[Tensor], float]:
    """A single row may have three times the limit."""
    exact = cache(make)

    def check(out: Tensor) -> float:
        seen = exact() != -math.inf
        if clean and not torch.equal(out != -math.inf, seen):
            return math.inf
        error, norm = (x.where(seen, 0).norm(dim=1) for x in (out - exact(), exact()))
        return float(torch.maximum(error.norm() / norm.norm(), (error / norm).max() / 3)) / _LIMIT

    return check


def indexer_metadata(batch: int) -> Case:
    lengths = int32(serving_lengths(batch, 8192, 131072))[:, None]
    arguments = lengths, PAGE, _sm_count()
    peers = _deep_gemm(lambda peer: partial(peer.get_paged_mqa_logits_metadata, *arguments))
    ours = partial(indexer.get_paged_mqa_logits_metadata, *arguments)
    check = _equal_to(partial(reference.get_paged_mqa_logits_metadata, *arguments))
    return Case(0, size(lengths), peers, ours, check, compare=lambda theirs, _: check(theirs))


def paged_logits(contexts: list[int], tokens: int, heads: int = 64) -> Case:
    """A model's layers share the schedule, so it is made outside the timed graph."""
    batch, width = len(contexts), -(-max(contexts) // PAGE)
    table = torch.randperm(batch * width, device="cuda", dtype=torch.int32).view(batch, width)
    lengths, slots = int32([[n] * tokens for n in contexts]), batch * width * PAGE
    pages = torch.empty(batch * width, PAGE, 1, DIM + 4, device="cuda", dtype=torch.uint8)
    indexer.append_indexer_cache(pages, randn(slots, DIM), torch.arange(slots, device="cuda"))
    q, weights = randn(batch, tokens, heads, DIM).to(FP8), randn(batch * tokens, heads).float()
    inputs = pages, weights, lengths, table

    def make(peer: Any) -> Call:
        plan = peer.get_paged_mqa_logits_metadata(lengths, PAGE, _sm_count())
        return partial(peer.fp8_paged_mqa_logits, q, *inputs, plan, width * PAGE)

    rest = *inputs, indexer.get_paged_mqa_logits_metadata(lengths, PAGE, _sm_count()), width * PAGE
    check = close_to(lambda: reference.paged_mqa_logits(q.double(), *rest), clean=False)
    flops, moved = 2 * tokens * heads * DIM, DIM + 4 + 4 * tokens  # for each key
    ours = partial(indexer.paged_mqa_logits, q, *rest)
    case = Case(sum(contexts) * flops, sum(contexts) * moved, _deep_gemm(make), ours, check)
    case.compare = lambda theirs, _: check(theirs)  # the reference knows which logits count
    return case


def ragged_logits(tokens: int, keys: int = CONTEXT, heads: int = 64) -> Case:
    """We write `-inf` past each row's end. Whether DeepGEMM does depends on its build."""
    q, k = randn(tokens, heads, DIM).to(FP8), randn(keys, DIM).to(FP8)
    scales, ends = torch.rand(keys, device="cuda") + 0.5, int32(range(keys - tokens + 1, keys + 1))
    rest = randn(tokens, heads).float(), torch.zeros_like(ends), ends
    peers = _deep_gemm(lambda peer: partial(peer.fp8_mqa_logits, q, (k, scales), *rest))
    ours = partial(indexer.mqa_logits, q, k, scales, *rest, clean=True)
    exact = cache(lambda: reference.mqa_logits(q.double(), k, scales, *rest))
    logits = causal_scores(tokens, keys)
    case = Case(2 * logits * heads * DIM, size(q, k, scales) + 4 * logits, peers, ours)
    case.check = close_to(exact, clean=True)
    case.compare = lambda theirs, _: close_to(exact, clean=False)(theirs)
    return case


def top_k(
    rows: int, columns: int = CONTEXT, lengths: list[int] | None = None, stack: Stack = ONE_LAYER
) -> Case:
    """Rows are `columns` apart, and full unless they have `lengths`."""
    lengths = lengths or [columns] * rows
    used = int32(lengths)
    layers = [randn(rows, columns, dtype=torch.float32) for _ in range(stack.layers)]
    sample = slice(None, None, -(-rows // _CHECKED_ROWS))
    equal = _equal_to(partial(reference.topk_indices, layers[-1][sample], used[sample], TOP_K))
    batch = topk.Rows(used, longest=max(lengths), k=TOP_K)
    peers: dict[str, Callable[[], LayerCall]] = {
        name: partial(make, batch) for name, make in topk.PEERS.items()
    }
    if min(lengths) == columns:
        peers["torch"] = lambda: lambda logits: logits.topk(TOP_K, sorted=False).indices
    return stack.case(
        layers,
        flops=0,
        bytes=4 * (sum(lengths) + rows * TOP_K),
        peers=peers,
        ours=lambda logits: indexer.topk_indices(logits, used, TOP_K),
        check=lambda out: equal(out[sample]),
        compare=topk.difference,
    )
