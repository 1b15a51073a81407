"""No call, however bad its offsets, lengths and tables, affects a later one."""

import math
import random

import pytest
import torch

from cute_attention import attention, mla_decode, reference
from support import latent
from support.attention import assert_close, int32, make_batch, make_qkv, offsets


def garbage(rng, like, limit):
    """Mostly in range, so that requests overlap and have real work."""
    wild = [-(2**31), -1, 0, limit, limit + 1, 2**31 - 1]
    values = [
        rng.choice(wild) if rng.random() < 0.2 else rng.randrange(limit)
        for _ in range(like.numel())
    ]
    return int32(values, like).view(like.shape)


def valid_calls(target):
    """Each is (function, inputs, integer tensors, their usual limits), with more tiles than SMs."""
    size, heads = (1000, (32, 32)) if target.is_gpu else (130, (1, 1))
    lengths, total = [size, 1, size], 2 * size + 1
    q, k, v = make_qkv(target, (total,), (60,), heads)
    ragged = {"cu_seqlens_q": offsets(lengths, q), "cu_seqlens_k": offsets([20] * 3, q)}
    paged_inputs, paged = make_batch(target, lengths, [20, 40, 20], 16, heads)
    latent_q, cache, table, used = latent.make_paged(target, [100, 30, 70], (4,))
    in_latent = {"page_table": table, "seqlens": used, "cu_seqlens_q": offsets([1, 2, 1], q)}
    return [
        (attention, (q, k, v), ragged, [total, 60]),
        (attention, paged_inputs, paged, [total, 64, 9]),
        (mla_decode, (latent_q, cache), in_latent, [6, 200, 4]),
    ]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 8))]
)
def test_garbage_between_valid_calls(target, seed):
    rng, calls = random.Random(seed), valid_calls(target)
    expected = [function(*inputs, **arrays) for function, inputs, arrays, _ in calls]
    for _ in range(40 if target.is_gpu else 4):
        function, inputs, arrays, limits = rng.choice(calls)
        spoilt = {
            name: garbage(rng, array, limit) if rng.random() < 0.8 else array
            for (name, array), limit in zip(arrays.items(), limits, strict=True)
        }
        out = torch.full_like(expected[[call[1] is inputs for call in calls].index(True)], 7)
        function(*inputs, **spoilt, out=out, batch_invariant=rng.random() < 0.2)
        assert not (out == 7).all(-1).any(), "a row was left unwritten"
        function, inputs, arrays, _ = calls[i := rng.randrange(len(calls))]
        out = torch.full_like(expected[i], math.nan)
        assert torch.equal(function(*inputs, **arrays, out=out), expected[i])


@pytest.mark.parametrize("call", [0, 1], ids=["ragged", "paged"])
def test_overlapping_requests_are_served_and_harm_no_later_call(target, call):
    """They have more tiles than a tensor of this size can have otherwise."""
    _, inputs, arrays, _ = valid_calls(target)[call]
    q = inputs[0] if target.is_gpu else inputs[0].repeat(3, 1, 1)
    inputs, total = (q, *inputs[1:]), len(q)
    expected = attention(*inputs, **arrays)
    overlapping = arrays | {"cu_seqlens_q": int32([0, total - 5, 5, total], q)}
    out = attention(*inputs, **overlapping, out=torch.full_like(q, math.nan))
    exact = reference.attention(*(x.double() for x in inputs), **overlapping)
    assert out.isfinite().all()
    for own in (slice(5), slice(-5, None)):  # the rows that only one request claims
        assert_close(out[own], None, exact[own], None)
    assert torch.equal(attention(*inputs, **arrays, out=out.fill_(math.nan)), expected)
