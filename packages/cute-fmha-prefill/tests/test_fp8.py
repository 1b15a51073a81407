"""`attention` on FP8 tensor cores, and with 16-bit queries over an FP8 cache."""

import itertools
import math

import pytest
import torch

from cute_attention import reference
from support.attention import (
    E5M2,
    FP8,
    assert_close,
    check,
    descales,
    int32,
    make_batch,
    make_qkv,
    offsets,
)
from support.dlpack import attention
from support.overrides import (
    change_config,
    choose_tiles,
    prefer_tile,
    record_attention_plans,
    run_steps_beside,
    split_keys,
)

BF16, FP16 = torch.bfloat16, torch.float16
DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512), (80, 48)]
#: Of the query and of the cache.
TYPES = [(FP8, FP8), (BF16, FP8), (FP16, FP8), (BF16, E5M2)]


def quantised(qkv, types):
    return [x.to(dtype) for x, dtype in zip(qkv, (*types, types[1]), strict=True)]


def full(cases):
    return [pytest.param(*case, marks=pytest.mark.full) for case in cases]


@pytest.mark.parametrize(
    ("dims", "types"),
    [((128, 128), TYPES[0]), *full(itertools.product(DIMS, TYPES))],
    ids=str,
)
def test_dense(target, monkeypatch, dims, types):
    q, k, v = make_qkv(target, (2, 70), (2, 500), (4, 2), dims)
    k[1, 333:] = v[1, 333:] = math.nan
    options = descales(q, 2, 2) | {"seqused_k": int32([500, 333], q)}
    check(*quantised((q, k, v), types), causal=True, **options)
    if dims == (128, 128):
        prefer_tile(monkeypatch, large=False)  # in place of the short form
        check(*quantised((q[:1], k[:1], v[:1]), types))


