"""Variants, each beside a formula for it that shares no code with the library."""

import itertools
import math
from typing import Any, NamedTuple

import pytest
import torch

from cute_core import Alibi, RelativeBias, Sigmoid, SoftCap, Variant, where

from . import dlpack
from .attention import assert_close, int32, limits_of
from .latent import make_keys, paginate


class Everything(Variant):
    """Every softmax hook, and every field of `at`."""

    def __init__(self, gains, stride):
        self.gains, self.stride = gains, stride

    def score(self, score, at):
        return score * self.gains[at.head, 0] + at.request * at.key / at.seqlen_k

    def mask(self, at):
        return ((at.key + at.head) % self.stride != 0) & (at.query != 1)

    def statistics(self, lse, at):
        return lse.logaddexp(at.seqlen_q.float().log() + 2) + 0.001 * at.query

    def output(self, value, at):
        return where(at.channel & 1 == 0, value, -value) * self.gains[at.head, 1] + at.channel / 999


class Signed(Variant):
    """Weights of both signs, far outside the range of FP8 and fp16."""

    def weight(self, score, at):
        return 1e6 * (score / 4).tanh() / at.seqlen_k

    def output(self, value, at):
        return value * 1e-6


class Grid(NamedTuple):
    """Broadcasts against (queries, heads, keys)."""

    request: int
    p: Any
    h: Any
    j: Any


class Case(NamedTuple):
    variant: Any
    score: Any = lambda s, g: s
    weight: Any = None
    lse: Any = lambda lse, g: lse
    output: Any = lambda out, g: out


def make_case(name, heads, device):
    numbers = torch.Generator().manual_seed(1)
    slopes = torch.exp2(-2 - 3 * torch.rand(heads, generator=numbers)).to(device)
    table = (3 * torch.randn(9, heads, generator=numbers)).to(device, torch.bfloat16).T
    gains = (0.5 + torch.rand(heads, 2, generator=numbers)).to(device)

    def capped(s, g):
        return 3 * torch.tanh(s / 3)

    def sloped(s, g):
        return s - slopes[g.h] * (g.p - g.j).abs()

    def biased(s, g):
        return s + table[g.h, (g.j - g.p).clamp(-4, 4) + 4]

    def strided(s, g):
        s = s * gains[g.h, 0] + g.request * g.j.double() / len(g.j)
        return s.masked_fill(((g.j + g.h) % 3 == 0) | (g.p == 1), -math.inf)

    def flipped(out, g):
        channel = torch.arange(out.shape[-1], device=device)
        return out * (1 - 2 * (channel % 2)) * gains[g.h, 1] + channel / 999

    return {
        "softcap": Case(SoftCap(3), capped),
        "alibi": Case(Alibi(slopes), sloped),
        "relative": Case(RelativeBias(table), biased),
        "composed": Case(
            [RelativeBias(table), SoftCap(3), Alibi(slopes)],
            lambda s, g: sloped(capped(biased(s, g), g), g),
        ),
        "sigmoid": Case([SoftCap(3), Sigmoid(-2)], capped, lambda s, g: torch.sigmoid(s - 2)),
        "signed": Case(Signed(), weight=lambda s, g: torch.tanh(s / 4) / len(g.j)),
        "everything": Case(
            Everything(gains, 3),
            strided,
            lse=lambda lse, g: (lse.exp() + len(g.p) * math.e**2).log() + 0.001 * g.p.double(),
            output=flipped,
        ),
    }[name]


def formula(case, request, q, k, v, scale, left=math.inf, sink=None):
    """Causal attention of one request in float64; tensors are (tokens, heads, dim)."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    p = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None, None]
    h, j = torch.arange(q.shape[1], device=q.device)[:, None], torch.arange(len(k), device=q.device)
    grid, hidden = Grid(request, p, h, j), (j > p) | (p - j > left)
    scores = case.score(scale * torch.einsum("ihd,jhd->ihj", q.double(), k), grid)
    if case.weight:
        weights, lse = case.weight(scores, grid).masked_fill(hidden, 0), None
    else:
        powers = scores.exp().masked_fill(hidden, 0)
        total = powers.sum(-1, keepdim=True) + (0 if sink is None else sink.double().exp()[:, None])
        lse = case.lse(total.log(), grid)
        weights, lse = (powers / lse.exp()).nan_to_num(), lse[..., 0]
    out = case.output(torch.einsum("ihj,jhd->ihd", weights, v), grid)
    return out * (weights != 0).any(-1, keepdim=True), lse


def expected(case, queries, keys, values, scale, **options):
    """For lists of requests. The results are ragged."""
    requests = enumerate(zip(queries, keys, values, strict=True))
    outs, lses = zip(*(formula(case, i, *x, scale, **options) for i, x in requests), strict=True)
    return torch.cat(outs), None if case.weight else torch.cat(lses)


NAMES = ["softcap", "alibi", "relative", "composed", "sigmoid", "signed", "everything"]


def some(usual, *axes):
    others = (case for case in itertools.product(*axes) if case not in usual)
    return [*usual, *(pytest.param(*case, marks=pytest.mark.full) for case in others)]


def run(function, case, *arguments, sink, **options):
    """The output and the LSE, and the sink; weights of a variant have neither."""
    if case.weight:
        return (function(*arguments, variant=case.variant, causal=True, **options), None), None
    options |= {"sink": sink, "return_lse": True}
    return function(*arguments, variant=case.variant, causal=True, **options), sink


def sinks(heads, q):
    """A larger one would push a row of one key below fp16's normal numbers."""
    return torch.linspace(
        -1, 2 if q.dtype == torch.float16 else 6, heads, device=q.device
    ).bfloat16()


def check_latent(target, name, dtype, heads, function=dlpack.mla_decode, cache_dtype=None):
    cache_dtype = cache_dtype or dtype
    generator, tokens, device = torch.Generator().manual_seed(0), [2, 2, 2], target.torch_device
    keys = [make_keys(n, generator).to(cache_dtype).float() for n in (700, 2, 0)]
    cache, table = (x.to(device) for x in paginate(keys, 64, generator))
    q = torch.randn(3, 2, heads, 576, generator=generator).to(device, dtype)
    case, keys = make_case(name, heads, device), [x[:, None].to(device) for x in keys]
    arguments = q, cache.to(cache_dtype), table, int32([700, 2, 0], q)
    (out, lse), sink = run(function, case, *arguments, sink=sinks(heads, q), out_scale=0.5)
    values = [0.5 * x[..., :512] for x in keys]
    exact = expected(case, q.flatten(0, 1).split(tokens), keys, values, 576**-0.5, sink=sink)
    flat = (x if x is None else x.flatten(0, 1) for x in (out, lse))
    assert_close(*flat, *exact, *limits_of(q, q))


class EvenKeys(Variant):
    def mask(self, at):
        return at.key % 2 == 0
