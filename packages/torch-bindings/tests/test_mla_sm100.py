"""The paths of the Blackwell latent kernel that small inputs on three SMs would not reach."""

import math
from dataclasses import replace

import pytest
import torch

from cute_attention._ops import eager as _eager
from cute_core.runtime.launch import hooked
from cute_mla_decode.dense import plan
from ptxsim.hook import SimulatedGpu
from support.attention import offsets
from support.latent import FP8, check, make_keys, make_paged
from support.target import Target

FULL = pytest.mark.full


@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("heads", [24, pytest.param(100, marks=FULL)])
def test_rows_summed_in_segments(target, monkeypatch, heads):
    """With segments of two key blocks, in place of hundreds."""
    usual = plan.kernel_spec
    monkeypatch.setattr(plan, "kernel_spec", lambda *a: replace(usual(*a), segment_blocks=2))
    monkeypatch.setattr(_eager.mla_decode, "_known", {})
    inputs = make_paged(target, [900, 300, 0], 1, heads)
    check(*inputs, sink=torch.linspace(-3, 14, heads, device=target.torch_device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(FP8, marks=FULL)], ids=str)
def test_several_pairs_split_ragged_requests(request, dtype):
    gpu = SimulatedGpu("sm_100a", sm_count=6, seed=request.config.getoption("--schedule"))
    with hooked(gpu):
        q, *rest = make_paged(Target(gpu.device, is_gpu=False), [1300, 0, 70], (6,), 70, 16, dtype)
        sink = torch.linspace(-3, 14, 70)
        check(q, *rest, causal=True, sink=sink, cu_seqlens_q=offsets([3, 1, 1], q))
    assert any("cta_group::2" in form for form in gpu.reports[0].executed_forms)


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("dtype", [torch.float16, FP8], ids=str)
def test_a_pair_with_an_unpaged_cache_in_two_tensors(target, dtype):
    generator, device = torch.Generator().manual_seed(0), target.torch_device
    q, keys = torch.randn(3, 1, 72, 576, generator=generator), make_keys(600, generator)
    keys[390:] = math.nan
    q, keys = (tuple(p.to(device, dtype).contiguous() for p in x.split(512, -1)) for x in (q, keys))
    descales = {"q_descale": [0.3, 1.0, 1.7], "kv_descale": [0.6, 0.9, 0.5]}
    descales = {name: torch.tensor(values, device=device) for name, values in descales.items()}
    check(q, keys, cu_seqlens_k=offsets([1, 300, 84], q[0], start=5), out_scale=2, **descales)
