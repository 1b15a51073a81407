"""Variants in the reference and in every kernel, against formulas written separately."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from cute_attention import SoftCap, Variant, attention, mla_decode, reference
from cute_mla_decode.dense import plan
from support.attention import (
    FP8,
    assert_close,
    check,
    int32,
    limits_of,
    make_batch,
    make_qkv,
    offsets,
)
from support.latent import make_keys, paginate
from support.variants import expected, make_case

BF16, FP16 = torch.bfloat16, torch.float16
NAMES = ["softcap", "alibi", "relative", "composed", "sigmoid", "signed", "everything"]
QUERIES, KEYS = [1, 150, 3, 2], [1100, 150, 0, 77]  # split; a causal row 0; no keys; no whole tile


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
    return torch.linspace(-1, 2 if q.dtype == FP16 else 6, heads, device=q.device).bfloat16()


@pytest.mark.parametrize("name", NAMES)
def test_the_reference(name):
    """With left padding, which positions do not count."""
    q, k, v = (torch.randn(2, n, h, 8, dtype=torch.float64) for n, h in ((5, 4), (9, 2), (9, 2)))
    case, options = make_case(name, 4, "cpu"), {"seqstart_k": int32([0, 5], q), "window": (6, 0)}
    (out, lse), sink = run(attention, case, q, k, v, sink=sinks(4, q), **options)
    exact = expected(case, q, [k[0], k[1, 5:]], [v[0], v[1, 5:]], 8**-0.5, left=6, sink=sink)
    torch.testing.assert_close(out.flatten(0, 1), exact[0])
    torch.testing.assert_close(lse if lse is None else lse.flatten(0, 1), exact[1])


@pytest.mark.parametrize(("name", "dtype"), some([("softcap", BF16)], NAMES, [BF16, FP8]), ids=str)
def test_dense(target, name, dtype):
    """Capping turns -inf into a finite score, and the lengths are no multiple of a tile."""
    q, k, v = make_qkv(target, (2, 141), (2, 141), dims=(64, 64), dtype=dtype)
    case = make_case(name, 2, q.device)
    (out, lse), _ = run(attention, case, q, k, v, sink=None)
    flat = (x if x is None else x.flatten(0, 1) for x in (out, lse))
    assert_close(*flat, *expected(case, q, k, v, 64**-0.5), *limits_of(q, k))


PAGED = [(BF16, BF16, 128, 16), (FP8, FP8, 128, 64), (FP16, FP8, 64, 1), (FP16, FP16, 512, 32)]


@pytest.mark.parametrize(
    ("name", "kind"),
    some([("everything", PAGED[0]), ("sigmoid", PAGED[1])], NAMES, PAGED),
    ids=str,
)
def test_paged_and_split_with_a_window_and_a_sink(target, name, kind):
    q_dtype, dtype, dim, page = kind
    qkv, options = make_batch(target, QUERIES, KEYS, page, (4, 1), (dim, dim))
    q, k, v = qkv[0].to(q_dtype), qkv[1].to(dtype), qkv[2].to(dtype)
    case = make_case(name, 4, q.device)
    result, sink = run(attention, case, q, k, v, sink=sinks(4, q), window=(999, 0), **options)
    pages = options["page_table"].long()
    keys, values = (
        [x.double()[row].flatten(0, 1)[:n] for row, n in zip(pages, KEYS, strict=True)]
        for x in (k, v)
    )
    exact = expected(case, q.split(QUERIES), keys, values, dim**-0.5, left=999, sink=sink)
    assert_close(*result, *exact, *limits_of(q, k))


def check_latent(target, name, dtype, heads, function=mla_decode):
    generator, tokens, device = torch.Generator().manual_seed(0), [2, 2, 2], target.torch_device
    keys = [make_keys(n, generator).to(dtype).float() for n in (700, 2, 0)]
    cache, table = (x.to(device) for x in paginate(keys, 64, generator))
    q = torch.randn(3, 2, heads, 576, generator=generator).to(device, dtype)
    case, keys = make_case(name, heads, device), [x[:, None].to(device) for x in keys]
    arguments = q, cache.to(dtype), table, int32([700, 2, 0], q)
    (out, lse), sink = run(function, case, *arguments, sink=sinks(heads, q), out_scale=0.5)
    values = [0.5 * x[..., :512] for x in keys]
    exact = expected(case, q.flatten(0, 1).split(tokens), keys, values, 576**-0.5, sink=sink)
    flat = (x if x is None else x.flatten(0, 1) for x in (out, lse))
    assert_close(*flat, *exact, *limits_of(q, q))


LATENT = [(BF16, 5), (BF16, 64), (FP8, 16), (FP8, 64), (FP16, 16)]


@pytest.mark.parametrize(
    ("name", "kind"),
    some([("everything", LATENT[0]), ("signed", LATENT[1])], NAMES, LATENT),
    ids=str,
)
def test_latent(target, name, kind):
    check_latent(target, name, *kind)


@pytest.mark.one_arch
@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", NAMES)
def test_the_latent_reference(target, name):
    check_latent(target, name, BF16, 3, reference.mla_decode)


@pytest.mark.full
@pytest.mark.parametrize("name", ["everything", "signed"])
def test_latent_rows_summed_in_segments(target, monkeypatch, name):
    usual = plan.kernel_spec
    monkeypatch.setattr(plan, "kernel_spec", lambda *a: replace(usual(*a), segment_blocks=1))
    monkeypatch.setattr("cute_attention._ops.eager.mla_decode._known", {})
    check_latent(target, name, BF16, 64)


@pytest.mark.one_arch
def test_unused_rows_stay_empty(target):
    """The row hooks would give them something else; one request is split."""
    qkv, options = make_batch(target, [3, 3], [1100, 5], 16, (4, 1))
    q, case = torch.cat([qkv[0], qkv[0]]), make_case("everything", 4, qkv[0].device)
    options |= {"seqused_q": int32([1, 1], q), "cu_seqlens_q": offsets([3, 3], q)}
    (out, lse), _ = run(attention, case, q, *qkv[1:], sink=sinks(4, q), **options)
    unused = [1, 2, *range(4, 12)]
    assert (out[unused] == 0).all() and (lse[unused] == -math.inf).all()
    assert (out[[0, 3]] != 0).any() and lse[[0, 3]].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("cap", [5, 30, 50])
def test_the_hardware_tanh_is_exact_enough(target, dtype, cap):
    check(*make_qkv(target, (2, 999), (2, 3001), (8, 2), dtype=dtype), variant=SoftCap(cap))


class Blocks(Variant):
    """An additive mask as models write it, which leaves the first query no key."""

    def __init__(self):
        self.size, self.temperature = 41.0, 0.625

    def score(self, score, at):
        apart = (at.key / self.size).floor() != (at.query / self.size).floor()
        hidden = apart | (at.query == 0)
        return score + hidden * (torch.finfo(torch.float32).min / 2) / self.temperature


@pytest.mark.one_arch
def test_exact_division_and_the_lowest_float(target):
    check(*make_qkv(target, (1, 130), (1, 130), (1, 1), (64, 64)), variant=Blocks())
