"""The paths of the Blackwell latent kernel that small inputs on three SMs would not reach."""

import math

import pytest
import torch

from cute_core.runtime.hook import hooked
from ptxsim.hook import SimulatedGpu
from support import formats, sparse
from support.attention import int32, offsets
from support.dlpack import sparse_mla
from support.latent import FP8, check, make_keys, make_paged
from support.overrides import change_config
from support.target import Target

FULL = pytest.mark.full


@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("heads", [24, pytest.param(100, marks=FULL)])
def test_rows_summed_in_segments(target, monkeypatch, heads):
    """With segments of two key blocks, in place of hundreds."""
    change_config(monkeypatch, "mla_decode", segment_blocks=2)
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


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.sms(2)
@pytest.mark.parametrize("heads", [13, 125])
@pytest.mark.parametrize("name", ["v32", "256+64_e4m3", "512+64"])
def test_short_tiles_of_odd_and_even_length(target, name, heads):
    """Q takes turns with the blocks, so a loading group may get no block for several tiles."""
    lengths = [9, 64, 1, 0, 30, 50, 64, 7, 65, 20, 190, 128, 3, 129, 64, 2]
    call = formats.make_sparse_call(target, name, heads, tokens=len(lengths), k=190)
    formats.check(sparse_mla, **call, topk_length=int32(lengths, call["q"]))


@pytest.mark.slow
@pytest.mark.arch("sm_100a")
@pytest.mark.sms(2)
def test_a_sparse_pair_moves_no_more_shared_memory_than_flash_mla(target):
    """For 128 keys, its kernel for 128 heads moves 344 KiB in each CTA. Ours should move 320."""
    if target.is_gpu:
        pytest.skip("is about the simulator's counts")
    target.simulator.count_work = True
    for blocks in (2, 4):
        inputs = sparse.make_sparse(target, (1,), 128, 128 * blocks, holes=0)
        sparse.check(*inputs, batch_invariant=True)
    short, long = target.simulator.reports
    moved = (long.work - short.work).shared_bytes.total() / (2 * 2 * 1024)
    print(f"{moved:.0f} KiB for 128 keys")
    assert 320 <= moved < 1.05 * 320
