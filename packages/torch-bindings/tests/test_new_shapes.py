"""A shape that a traced plan serves gets the launches that planning it afresh would give."""

import random

import pytest

from cute_core.attention.variants.binding import PLAIN
from cute_core.operation import Planner
from cute_core.operation.planner import sizes_of
from cute_core.runtime.hook import hooked
from cute_core.runtime.tensors import TensorInfo
from cute_fmha_prefill.backward import ATTENTION_BACKWARD
from cute_fmha_prefill.forward import ATTENTION
from cute_mla_decode.dense import MLA_DECODE
from cute_mla_decode.sparse import SPARSE_MLA
from ptxsim.hook import SimulatedGpu


def half(*shape):
    return TensorInfo.contiguous(shape, "bfloat16")


def ints(*shape):
    return TensorInfo.contiguous(shape, "int32")


def dense(batch, tokens, keys, heads):
    kv = half(batch, keys, 2, 128)
    return {"q": half(batch, tokens, heads, 128), "k": kv, "v": kv}


def varlen(batch, tokens, keys, heads):
    kv, offsets = half(keys, 2, 64), ints(batch + 1)
    tensors = {"q": half(tokens, heads, 64), "k": kv, "v": kv}
    return tensors | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


def paged(batch, tokens, keys, heads):
    kv = half(keys, 16, 2, 128)
    tensors = {"q": half(tokens, heads, 128), "k": kv, "v": kv, "cu_seqlens_q": ints(batch + 1)}
    return tensors | {"seqused_k": ints(batch), "page_table": ints(batch, keys // 16)}


def steps(batch, tokens, keys, heads):
    return paged(batch, batch * (tokens % 5), keys, heads)


def backward(*sizes):
    tensors = dense(*sizes)
    lse = TensorInfo.contiguous(tensors["q"].shape[:-1], "float32")
    return tensors | {"out": tensors["q"], "grad_out": tensors["q"], "lse": lse}


def latent(batch, tokens, keys, heads):
    tensors = {"q": half(batch, tokens % 4, heads, 576), "kv_cache": half(keys, 64, 576)}
    return tensors | {"page_table": ints(batch, keys // 64), "seqlens": ints(batch)}


def sparse(batch, tokens, keys, heads):
    return {
        "q": half(tokens, heads, 576),
        "kv": half(keys, 576),
        "indices": ints(tokens, 64 * batch),
    }


CASES = {dense: ATTENTION, varlen: ATTENTION, paged: ATTENTION, backward: ATTENTION_BACKWARD}
CASES |= {steps: ATTENTION, latent: MLA_DECODE, sparse: SPARSE_MLA}


def outcome(planner, device, tensors):
    launcher, *rest = planner.preparer(device, tensors, {}, PLAIN, allocates=True)(
        sizes_of(tensors)
    )
    return launcher.make_run.__code__, launcher.words, launcher.distances, rest


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("make", CASES)
def test_traced_plans_equal_fresh_ones(make, arch):
    pick, usual = random.Random(0), CASES[make]
    kept = Planner(usual.operation, usual.plan)
    with hooked(gpu := SimulatedGpu(arch, sm_count=132)):
        for _ in range(40):
            batch, tokens, keys = (int(2 ** pick.uniform(-0.3, most)) for most in (6, 13, 15))
            tensors = make(batch, tokens, keys, pick.choice([16, 16, 24, 2, 128]))
            fresh = Planner(usual.operation, usual.plan)
            assert outcome(kept, gpu.device, tensors) == outcome(fresh, gpu.device, tensors)


@pytest.mark.parametrize("make", CASES)
def test_a_growing_cache_is_planned_a_few_times(make):
    planned, usual = [], CASES[make]
    planner = Planner(usual.operation, lambda *call: planned.append(1) or usual.plan(*call))
    with hooked(gpu := SimulatedGpu("sm_90a", sm_count=132)):
        for keys in range(100, 5000, 7):
            outcome(planner, gpu.device, make(4, 1, keys, 16))
    assert len(planned) <= 12
