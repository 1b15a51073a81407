"""Attention written out for one request in float64, sharing no code with the library."""

import math

import pytest
import torch

from .attention import FP8, assert_close

BF16 = torch.bfloat16


def random(device, *shape, dtype=BF16):
    return torch.randn(shape).to(device, dtype)


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def formula(q, k, v, *, scale=None, causal=False, window=(-1, -1), **more):
    """For (tokens, heads, dim): the output, and the natural LSE of (tokens, heads).

    `more` may hold `cap`, `slopes`, `sink`, and `keep(position, key)`.
    """
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->ihj", q, k) * (scale or q.shape[-1] ** -0.5)
    key = torch.arange(len(k), device=q.device)
    position = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None, None]
    if cap := more.pop("cap", None):
        scores = cap * torch.tanh(scores / cap)
    if "slopes" in more:
        scores = scores - more.pop("slopes")[:, None] * (position - key).abs()
    hidden = (key > position) & causal
    hidden |= (key < position - window[0]) & (window[0] >= 0)
    hidden |= (key > position + window[1]) & (window[1] >= 0)
    if "keep" in more:
        hidden |= ~more.pop("keep")(position, key)
    weights = scores.masked_fill(hidden, -math.inf).exp()
    total = weights.sum(-1) + (more.pop("sink").double().exp() if "sink" in more else 0)
    assert not more
    return torch.einsum("ihj,jhd->ihd", weights, v) / total.clamp(1e-300)[..., None], total.log()


def each(queries, keys, values=None, join=torch.cat, **options):
    """`formula` for each request. Latent keys are their own values."""
    values = [k[..., :512] for k in keys] if values is None else values
    results = [formula(*qkv, **options) for qkv in zip(queries, keys, values, strict=True)]
    return tuple(join(parts) for parts in zip(*results, strict=True))


def chosen(q, slots, indices, counts=None, **options):
    """Each token of `q` over its own valid entries of `indices`, into (slots, 1, 576)."""
    counts = [indices.shape[-1]] * len(q) if counts is None else counts
    rows = [row[: max(count, 0)] for row, count in zip(indices, counts, strict=True)]
    return each(
        q[:, None], [slots[row[(row >= 0) & (row < len(slots))]] for row in rows], **options
    )


def pages_of(requests, size):
    """A cache of scattered pages that is NaN where unused, and a table padded with -1."""
    counts, like = [-(-len(x) // size) for x in requests], requests[0]
    cache = torch.full((sum(counts) + 2, size, *like.shape[1:]), math.nan, device=like.device)
    table = torch.full((len(requests), max(counts) + 1), -1, dtype=torch.int32)
    order = (torch.randperm(sum(counts), generator=torch.Generator().manual_seed(1)) + 1).split(
        counts
    )
    for row, x, pages in zip(table, requests, order, strict=True):
        row[: len(pages)] = pages
        for page, part in zip(pages.tolist(), x.float().split(size), strict=False):
            cache[page, : len(part)] = part
    return cache.to(like.dtype), table.to(like.device)


def records_of(device, pages, size=64, powers_of_two=False):
    """A cache of 656-byte records, and what it stands for as (slots, 1, 576)."""
    slots = pages * size
    latent, rotary = random(device, slots, 4, 128, dtype=FP8), random(device, slots, 64)
    scales = (torch.rand(slots, 4, 1) + 0.5).to(device)
    scales = torch.where(scales < 1, 0.5, 2.0) if powers_of_two else scales
    cache = torch.cat([x.flatten(1).view(torch.uint8) for x in (latent, scales, rotary)], 1)
    keys = torch.cat([(latent.double() * scales).flatten(1), rotary.double()], 1)
    return cache.view(pages, size, 1, 656), keys[:, None]


def indexer_cache(device, pages, size=64):
    """The indexer's cache, then its keys and scales by page."""
    keys, scales = random(device, pages, size, 128, dtype=FP8), torch.rand(pages, size).to(device)
    cache = torch.cat([x.flatten(1).view(torch.uint8) for x in (keys, scales)], 1)
    return cache.view(pages, size, 1, 132), keys, scales


def assert_matches(out, lse, expected, expected_lse=None, *limits):
    """An LSE must also be contiguous, as the peers' are."""
    assert lse is None or lse.is_contiguous()
    assert_close(out, lse, expected, expected_lse, *limits)


def cases_in(namespace, *simulated_by_default):
    """A module's `case_` functions, which take a device: plain, and for a test with `target`."""
    found = {name[5:]: x for name, x in namespace.items() if name.startswith("case_")}
    assert set(simulated_by_default) <= set(found)
    plain = [pytest.param(x, id=name) for name, x in found.items()]
    marks = {name: () if name in simulated_by_default else pytest.mark.full for name in found}
    return plain, [pytest.param(x, id=name, marks=marks[name]) for name, x in found.items()]
