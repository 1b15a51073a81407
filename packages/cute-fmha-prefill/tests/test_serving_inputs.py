"""The ugly inputs that servers pass."""

import math

import pytest
import torch

from cute_core.runtime import cache
from support.attention import check, int32, make_qkv, offsets
from support.dlpack import attention
from support.overrides import record_attention_plans

pytestmark = pytest.mark.usefixtures("either_kernel")


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_unused_cache_has_no_effect(target, poison):
    q, k, v = make_qkv(target, (3, 20), (3, 300))
    used = [1, 129, 250]
    clean, _ = check(q, k, v, seqused_k=int32(used, q))
    for request, length in enumerate(used):
        k[request, length:] = v[request, length:] = poison
    assert torch.equal(attention(q, k, v, seqused_k=int32(used, q)), clean)


@pytest.mark.parametrize("causal", [False, True])
def test_nan_in_neighbouring_requests(target, causal):
    q, k, v = make_qkv(target, (90,), (230,))
    options = {"cu_seqlens_q": offsets([30, 41, 19], q), "cu_seqlens_k": offsets([50, 150, 30], q)}
    clean, _ = check(q, k, v, causal=causal, **options)
    q[:30] = q[71:] = k[:50] = k[200:] = v[:50] = v[200:] = math.nan
    out = attention(q, k, v, causal=causal, **options)
    assert torch.equal(out[30:71], clean[30:71])
    assert out[:30].isnan().all()


def test_keys_before_the_window_may_hold_anything(target):
    q, k, v = make_qkv(target, (1, 10), (1, 400))
    k[:, :290] = v[:, :290] = math.nan
    check(q, k, v, causal=True, window=(100, None))


def test_padding_rows_are_zero(target):
    q, k, v = make_qkv(target, (4, 9), (4, 40))
    q[1:] = k[1:] = v[1:] = math.nan
    lengths = {"seqused_q": int32([9, 9, 0, -3], q), "seqused_k": int32([40, -7, 0, 40], q)}
    out, lse = check(q, k, v, **lengths)
    assert (out[1:] == 0).all()
    assert (lse[1:] == -math.inf).all()


def test_tokens_outside_all_requests_are_zero(target):
    q, k, v = make_qkv(target, (200,), (60,))
    q[:3] = q[43:] = math.nan
    lengths = {"cu_seqlens_q": offsets([40, 0, 0], q, 3), "cu_seqlens_k": offsets([50, 0, 0], q)}
    out, _ = check(q, k, v, causal=True, **lengths)
    assert (out[:3] == 0).all()
    assert (out[43:] == 0).all()


@pytest.mark.parametrize("filler", [0, -1])
def test_offsets_padded_with_a_constant(target, filler):
    q, k, v = make_qkv(target, (200,), (200,))
    starts = int32([0, 70, 150, filler, filler], q)
    out, _ = check(q, k, v, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)
    assert out.any(-1).all(-1).tolist() == [True] * 150 + [False] * 50


def test_rows_without_keys_are_zero_even_beside_infinite_values(target):
    q, k, v = make_qkv(target, (1, 20), (1, 10))
    v[:, 3] = math.inf
    out = attention(q, k, v, causal=True, seqused_q=int32([15], q))
    assert (out[:, :5] == 0).all()
    assert (out[:, 15:] == 0).all()


def test_output_in_place_of_the_queries(target):
    q, k, v = make_qkv(target, (1, 200), (1, 200))
    expected = attention(q, k, v, causal=True)
    *inputs, out = torch.cat([q, k, v, q], dim=2).split([2, 1, 1, 2], dim=2)  # interleaved
    assert torch.equal(attention(q, k, v, causal=True, out=q), expected)
    assert torch.equal(attention(*inputs, causal=True, out=out), expected)


def test_no_keys(target):
    out, lse = check(*make_qkv(target, (2, 5), (2, 0)))
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def test_no_requests(target):
    q, k, v = make_qkv(target, (5,), (0,))
    out, _ = check(q, k, v, cu_seqlens_q=offsets([], q), cu_seqlens_k=offsets([], q))
    assert (out == 0).all()


