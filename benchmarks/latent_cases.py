"""Latent attention, dense and sparse, beside FlashMLA and the peers that have it on Blackwell."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from cute_attention import append_mla_cache, mla_decode, reference, sparse_mla

from . import gpu
from .case import FP8, Call, Case, error_share, int32, randn, same_output, size
from .peers import fa4, trtllm
from .peers.flashmla import BUILDS, FEWEST_SPARSE_HEADS

PAGE, LATENT, KEY, TOP_K, CONTEXT = 64, 512, 576, 2048, 32768
_SCORE_FLOPS = 2 * (KEY + LATENT)
V4_WINDOW, V4_TOP_K = 128, 512
_V4_BYTES, _V4_PAGE_MULTIPLE = 584, 576


def _flashmla(make: Callable[[Any], Call]) -> dict[str, Callable[[], Call]]:
    def call_of(module: str) -> Call:
        return make(import_module(module))

    return {name: partial(call_of, module) for name, module in BUILDS.items()}


def _later(function: Callable[..., Tensor], *tensors: Tensor, **options: Any) -> Callable[[], Call]:
    return lambda: partial(function, *tensors, scale=KEY**-0.5, **options)


def _page_table(lengths: list[int], page: int = PAGE) -> Tensor:
    shape = len(lengths), -(-max(lengths) // PAGE) * PAGE // page
    return torch.randperm(shape[0] * shape[1], device="cuda", dtype=torch.int32).view(shape)


def _records(*fields: Tensor) -> Tensor:
    return torch.cat([field.view(torch.uint8) for field in fields], dim=1)


def _chosen_keys(rows: int, top_k: int) -> Tensor:
    return torch.rand(rows, CONTEXT, device="cuda").topk(top_k).indices.int()


def mla(
    lengths: list[int],
    heads: int,
    tokens: int = 1,
    *,
    fp8: bool = False,
    page: int = PAGE,
    batch_invariant: bool = False,
) -> Case:
    """Whatever our `page` size is, the peers' is 64."""
    table, used, dtype = _page_table(lengths), int32(lengths), FP8 if fp8 else torch.bfloat16
    q = randn(len(lengths), tokens, heads, KEY).to(dtype)
    pages = randn(table.numel(), PAGE, 1, KEY).to(dtype)

    def make(peer: Any) -> Call:
        # A model's layers share the split plan, so it is made outside the timed graph.
        plan, options = peer.get_mla_metadata(), {}
        if fp8:
            plan = peer.get_mla_metadata(used, tokens * heads, 1, is_fp8_kvcache=True)
            options = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device="cuda"))
        arguments = q, pages, table, used, LATENT, *plan
        return partial(peer.flash_mla_with_kvcache, *arguments, causal=tokens > 1, **options)

    moved = sum(lengths) * KEY * dtype.itemsize + size(q) + 2 * q[..., :LATENT].numel()
    case = Case(sum(lengths) * tokens * heads * _SCORE_FLOPS, moved, _flashmla(make))
    if fp8:
        del case.peers["vllm-flashmla"]
    if gpu.is_blackwell():  # FlashMLA's dense decode is for Hopper alone
        case.peers = {
            name: _later(peer.latent, q, pages, table, used, longest=max(lengths))
            for name, peer in (("fi-trtllm", trtllm), ("fa4", fa4))
        }
    own_pages, own_table = pages.view(-1, page, KEY), table
    if page != PAGE:
        own_pages, own_table = torch.empty_like(own_pages), _page_table(lengths, page)
        own_pages[own_table.flatten()] = pages[table].view(-1, page, KEY)
    ours = own_pages, own_table, used
    case.ours = partial(mla_decode, q, *ours, causal=True, batch_invariant=batch_invariant)

    def check(out: Tensor) -> float:
        exact = reference.mla_decode(q.double(), ours[0].double(), *ours[1:], causal=True)
        return error_share(out, exact, dtype)

    case.check = check
    case.compare = same_output(dtype)
    return case


def _with_sparse(case: Case, q: Tensor, kv: Tensor, indices: Tensor, **options: Any) -> Case:
    def check(out: Tensor) -> float:
        exact_kv = kv if kv.itemsize == 1 else kv.double()
        exact = reference.sparse_mla(q.double(), exact_kv, indices, **options)
        return error_share(out, exact, q.dtype)

    def compare(theirs: Any, ours: Tensor) -> float:
        out = theirs if isinstance(theirs, Tensor) else theirs[0]
        without_padding = out[..., : q.shape[-2], :]
        return same_output(q.dtype)(without_padding, ours)

    case.ours = partial(sparse_mla, q, kv, indices, **options)
    case.check = check
    case.compare = compare
    return case


