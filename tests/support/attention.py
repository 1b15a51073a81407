"""Inputs that make attention's features matter, and the accuracy that results are held to."""

import math
from itertools import accumulate

import torch

import cute_attention
from cute_attention import reference
from cute_attention._ops import eager as _eager
from cute_fmha_prefill.forward import plan

#: Relative L2 error against float64. A single row may have three times as much.
LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3}
LSE_LIMIT = {"atol": 1e-3, "rtol": 1e-6}
FP8, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_LIMIT, FP8_CACHE_LIMIT = 4e-2, 1e-2
#: Hopper's FP8 tensor cores cut a score to about 13 bits at each of its steps, 18 at most.
FP8_LSE_LIMIT = {"atol": 1e-2, "rtol": 18 * 2.0**-13}


def int32(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def offsets(lengths, like, start=0):
    return int32(list(accumulate(lengths, initial=start)), like)


def make_qkv(target, queries, keys, heads=(2, 1), dims=(128, 128), dtype=torch.bfloat16, seed=0):
    """`queries` and `keys` are the leading axes: (batch, tokens), or (tokens,) if ragged.

    The keys' size rises and falls along a request, so rescaling happens in either direction.
    """
    generator = torch.Generator().manual_seed(seed)
    q = torch.randn(*queries, heads[0], dims[0], generator=generator)
    k = torch.randn(*keys, heads[1], dims[0], generator=generator)
    v = torch.randn(*keys, heads[1], dims[1], generator=generator)
    k *= 2.2 + 2 * torch.cos(torch.arange(keys[-1]) / 90)[:, None, None]
    return [x.to(target.torch_device, dtype) for x in (q, k, v)]


def make_batch(
    target, queries, keys, page, heads=(4, 2), dims=(128, 128), dtype=torch.bfloat16, **where
):
    """q, k and v, and the options. Keys before `unused` are NaN too."""
    q, k, v = make_qkv(target, (sum(queries),), (sum(keys),), heads, dims, dtype)
    counts = [-(-length // page) for length in keys]
    generator = torch.Generator().manual_seed(where.get("seed", 0))
    order = (torch.randperm(sum(counts), generator=generator) + 1).to(q.device).split(counts)
    table = torch.full((len(keys), max(counts) + 1), -1, dtype=torch.int32, device=q.device)
    caches = [x.new_full((sum(counts) + 1, page, *x.shape[1:]), math.nan) for x in (k, v)]
    for i, (pages, first) in enumerate(
        zip(order, where.get("unused", [0] * len(keys)), strict=True)
    ):
        table[i, : len(pages)] = pages
        positions = torch.arange(min(first, keys[i]), keys[i], device=q.device)
        for cache, x in zip(caches, (k, v), strict=True):
            cache[pages[positions // page], positions % page] = x.split(keys)[i][positions]
    options = {"cu_seqlens_q": offsets(queries, q), "seqused_k": int32(keys, q)}
    return (q, *caches), options | {"page_table": table}


def choose_tiles(monkeypatch, tall):
    """Overrule the choice between Hopper's two heights of tile, and split no keys."""
    monkeypatch.setattr(_eager.attention, "_known", {})
    monkeypatch.setattr(plan, "_TALL_COST", 0 if tall else math.inf)
    monkeypatch.setattr(plan, "_may_split", lambda *_: False)


def assert_close(out, lse, expected, expected_lse, limit=None, lse_limit=LSE_LIMIT):
    limit = limit or LIMITS[out.dtype]
    assert out.shape == expected.shape
    assert out.isfinite().all()
    error = out.double() - expected
    assert error.norm() <= limit * expected.norm()
    assert (error.norm(dim=-1) <= 3 * limit * expected.norm(dim=-1)).all()
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, **lse_limit)


def limits_of(q, k):
    if q.itemsize == 1:
        return FP8_LIMIT, FP8_LSE_LIMIT
    return FP8_CACHE_LIMIT if k.itemsize == 1 else None, LSE_LIMIT


def check(q, k, v, return_lse=True, **options):
    """Run the kernel into an output full of NaN, and hold it to the float64 reference."""
    out, dtype = options.pop("out", None), torch.bfloat16 if q.itemsize == 1 else q.dtype
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype) if out is None else out
    # The allocator will hand this block out again for the LSE.
    q.new_full(q.shape[:-1], math.nan, dtype=torch.float32)
    options["return_lse"] = return_lse
    result = cute_attention.attention(q, k, v, out=out.fill_(math.nan), **options)
    exact = reference.attention(q.double(), k.double(), v.double(), **options)
    (result, lse), exact = (x if return_lse else (x, None) for x in (result, exact))
    assert result is out
    assert_close(out, lse, *exact, *limits_of(q, k))
    return out, lse
