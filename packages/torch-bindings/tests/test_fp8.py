"""`attention` on FP8 tensor cores, and with 16-bit queries over an FP8 cache."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from cute_attention import attention, reference
from cute_attention._ops import eager as _eager
from cute_fmha_prefill.forward import plan
from support.attention import E5M2, FP8, check, choose_tiles, int32, make_batch, make_qkv, offsets

BF16, FP16 = torch.bfloat16, torch.float16
DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (80, 48)]
#: Of the query and of the cache.
TYPES = [(FP8, FP8), (BF16, FP8), (FP16, FP8), (BF16, E5M2)]


def quantised(qkv, types):
    return [x.to(dtype) for x, dtype in zip(qkv, (*types, types[1]), strict=True)]


def descales(q, batch, key_heads):
    """One of each kind: for every request and head, expanded over requests, and a lone number."""
    each = torch.linspace(0.4, 1.3, batch * key_heads, device=q.device).view(batch, key_heads)
    return {
        "q_descale": torch.tensor(0.8, device=q.device),
        "k_descale": each,
        "v_descale": 3 * each[-1:].expand(batch, key_heads),
    }


def full(cases):
    return [pytest.param(*case, marks=pytest.mark.full) for case in cases]


@pytest.mark.parametrize(
    ("dims", "types"),
    [((128, 128), TYPES[0]), *full(itertools.product(DIMS, TYPES))],
    ids=str,
)
def test_dense(target, dims, types):
    q, k, v = make_qkv(target, (2, 70), (2, 500), (4, 2), dims)
    k[1, 333:] = v[1, 333:] = math.nan
    options = descales(q, 2, 2) | {"seqused_k": int32([500, 333], q)}
    check(*quantised((q, k, v), types), causal=True, **options)
    if dims == (128, 128):
        check(*quantised((q[:1], k[:1], v[:1]), types))


@pytest.mark.parametrize(
    ("dims", "types", "page"),
    [
        ((256, 256), TYPES[0], 16),
        ((192, 128), TYPES[1], 1),
        *full(itertools.product(DIMS, TYPES[:2], [1, 16, 256])),
        *full([((128, 128), types, 64) for types in TYPES] + [((512, 512), TYPES[1], 16)]),
    ],
    ids=str,
)
def test_a_mixed_batch_with_window_and_sink(target, dims, types, page):
    qkv, options = make_batch(target, [1, 140, 0, 2], [1500, 200, 5, 7], page, (2, 2), dims)
    options |= descales(qkv[0], 4, 2) | {"sink": torch.tensor([1.0, 9.0], device=qkv[0].device)}
    check(*quantised(qkv, types), causal=True, window=(1300, None), **options)


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("tall", [False, True])
@pytest.mark.parametrize(
    ("dims", "types"),
    [((128, 128), TYPES[0]), *full(itertools.product([*DIMS[:3], (128, 64)], TYPES[:2]))],
    ids=str,
)
def test_both_heights_of_tile(target, monkeypatch, tall, dims, types):
    choose_tiles(monkeypatch, tall)
    check(*quantised(make_qkv(target, (1, 70), (1, 1400), (3, 1), dims), types), causal=True)


@pytest.mark.arch("sm_100a")
def test_e5m2_on_blackwell(target):
    check(*quantised(make_qkv(target, (1, 70), (1, 300)), (E5M2, E5M2)), causal=True)


@pytest.mark.arch("sm_90a")
@pytest.mark.launches_nothing
def test_e5m2_queries_are_refused_on_hopper(target):
    with pytest.raises(NotImplementedError, match="not e5m2, on Hopper"):
        attention(*quantised(make_qkv(target, (1, 1), (1, 1)), (E5M2, E5M2)))


@pytest.mark.one_arch
def test_a_cache_of_bytes_and_a_descale_of_zero(target):
    q, k, v = quantised(make_qkv(target, (1, 5), (1, 140)), TYPES[0])
    options = {"k_descale": torch.zeros(1, device=q.device)}
    out, _ = check(q, k, v, **options)
    assert torch.equal(attention(q, k.view(torch.uint8), v.view(torch.uint8), **options), out)


def test_the_reference_multiplies_by_descales():
    q, k, v = (torch.randn(2, 3, heads, 16).to(FP8) for heads in (4, 2, 2))
    options = descales(q, 2, 2)
    k_factor, v_factor = (options[name][:, None, :, None] for name in ("k_descale", "v_descale"))
    expected = reference.attention(0.8 * q.float(), k_factor * k.float(), v_factor * v.float())
    for cache in ((k, v), (k.view(torch.uint8), v.view(torch.uint8))):
        torch.testing.assert_close(attention(q, *cache, **options), expected.bfloat16())


def one_signed(target, keys, dim, spread):
    """Values in [1, 2], so that nothing an accumulator loses cancels out."""
    q, k, v = make_qkv(target, (1, 16), (1, keys), (1, 1), (dim, dim), torch.float32)
    return quantised((q * spread, k, 1 + v.sigmoid()), TYPES[0])


@pytest.mark.arch("sm_90a")
def test_the_carry_and_segments(target, monkeypatch):
    """With a carry every two key blocks, and segments of eight."""
    usual = plan.kernel_spec
    short = {"promotion_blocks": 2, "segment_blocks": 8}
    monkeypatch.setattr(_eager.attention, "_known", {})
    monkeypatch.setattr(plan, "kernel_spec", lambda *a: replace(usual(*a), **short))
    monkeypatch.setattr(plan, "_may_split", lambda *_: False)
    check(*quantised(make_qkv(target, (1, 70), (1, 2900), (1, 1), (64, 64)), TYPES[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [1 << 10, 1 << 13, 1 << 17, 1 << 20])
@pytest.mark.parametrize(("dim", "tall"), [(64, True), (128, False), (128, True), (256, False)])
@pytest.mark.parametrize("spread", [0.0, 0.3, 1.0])
def test_the_error_does_not_grow_with_unsplit_keys(target, monkeypatch, keys, dim, tall, spread):
    choose_tiles(monkeypatch, tall)
    check(*one_signed(target, keys, dim, spread))


@pytest.mark.full
@pytest.mark.arch("sm_100a")
def test_many_small_weights_are_not_lost_on_blackwell(target, monkeypatch):
    monkeypatch.setattr(plan, "_may_split", lambda *_: False)
    check(*one_signed(target, 1 << 15, 128, 1.0))


@pytest.mark.gpu
@pytest.mark.parametrize("types", TYPES[:2], ids=str)
@pytest.mark.parametrize("page", [None, 1, 64])
def test_many_tiles_give_the_same_bits(target, types, page):
    queries, keys = [3000, 1, 1, 700], [3500, 9000, 1, 700]
    if page:
        qkv, options = make_batch(target, queries, keys, page, (16, 4))
    else:
        qkv = make_qkv(target, (sum(queries),), (sum(keys),), (16, 4))
        options = {"cu_seqlens_q": offsets(queries, qkv[0]), "cu_seqlens_k": offsets(keys, qkv[0])}
    qkv, options = quantised(qkv, types), options | descales(qkv[0], 4, 4) | {"causal": True}
    out, _ = check(*qkv, **options)
    assert all(torch.equal(attention(*qkv, **options), out) for _ in range(20))