def sparse_decode(batch: int, heads: int, tokens: int = 1) -> Case:
    slots = batch * CONTEXT
    scales = torch.ones(slots, 4, device="cuda")
    records = _records(randn(slots, LATENT).to(FP8), scales, randn(slots, KEY - LATENT))
    pages = records.view(FP8).unflatten(0, (-1, PAGE, 1))
    indices = _chosen_keys(batch * tokens, TOP_K).unflatten(0, (batch, tokens))
    indices += int32(range(0, slots, CONTEXT))[:, None, None]
    q = randn(batch, tokens, max(heads, FEWEST_SPARSE_HEADS), KEY)

    def make(peer: Any) -> Call:
        arguments = q, pages, None, None, LATENT, *peer.get_mla_metadata()
        return partial(
            peer.flash_mla_with_kvcache, *arguments, is_fp8_kvcache=True, indices=indices
        )

    rows, row_bytes = batch * tokens, TOP_K * records.shape[1] + heads * _SCORE_FLOPS
    case = Case(rows * heads * TOP_K * _SCORE_FLOPS, rows * row_bytes, _flashmla(make))
    return _with_sparse(case, q[..., :heads, :].contiguous(), pages, indices)


def _v4_cache(slots: int) -> Tensor:
    size = PAGE * _V4_BYTES
    shape = -(-slots // PAGE), size + -size % _V4_PAGE_MULTIPLE
    pool = torch.empty(shape, dtype=torch.uint8, device="cuda")
    cache = pool[:, :size].unflatten(1, (PAGE, 1, _V4_BYTES))
    append_mla_cache(cache, randn(slots, LATENT), torch.arange(slots, device="cuda"))
    return cache.view(FP8)


def deepseek_v4_decode(batch: int, heads: int) -> Case:
    """A window, a sink, and the top k of keys that are compressed by four."""
    compressed, top_k = CONTEXT // 4, min(V4_TOP_K, CONTEXT // 4)
    window, second = _v4_cache(batch * V4_WINDOW), _v4_cache(batch * compressed)
    recent = int32(range(batch * V4_WINDOW)).view(batch, 1, -1)
    chosen = torch.rand(batch, 1, compressed, device="cuda").topk(top_k).indices.int()
    chosen += int32(range(0, batch * compressed, compressed))[:, None, None]
    q = randn(batch, 1, max(heads, FEWEST_SPARSE_HEADS), LATENT)
    sink = randn(q.shape[2], dtype=torch.float32)
    counts = {"topk_length": V4_WINDOW, "extra_topk_length": top_k}
    lengths = {name: int32([count] * batch) for name, count in counts.items()}

    def make(peer: Any) -> Call:
        return partial(
            peer.flash_mla_with_kvcache,
            *(q, window, None, None, LATENT, *peer.get_mla_metadata()),
            is_fp8_kvcache=True,
            indices=recent,
            attn_sink=sink,
            extra_k_cache=second,
            extra_indices_in_kvcache=chosen,
            # vLLM's build has no kernel without them, and SGLang's raises with them.
            **lengths if peer.__name__.startswith("vllm") else {},
        )

    keys, row_flops = V4_WINDOW + top_k, heads * 4 * LATENT
    case = Case(batch * keys * row_flops, batch * (keys * _V4_BYTES + row_flops), _flashmla(make))
    own = {"extra_kv": second, "extra_indices": chosen, "sink": sink[:heads]}
    own |= {name: x[:, None] for name, x in lengths.items()}
    return _with_sparse(case, q[..., :heads, :].contiguous(), window, recent, **own)


def sparse_prefill(tokens: int, heads: int, width: int = KEY, top_k: int = TOP_K) -> Case:
    q, keys = randn(tokens, max(heads, FEWEST_SPARSE_HEADS), width), randn(CONTEXT, 1, width)
    arguments = q, keys, _chosen_keys(tokens, top_k)[:, None], width**-0.5
    peers = _flashmla(lambda peer: partial(peer.flash_mla_sparse_fwd, *arguments))
    own_q, slots = q[:, :heads].contiguous(), arguments[2][:, 0]
    if gpu.is_blackwell() and width == KEY:
        pages, counts = keys.unflatten(0, (-1, PAGE)), int32([top_k] * tokens)
        peers["fi-trtllm"] = _later(trtllm.sparse, own_q, pages, slots, counts)
        peers["fa4"] = _later(fa4.sparse, own_q, pages, slots)
    row_flops = heads * 2 * (width + LATENT)
    case = Case(tokens * top_k * row_flops, size(keys) + tokens * row_flops, peers)
    return _with_sparse(case, own_q, keys, slots)
