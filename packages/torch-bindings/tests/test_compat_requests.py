"""A peer's way of asking for the same bits reaches our functions. The reference cannot show it."""

import sys

import pytest
import torch

import cute_attention
from cute_attention.compat import flash_attn_3, flash_attn_4, flashinfer, sglang, vllm
from support.formulas import ints, random

X, LATENT = random("cpu", 1, 1, 1, 64), random("cpu", 1, 1, 1, 576)
OFFSETS, ONE, TABLE = ints("cpu", 0, 1), ints("cpu", 1), ints("cpu", [0])
RAGGED = X[0], X[0], X[0]


def fa3_ragged(**options):
    flash_attn_3.flash_attn_varlen_func(*RAGGED, OFFSETS, OFFSETS, 1, 1, **options)


def vllm_ragged(**options):
    vllm.flash_attn_varlen_func(*RAGGED, 1, OFFSETS, 1, OFFSETS, **options)


def vllm_latent(own_plan=None, **options):
    plan, _ = vllm.get_mla_metadata()
    plan.tile_scheduler_metadata = own_plan
    vllm.flash_mla_with_kvcache(LATENT, LATENT, TABLE, ONE, 512, plan, **options)


def ragged_wrapper(batch_invariant=False, **options):
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(X, batch_invariant=batch_invariant)
    wrapper.plan(OFFSETS, OFFSETS, 1, 1, 64, **{"fixed_split_size": -1} | options)
    wrapper.forward(*RAGGED)


def paged_wrapper(batch_invariant=False, **options):
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(X, batch_invariant=batch_invariant)
    wrapper.plan(OFFSETS, OFFSETS, TABLE[0], ONE, 1, 1, 64, 1, **options)
    wrapper.run(X[0], (X, X))


def one_call(**options):
    flashinfer.trtllm_batch_decode_with_kv_cache_mla(
        LATENT, LATENT, X, 128, 512, 64, TABLE, ONE, 1, **options
    )


def dense(function):
    return lambda **options: function(X, X, X, **options)


WAYS = {"batch_invariant": True, "disable_split_kv": True, "fixed_split_size": 64}
INVARIANT = [
    (dense(flash_attn_3.flash_attn_with_kvcache), "num_splits", 1),
    (dense(sglang.flash_attn_with_kvcache), "num_splits", 1),
    (dense(flash_attn_4.flash_attn_varlen_func), "seqlen_k_per_split", 512),
    (vllm_ragged, "num_splits", 1),
    (vllm_latent, "enable_batch_invariant", True),
    (vllm_latent, "own_plan", torch.zeros(1, 8)),
    (one_call, "batch_invariant", True),
    *((call, *way) for call in (ragged_wrapper, paged_wrapper) for way in WAYS.items()),
]
DETERMINISTIC = [
    dense(flash_attn_3.flash_attn_func),
    dense(flash_attn_4.flash_attn_func),
    dense(flash_attn_4.flash_attn_varlen_func),
    fa3_ragged,
    vllm_ragged,
]


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that a compatibility module makes."""
    found = []

    def spy(function):
        return lambda *inputs, **options: found.append(options) or function(*inputs, **options)

    for name in ("attention", "mla_decode"):
        for path, module in list(sys.modules.items()):
            if path.startswith("cute_attention.compat.") and hasattr(module, name):
                monkeypatch.setattr(module, name, spy(getattr(cute_attention, name)))
    return found


@pytest.mark.parametrize(("call", "name", "value"), INVARIANT)
def test_forbidding_splits_asks_for_batch_invariance(calls, call, name, value):
    call()
    call(**{name: value})
    assert [options["batch_invariant"] for options in calls] == [False, True]


@pytest.mark.parametrize("call", DETERMINISTIC)
def test_deterministic_is_passed_on(calls, call):
    call()
    call(deterministic=True)
    assert [options["deterministic"] for options in calls] == [False, True]
