"""A layer's whole sparse decode step: the indexer's logits, their top k, and the attention.

The peer is vLLM's chain: DeepGEMM's logits, vLLM's top-k and index conversion, and FlashMLA.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

import triton_paged_metadata as indexer
from cute_attention import reference, sparse_mla

from . import gpu
from .case import FP8, Call, Case, error_share, int32, randn, same_output, serving_lengths
from .indexer_cases import DIM, PAGE, TOP_K, close_to
from .latent_cases import KEY, LATENT
from .peers import topk, vllm_indexer
from .peers.flashmla import BUILDS, FEWEST_SPARSE_HEADS

INDEXER_HEADS = 64
_RECORD_BYTES = 656
_DISTINCT_PAGES = 509  # of the latent cache; the others repeat them, which spares memory
_CHECKED_REQUESTS = 4


class Step(NamedTuple):
    """What a step's three kernels give."""

    out: Tensor
    slots: Tensor
    logits: Tensor


class _Inputs(NamedTuple):
    q: Tensor
    kv: Tensor
    index_q: Tensor
    index_cache: Tensor
    weights: Tensor
    lengths: Tensor  # (batch, tokens)
    table: Tensor

    @property
    def scoring(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.index_q, self.index_cache, self.weights, self.lengths, self.table

    @property
    def columns(self) -> int:
        return self.table.shape[1] * PAGE


def _inputs(contexts: list[int], heads: int, tokens: int) -> _Inputs:
    batch, counts = len(contexts), [-(-n // PAGE) for n in contexts]
    pages, used = sum(counts), int32(range(max(counts))) < int32(counts)[:, None]
    ids = torch.randperm(pages, device="cuda", dtype=torch.int32)
    table = torch.zeros_like(used, dtype=torch.int32).masked_scatter(used, ids)
    index_cache = torch.empty(pages, PAGE, 1, DIM + 4, device="cuda", dtype=torch.uint8)
    slots = torch.arange(pages * PAGE, device="cuda")
    indexer.append_indexer_cache(index_cache, randn(len(slots), DIM), slots)
    kv = index_cache.new_empty(min(pages, _DISTINCT_PAGES), PAGE, 1, _RECORD_BYTES)
    indexer.append_mla_cache(kv, randn(len(kv) * PAGE, KEY), slots[: len(kv) * PAGE])
    return _Inputs(
        q=randn(batch, tokens, heads, KEY),
        kv=kv[slots[:pages] % len(kv)].view(FP8),
        index_q=randn(batch, tokens, INDEXER_HEADS, DIM).to(FP8),
        index_cache=index_cache,
        weights=randn(batch * tokens, INDEXER_HEADS).float(),
        lengths=int32(contexts)[:, None] + int32(range(1 - tokens, 1)),
        table=table,
    )


def _ours(x: _Inputs) -> Call:
    """A model's layers share the schedule, so it is made outside the timed graph."""
    sms = gpu.properties().multi_processor_count
    schedule = indexer.get_paged_mqa_logits_metadata(x.lengths, PAGE, sms)

    def step() -> Step:
        logits = indexer.paged_mqa_logits(*x.scoring, schedule, x.columns)
        slots = indexer.topk_indices(logits, x.lengths, TOP_K, page_table=x.table, page_size=PAGE)
        return Step(sparse_mla(x.q, x.kv, slots.view(*x.lengths.shape, -1)), slots, logits)

    return step


def _vllm(x: _Inputs, build: str) -> Call:
    """Its plans are made outside the timed graph, and so is the padding of the query's heads."""
    deep_gemm, flashmla = vllm_indexer.deep_gemm(), import_module(BUILDS[build])
    (batch, tokens, heads, _), sms = x.q.shape, gpu.properties().multi_processor_count
    schedule = deep_gemm.get_paged_mqa_logits_metadata(x.lengths, PAGE, sms)
    select = topk.vllm_decode(topk.Rows(x.lengths.flatten(), int(x.lengths.max()), TOP_K))
    q = torch.nn.functional.pad(x.q, (0, 0, 0, -heads % FEWEST_SPARSE_HEADS))
    attending = q, x.kv, None, None, LATENT, *flashmla.get_mla_metadata()

    def step() -> Step:
        logits = deep_gemm.fp8_paged_mqa_logits(*x.scoring, schedule, x.columns, clean_logits=False)
        slots = vllm_indexer.to_slots(select(logits), x.table, PAGE)
        out, _ = flashmla.flash_mla_with_kvcache(
            *attending, is_fp8_kvcache=True, indices=slots.view(batch, tokens, -1)
        )
        return Step(out[:, :, :heads], slots, logits)

    return step


def _check(x: _Inputs, step: Step) -> float:
    """Holds each kernel to its own inputs: logits within the limit may still choose other keys."""
    batch, tokens = x.lengths.shape
    some = slice(None, None, -(-batch // _CHECKED_REQUESTS))
    logits, slots, weights = (
        y.unflatten(0, (batch, tokens))[some].flatten(0, 1)
        for y in (step.logits, step.slots, x.weights)
    )
    lengths, table = x.lengths[some], x.table[some]
    scoring = x.index_q[some].double(), x.index_cache, weights, lengths, table
    schedule = indexer.reference.get_paged_mqa_logits_metadata(lengths, PAGE, 1)
    exact_logits = partial(indexer.reference.paged_mqa_logits, *scoring, schedule, x.columns)
    best = indexer.reference.topk_indices(logits, lengths, TOP_K, page_table=table, page_size=PAGE)
    if not torch.equal(slots, best):
        return math.inf
    exact = reference.sparse_mla(x.q[some].double(), x.kv, slots.view(*lengths.shape, -1))
    shares = (
        close_to(exact_logits, clean=False)(logits),
        error_share(step.out[some], exact, x.q.dtype),
    )
    return float(torch.tensor(shares).max())  # unlike `max`, it keeps NaN


def _compare(x: _Inputs, theirs: Step, ours: Step) -> float:
    """Rounding may swap a few keys near the k-th, so their output is held to their own choice."""
    wanted = sparse_mla(x.q, x.kv, theirs.slots.view(*x.lengths.shape, -1))
    shares = topk.difference(theirs.slots, ours.slots), same_output(x.q.dtype)(theirs.out, wanted)
    return float(torch.tensor(shares).max())


def sparse_step(contexts: list[int], heads: int, tokens: int = 1) -> Case:
    x = _inputs(contexts, heads, tokens)
    scored, chosen = sum(contexts), int(x.lengths.clamp(max=TOP_K).sum())
    return Case(
        flops=2 * scored * tokens * INDEXER_HEADS * DIM + 2 * chosen * heads * (KEY + LATENT),
        bytes=scored * (DIM + 4) + chosen * _RECORD_BYTES,
        peers={build: partial(_vllm, x, build) for build in BUILDS},
        ours=_ours(x),
        check=partial(_check, x),
        compare=partial(_compare, x),
    )


def cases() -> dict[str, Callable[[], Case]]:
    """DeepSeek-V3.2 has 16 heads on each of eight GPUs, or all 128 with data parallelism."""
    steps = {
        f"h{heads}-b{batch}-{context}k": partial(sparse_step, [context << 10] * batch, heads)
        for heads in (16, 128)
        for batch, context in ((1, 8), (1, 128), (4, 32), (16, 32), (64, 8), (128, 32))
    }
    steps["h16-b32-32k-q2"] = partial(sparse_step, [32768] * 32, 16, tokens=2)
    steps["h16-b48-ragged"] = partial(sparse_step, serving_lengths(48, 12000, 131072), 16)
    return {f"step/{name}": make for name, make in steps.items()}
