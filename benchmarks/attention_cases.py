"""Multi-head attention beside peers whose keys are not paged."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cute_attention import Alibi, SoftCap, attention, reference

from . import gpu
from .case import FP8, Call, Case, causal_scores, error_share, int32, randn, same_output, size
from .peers import fa4, trtllm
from .peers.sdpa import sdpa


def _fa3(function: str, *arguments: Any, **options: Any) -> Callable[[], Call]:
    def make() -> Call:
        try:
            module = import_module("flash_attn_interface")
        except ImportError:
            module = import_module("fa3_fwd_interface")  # the forward-only wheel
        return partial(getattr(module, function), *arguments, **options)

    return make


def _fa4(function: str, *arguments: Any, **options: Any) -> Callable[[], Call]:
    return lambda: partial(fa4.function(function, **options), *arguments)


def _with_ours(case: Case, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Case:
    def check(out: Tensor) -> float:
        exact = reference.attention(q.double(), k.double(), v.double(), **options)
        return error_share(out, exact, q.dtype)

    case.ours = partial(attention, q, k, v, **options)
    case.check = check
    case.compare = same_output(q.dtype)
    return case


def _paged(
    k: Tensor, v: Tensor, keys: list[int], page: int
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The same keys and values in shuffled pages, and the options that find them."""
    counts = [-(-length // page) for length in keys]
    order = torch.randperm(sum(counts), device="cuda", dtype=torch.int32).split(counts)
    table = pad_sequence(list(order), batch_first=True, padding_value=-1)
    within = torch.arange(page, device="cuda")
    slots = torch.cat(
        [(p[:, None] * page + within).flatten()[:n] for p, n in zip(order, keys, strict=True)]
    )
    caches = [x.new_zeros(sum(counts), page, *x.shape[-2:]) for x in (k, v)]
    for cache, x in zip(caches, (k, v), strict=True):
        cache.flatten(0, 1)[slots] = x.flatten(0, -3)
    return caches[0], caches[1], {"page_table": table, "seqused_k": int32(keys)}


def dense(
    batch: int,
    queries: int,
    keys: int,
    heads: tuple[int, int],
    dims: tuple[int, int] = (128, 128),
    *,
    causal: bool = True,
    fp8: bool = False,
    page: int | None = None,
    spread: float = 1.0,
    **options: Any,
) -> Case:
    """`page` is about our keys alone. `spread` is the scores' deviation."""
    q = randn(batch, queries, heads[0], dims[0])
    k, v = (randn(batch, keys, heads[1], dim) for dim in dims)
    q *= spread
    if fp8:
        q, k, v = (x.to(FP8) for x in (q, k, v))
    peers = {"fa3": _fa3("flash_attn_func", q, k, v, causal=causal, num_splits=0)}
    if not fp8 or gpu.is_blackwell():
        peers["fa4"] = _fa4("flash_attn_func", q, k, v, causal=causal)
    if dims in trtllm.RAGGED_DIMS and queries > 1:
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        lengths = [queries] * batch, [keys] * batch
        peers["fi-trtllm"] = partial(trtllm.ragged, *packed, *lengths, causal=causal)
    if not fp8 and (queries == keys or not causal):  # SDPA's causal mask starts at the first key
        for backend in ("cudnn", "fa2") if dims[0] == dims[1] else ("cudnn",):
            peers[backend] = partial(partial, sdpa, backend, q, k, v, causal)
    scores = batch * heads[0] * (causal_scores(queries, keys) if causal else queries * keys)
    case = Case(2 * scores * sum(dims), size(q, k, v) + 2 * q[..., 0].numel() * dims[1], peers)
    if page:
        k, v, paging = _paged(k, v, [keys] * batch, page)
        return _with_ours(case, q, k, v, causal=causal, **paging, **options)
    return _with_ours(case, q, k, v, causal=causal)


def ragged(queries: list[int], keys: list[int], page: int | None = None, **options: Any) -> Case:
    q, k, v = randn(sum(queries), 32, 128), randn(sum(keys), 8, 128), randn(sum(keys), 8, 128)
    q_starts, k_starts = (int32(list(accumulate(side, initial=0))) for side in (queries, keys))
    arguments = q, k, v, q_starts, k_starts, max(queries), max(keys)
    fa3 = partial(_fa3, "flash_attn_varlen_func", *arguments, causal=True)
    flops = 4 * 32 * 128 * sum(map(causal_scores, queries, keys))
    case = Case(flops, size(q, q, k, v), {"fa3": fa3(), "fa3-split": fa3(num_splits=0)})
    longest = {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}
    starts = {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts}
    case.peers["fa4"] = _fa4("flash_attn_varlen_func", q, k, v, causal=True, **starts, **longest)
    if min(queries) > 1:  # it is a prefill kernel
        case.peers["fi-trtllm"] = partial(trtllm.ragged, q, k, v, queries, keys, causal=True)
    if page:
        k, v, paging = _paged(k, v, keys, page)
        return _with_ours(case, q, k, v, causal=True, cu_seqlens_q=q_starts, **paging, **options)
    return _with_ours(case, q, k, v, causal=True, cu_seqlens_q=q_starts, cu_seqlens_k=k_starts)


def variant(kind: str, tokens: int = 8192) -> Case:
    reach = tokens // 8 if kind == "window" else tokens
    q, k, v = (randn(2, tokens, heads, 128) for heads in (32, 8, 8))
    slopes = torch.exp2(-torch.arange(1, 33, device="cuda") / 4)

    def alibi(score: Tensor, _: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return score - slopes[head] * (row - key)

    def softcap(score: Tensor, _: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return 50 * (score / 50).tanh()

    changes = {"alibi": alibi, "softcap": softcap}

    def flex() -> Call:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def sees(_: Tensor, __: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return (key <= row) & (row - key < reach)

        torch.compiler.reset()  # after eight compiles, it would run uncompiled
        blocks = create_block_mask(sees, None, None, tokens, tokens)
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        inputs = [x.transpose(1, 2) for x in (q, k, v)]
        return lambda: compiled(*inputs, changes.get(kind), blocks, enable_gqa=True).transpose(1, 2)

    scores = 2 * 32 * (causal_scores(reach, reach) + (tokens - reach) * reach)
    case = Case(4 * 128 * scores, size(q, q, k, v), {"flex": flex})
    if kind == "softcap":
        case.peers["fa3"] = _fa3("flash_attn_func", q, k, v, causal=True, softcap=50.0)
        case.peers["fa4"] = _fa4("flash_attn_func", q, k, v, causal=True, softcap=50.0)
    if kind == "window":
        case.peers["fa4"] = _fa4("flash_attn_func", q, k, v, window_size=(reach - 1, 0))
    ours = {"alibi": Alibi(slopes), "softcap": SoftCap(50)}.get(kind)
    return _with_ours(case, q, k, v, window=(reach - 1, 0), variant=ours)
