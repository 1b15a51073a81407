"""Valid calls with garbage between them. A call is (function, inputs, integer tensors, limits)."""

import math
import random

import pytest
import torch

from .attention import int32, make_batch, make_qkv, offsets
from .latent import make_paged

SEEDS = [0, 1, *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 8))]


def garbage(rng, like, limit):
    """Mostly in range, so that requests overlap and have real work."""
    wild = [-(2**31), -1, 0, limit, limit + 1, 2**31 - 1]
    values = [
        rng.choice(wild) if rng.random() < 0.2 else rng.randrange(limit)
        for _ in range(like.numel())
    ]
    return int32(values, like).view(like.shape)


def attention_calls(target, function):
    """A ragged call and a paged one, with more tiles than SMs."""
    size, heads = (1000, (32, 32)) if target.is_gpu else (130, (1, 1))
    lengths, total = [size, 1, size], 2 * size + 1
    q, k, v = make_qkv(target, (total,), (60,), heads)
    ragged = {"cu_seqlens_q": offsets(lengths, q), "cu_seqlens_k": offsets([20] * 3, q)}
    paged_inputs, paged = make_batch(target, lengths, [20, 40, 20], 16, heads)
    return [
        (function, (q, k, v), ragged, [total, 60]),
        (function, paged_inputs, paged, [total, 64, 9]),
    ]


def mla_call(target, function):
    q, cache, table, used = make_paged(target, [100, 30, 70], (4,))
    arrays = {"page_table": table, "seqlens": used, "cu_seqlens_q": offsets([1, 2, 1], q)}
    return function, (q, cache), arrays, [6, 200, 4]


def check_garbage_between(target, calls, seed, simulated_rounds):
    rng = random.Random(seed)
    expected = [function(*inputs, **arrays) for function, inputs, arrays, _ in calls]
    for _ in range(40 if target.is_gpu else simulated_rounds):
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