@pytest.mark.parametrize(
    ("dims", "types", "page"),
    [
        ((256, 256), TYPES[0], 16),
        ((192, 128), TYPES[1], 1),
        *full(itertools.product(DIMS, TYPES[:2], [1, 16, 256])),
        *full([((128, 128), types, 64) for types in TYPES]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_mixed_batch_with_window_and_sink(target, monkeypatch, dims, types, page):
    run_steps_beside(monkeypatch, page == 256)
    qkv, options = make_batch(target, [1, 140, 0, 2], [1500, 200, 5, 7], page, (2, 2), dims)
    options |= descales(qkv[0], 4, 2) | {"sink": torch.tensor([1.0, 9.0], device=qkv[0].device)}
    check(*quantised(qkv, types), causal=True, window=(1300, None), **options)


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("dims", "types"),
    [((128, 128), TYPES[0]), *full(itertools.product([*DIMS[:3], (128, 64)], TYPES[:2]))],
    ids=str,
)
def test_both_heights_of_tile(target, monkeypatch, large, dims, types):
    choose_tiles(monkeypatch, large)
    check(*quantised(make_qkv(target, (1, 70), (1, 1400), (3, 1), dims), types), causal=True)


@pytest.mark.full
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


def one_signed(target, keys, dim, spread):
    """Values in [1, 2], so that nothing an accumulator loses cancels out."""
    q, k, v = make_qkv(target, (1, 16), (1, keys), (1, 1), (dim, dim), torch.float32)
    return quantised((q * spread, k, 1 + v.sigmoid()), TYPES[0])


@pytest.mark.arch("sm_90a")
@pytest.mark.slow
def test_the_carry_and_segments(target, monkeypatch):
    """With a carry every two key blocks, and segments of eight."""
    change_config(monkeypatch, "attention", promotion_blocks=2, segment_blocks=8)
    split_keys(monkeypatch, False)
    check(*quantised(make_qkv(target, (1, 70), (1, 2900), (1, 1), (64, 64)), TYPES[0]))


def with_scores(target, scores, dim=128):
    """70 queries that all have these scores with a scale of 1, and values of one sign."""
    q, k, v = make_qkv(target, (1, 70), (1, len(scores)), (1, 1), (dim, dim), torch.float32)
    q[:], k[:] = 0, 0
    q[..., 0], k[0, :, 0, 0] = 1, scores
    return q, k, 1 + v.sigmoid()


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("place", [-1, -700], ids=["first-block", "later"])
@pytest.mark.slow
def test_small_weights_count_after_a_lone_large_score(target, monkeypatch, large, place):
    """Beside it they round to zero, and only they have values. Blocks go from last to first."""
    choose_tiles(monkeypatch, large)
    scores = torch.zeros(2688)
    scores[place - 200 : place] = scores[place:][:200] = -64  # it shares its block with nothing
    scores[place] = 12
    q, k, v = with_scores(target, scores)
    v[:, place] = 0
    check(*quantised((q, k, v), TYPES[0]), scale=1.0)


@pytest.mark.arch("sm_90a")
@pytest.mark.slow
def test_small_weights_count_after_scores_have_risen_by_steps(target, monkeypatch):
    """No step is a leap, so `row_max` drops only at the end of the period."""
    choose_tiles(monkeypatch, large=True)
    scores = torch.zeros(3 * 1152)
    scores[-1152:] = -64
    places = [-1, -200, -400, -600, -800]
    scores[places] = torch.tensor([0.0, 3, 6, 9, 12])
    q, k, v = with_scores(target, scores)
    v[:, places] = 0
    check(*quantised((q, k, v), TYPES[0]), scale=1.0)


@pytest.mark.arch("sm_90a")
def test_rows_whose_scores_are_all_negative(target, monkeypatch):
    """Their maximum takes another path. The lowest score is far below e4m3's range for P."""
    choose_tiles(monkeypatch, large=True)
    q, k, v = with_scores(target, -torch.linspace(2, 24, 400))
    q[:, ::3] *= -1
    check(*quantised((q, k, v), TYPES[0]), scale=1.0)


@pytest.mark.arch("sm_90a")
@pytest.mark.slow
def test_row_sums_from_the_tensor_cores(target, monkeypatch):
    """The exact sums are taken only for an LSE or a sink, and change no bit of the output."""
    choose_tiles(monkeypatch, large=True)
    plans = record_attention_plans(monkeypatch)
    qkv = quantised(make_qkv(target, (1, 70), (1, 300), (3, 1)), TYPES[0])
    assert torch.equal(check(*qkv, causal=True)[0], attention(*qkv, causal=True))
    check(*qkv, sink=torch.tensor([1.0, 9.0, 14.0], device=qkv[0].device), return_lse=False)
    assert [plan.launches[0].spec.config.has_lse for plan in plans] == [True, False, True]


@pytest.mark.full
@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize(("dim", "return_lse"), [(128, False), (128, True), (256, True)])
def test_periods_and_segments_in_the_large_tile(target, monkeypatch, dim, return_lse):
    change_config(monkeypatch, "attention", promotion_blocks=2, segment_blocks=8)
    choose_tiles(monkeypatch, large=True)
    qkv = quantised(make_qkv(target, (1, 70), (1, 1900), (3, 1), (dim, dim)), TYPES[0])
    check(*qkv, return_lse=return_lse)


@pytest.mark.full
@pytest.mark.arch("sm_90a")
def test_the_widest_kernel_sums_in_segments(target, monkeypatch):
    """It has no room for promotion, so no accumulator may take more keys than between two."""
    split_keys(monkeypatch, False)
    plans = record_attention_plans(monkeypatch)
    check(*quantised(make_qkv(target, (1, 70), (1, 2000), (2, 1), (512, 512)), TYPES[0]))
    config = plans[0].launches[0].spec.config
    assert 0 < config.segment_blocks * config.tile_n <= config.longest_sum


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [1 << 10, 1 << 13, 1 << 17, 1 << 20])
@pytest.mark.parametrize(
    ("dim", "large"), [(64, True), (128, False), (128, True), (256, False), (512, False)]
)
@pytest.mark.parametrize("spread", [0.0, 0.3, 1.0])
def test_the_error_does_not_grow_with_unsplit_keys(target, monkeypatch, keys, dim, large, spread):
    choose_tiles(monkeypatch, large)
    check(*one_signed(target, keys, dim, spread))


@pytest.mark.full
@pytest.mark.arch("sm_100a")
def test_many_small_weights_are_not_lost_on_blackwell(target, monkeypatch):
    split_keys(monkeypatch, False)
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


@pytest.mark.parametrize("tokens", [4, 70], ids=["decode", "prefill"])
def test_a_bf16_query_keeps_its_range_and_digits_over_an_fp8_cache(target, monkeypatch, tokens):
    """The MMAs may take fp16. Heads far outside its range get descales that undo their size."""
    prefer_tile(monkeypatch, large=False)
    (q, k, v), options = make_batch(target, [tokens], [200 + 4 * tokens], 16, (12, 3))
    k, v, options["return_lse"] = k.to(FP8), v.to(FP8), True
    exact = reference.attention(q.double(), k.double(), v.double(), **options)
    sizes = torch.tensor([2.0**-60, 1, 2.0**70], device=q.device)
    q *= sizes.repeat_interleave(4)[:, None].to(q)
    assert_close(*attention(q, k, v, k_descale=1 / sizes[None], **options), *exact)  # bf16's limit
