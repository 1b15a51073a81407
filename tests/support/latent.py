"""Latent attention inputs as a server has them: scattered pages, and NaN wherever nothing is."""

import math

import torch

from cute_attention import reference

from . import dlpack
from .attention import FP8, FP8_LIMIT, FP8_LSE_LIMIT, assert_close, int32


def make_keys(length, generator):
    """Their size rises and falls along a request, so rescaling happens in either direction."""
    keys = torch.randn(length, 576, generator=generator)
    return keys * (2.2 + 2 * torch.cos(torch.arange(length) / 90))[:, None]


def paginate(requests, page, generator=None):
    """A cache in which page 0 and every page's tail are NaN, and a table padded with -1."""
    counts = [-(-len(keys) // page) for keys in requests]
    order = torch.randperm(sum(counts), generator=generator) + 1
    cache = torch.full((sum(counts) + 1, page, 576), math.nan)
    table = torch.full((len(requests), max(counts, default=0) + 1), -1, dtype=torch.int32)
    for row, keys, pages in zip(table, requests, order.split(counts), strict=True):
        row[: len(pages)] = pages
        positions = torch.arange(len(keys))
        cache[pages[positions // page], positions % page] = keys
    return cache, table


def make_paged(target, lengths, queries, heads=16, page=64, dtype=torch.bfloat16, seed=0):
    """The four positional arguments. `queries` are q's leading axes, or the tokens a request."""
    generator, device = torch.Generator().manual_seed(seed), target.torch_device
    leading = queries if isinstance(queries, tuple) else (len(lengths), queries)
    q = torch.randn(*leading, heads, 576, generator=generator).to(device, dtype)
    cache, table = paginate([make_keys(max(n, 0), generator) for n in lengths], page, generator)
    return q, cache.to(device, dtype), table.to(device), int32(lengths, q)


def _exact(x):
    if isinstance(x, tuple):
        return tuple(map(_exact, x))
    return (x.view(FP8) if x.dtype == torch.uint8 else x).double()


def assert_right(out, lse, q, cache, *arguments, **options):
    exact = reference.mla_decode(_exact(q), _exact(cache), *arguments, return_lse=True, **options)
    fp8 = (q[0] if isinstance(q, tuple) else q).dtype == FP8
    assert_close(out, lse, *exact, *((FP8_LIMIT, FP8_LSE_LIMIT) if fp8 else ()))


def check(q, cache, *arguments, out=None, through=dlpack.mla_decode, **options):
    """Run with NaN in the output and the workspace, and hold it to the float64 reference."""
    given = {} if out is None else {"out": out.fill_(math.nan)}
    result, lse = through(q, cache, *arguments, return_lse=True, **given, **options)
    assert out is None or result is out
    assert_right(result, lse, q, cache, *arguments, **options)
    return result, lse