@pytest.mark.launches_nothing
@pytest.mark.parametrize(("queries", "keys"), [((0, 4), (0, 4)), ((2, 0), (2, 4))])
def test_no_queries(target, queries, keys):
    out, lse = attention(*make_qkv(target, queries, keys, dims=(128, 64)), return_lse=True)
    assert (out.shape, lse.shape) == ((*queries, 2, 64), (*queries, 2))


def test_more_than_32_requests_and_empty_ones(target):
    lengths = [0] * 33 + [3, 0, 1] + [0] * 40 + [70, 2]
    q, k, v = make_qkv(target, (sum(lengths),), (sum(lengths),))
    check(q, k, v, causal=True, cu_seqlens_q=offsets(lengths, q), cu_seqlens_k=offsets(lengths, q))


def test_wild_lengths_stay_in_bounds(target):
    q, k, v = make_qkv(target, (20,), (30,))
    guarded = torch.full((3, *q.shape), 7.0, dtype=q.dtype, device=q.device)
    wild = [-(2**31), 2**31 - 1, 5, -1, 10**9]
    attention(
        q,
        k,
        v,
        out=guarded[1],
        causal=True,
        cu_seqlens_q=int32(wild, q),
        cu_seqlens_k=int32(wild[::-1], q),
        seqused_q=int32([2**31 - 1] * 4, q),
        seqused_k=int32(wild[1:], q),
    )
    assert (guarded[::2] == 7).all()
    assert (guarded[1].isnan() | (guarded[1] == 0)).all()


def fused_qkv(q, k, v):
    return torch.cat([q, k, v], dim=2).split([4, 2, 2], dim=2)


def keys_beside_values(q, k, v):
    return q, *torch.cat([k, v], dim=3).chunk(2, dim=3)


def head_major(q, k, v):
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]


def shared_by_the_batch(q, k, v):
    return q, k[:1].expand_as(k), v[:1, :, :1].expand_as(v)


def odd_strides_on_unit_axes(q, k, v):
    q, k, v = q[:1, :1], k[:1, :, :1], v[:1, :, :1]
    strides = (3, 5, 128, 1), (1, 256, 7, 1), (0, 256, 1, 1)
    return [x.as_strided(x.shape, s) for x, s in zip((q, k, v), strides, strict=True)]


@pytest.mark.parametrize(
    "arrange",
    [fused_qkv, keys_beside_values, head_major, shared_by_the_batch, odd_strides_on_unit_axes],
)
def test_strided_tensors(target, arrange):
    q, k, v = arrange(*make_qkv(target, (2, 50), (2, 50), heads=(4, 2)))
    check(q, k, v, causal=True, out=head_major(q, k, v)[0].clone())


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 2**5), (torch.float16, 2**13), (torch.bfloat16, 2**55)]
)
@pytest.mark.parametrize("sign", [-1, 1])
def test_scores_far_from_zero(target, dtype, size, sign):
    q, k, v = make_qkv(target, (1, 40), (1, 300), dtype=dtype)
    # Every score is `sign * size**2` times a power of two that changes from block to block.
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[..., 0] = size, sign * size
    k[:, 100:170] *= 2
    k[:, 270:] /= 2
    check(q, k, v, causal=True)


def test_new_shapes_and_options_need_only_the_first_calls_kernels(target, monkeypatch):
    plans = record_attention_plans(monkeypatch)
    attention(*make_qkv(target, (1, 3), (1, 9)), window=(None, 2))
    attention(*head_major(*make_qkv(target, (2, 17), (2, 5), heads=(7, 1))), causal=True)
    q, k, v = make_qkv(target, (1, 4), (1, 30), dims=(104, 120))
    attention(q, k, v, window=(3, 4), scale=0.5, seqused_k=int32([8], q), return_lse=True)
    assert len(plans) == 3
    loaded = [{cache.path(spec) for spec in (x.launches[0].spec, *x.others)} for x in plans]
    assert loaded[0] == loaded[1] == loaded[2]


@pytest.mark.one_arch
def test_many_small_fp16_weights_behind_a_large_one(target):
    """Beside the last key's weight, each of the others' is below fp16's range."""
    q, k, v = (torch.zeros_like(x) for x in make_qkv(target, (1, 1), (1, 400), dtype=torch.float16))
    q[..., 0], k[0, -1, 0, 0], v[0, :-1], v[0, -1] = 1, 1, 1000, 1
    check(q, k, v, scale=17.4)
