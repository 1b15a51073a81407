"""On Hopper, a small call cuts its rows into narrower tiles."""

import pytest
import torch

from cute_core.runtime.gpus import Device
from cute_core.runtime.tensors import TensorInfo
from cute_mla_decode.dense.plan import MLA_DECODE
from cute_mla_decode.sparse.plan import SPARSE_MLA
from support.attention import FP8, offsets
from support.dlpack import mla_decode, sparse_mla
from support.formats import check, make_dense_call, make_sparse_call
from support.overrides import record_latent_plans

H100 = Device(0, "H100", "sm_90a", 132, 50 << 20)
full = pytest.mark.full


def planned(sparse, batch, device=H100, dtype="bfloat16", **options):
    """For 128 heads over 2,048 keys."""
    q = TensorInfo.contiguous((batch, 1, 128, 576), dtype)
    cache = TensorInfo.contiguous((batch, 2048, 576), dtype)
    options["out"] = TensorInfo.contiguous((batch, 1, 128, 512), "bfloat16")
    if sparse:
        indices = TensorInfo.contiguous((batch, 1, 2048), "int32")
        call = SPARSE_MLA.operation(q=q, kv=cache, indices=indices, **options)
        return SPARSE_MLA.plan(call, device)
    return MLA_DECODE.plan(MLA_DECODE.operation(q=q, kv_cache=cache, **options), device)


def tile_of(plan):
    return plan.launches[0].spec.config.tile_m


@pytest.mark.parametrize("sparse", [False, True])
def test_tiles_widen_with_the_batch_and_all_are_made_ready(sparse):
    plans = [planned(sparse, batch) for batch in (1, 8, 64)]
    assert list(map(tile_of, plans)) == [16, 32, 64]
    loaded = [{x.launches[0].spec, *x.others} for x in plans]
    assert loaded[0] == loaded[1] == loaded[2]


@pytest.mark.parametrize("sparse", [False, True])
def test_calls_that_keep_their_tile(sparse):
    assert tile_of(planned(sparse, 1, batch_invariant=True)) == 64
    assert tile_of(planned(sparse, 1, dtype=str(FP8).removeprefix("torch."))) == 64
    assert tile_of(planned(sparse, 1, H100._replace(arch="sm_100a"))) >= 64


@pytest.mark.arch("sm_90a")
@pytest.mark.sms(12)
@pytest.mark.parametrize("name", ["512+64", pytest.param("512+64_e4m3", marks=full)])
def test_dense(target, monkeypatch, name):
    """A token's heads straddle the tiles, the last tile is partly used, and the keys are split."""
    plans = record_latent_plans(monkeypatch)
    call = make_dense_call(target, name, 21, lengths=(330, 75))
    sink = torch.linspace(0, 9, 21, device=target.torch_device)
    check(mla_decode, **call, sink=sink)
    q = call.pop("q").flatten(0, 1)
    check(mla_decode, q=q, **call, cu_seqlens_q=offsets([3, 1], q))
    assert list(map(tile_of, plans)) == [16, 16]


@pytest.mark.slow
@pytest.mark.arch("sm_90a")
@pytest.mark.sms(16)
@pytest.mark.parametrize(
    ("name", "extra"), [("512+64", None), pytest.param("v4", "v4", marks=full)]
)
def test_sparse(target, monkeypatch, name, extra):
    plans = record_latent_plans(monkeypatch, sparse=True)
    call = make_sparse_call(target, name, 40, extra=extra)
    check(sparse_mla, **call, sink=torch.linspace(0, 9, 40, device=target.torch_device))
    assert list(map(tile_of, plans)) == [16]
