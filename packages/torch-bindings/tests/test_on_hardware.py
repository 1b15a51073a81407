"""What only a real GPU can show: graphs, streams, threads, memory and very large inputs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cute_fmha_prefill
from cute_attention import attention, reference
from cute_fmha_prefill.forward import plan
from support.attention import assert_close, check, choose_tiles, int32, make_qkv, offsets

pytestmark = pytest.mark.gpu


def busy_inputs(target, seed=0):
    """Enough causal tiles that the CTAs share a counter."""
    return make_qkv(target, (4, 1024), (4, 1024), heads=(16, 4), seed=seed)


def test_graph_follows_new_lengths(target):
    q, k, v = make_qkv(target, (4000,), (6000,), heads=(16, 2))
    options = {"cu_seqlens_q": offsets([1] * 4, q), "cu_seqlens_k": offsets([1] * 4, q)}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = attention(q, k, v, causal=True, return_lse=True, **options)
    for queries, keys in [([1000] * 4, [1500] * 4), ([3, 0, 2000, 1], [900, 5, 2000, 3000])] * 2:
        options["cu_seqlens_q"].copy_(offsets(queries, q))
        options["cu_seqlens_k"].copy_(offsets(keys, q))
        attention(*busy_inputs(target), causal=True)
        torch.cuda.empty_cache()
        out.fill_(torch.nan)
        graph.replay()
        exact = (x.double() for x in (q, k, v))
        assert_close(
            out, lse, *reference.attention(*exact, causal=True, return_lse=True, **options)
        )


def test_graphs_from_one_stream_replay_at_once_on_others(target):
    inputs = [busy_inputs(target, seed) for seed in range(3)]
    expected = [check(*qkv, causal=True)[0] for qkv in inputs]
    graphs, outs = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, qkv in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            outs.append(attention(*qkv, causal=True))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        for graph, out, stream in zip(graphs, outs, streams, strict=True):
            with torch.cuda.stream(stream):
                out.fill_(torch.nan)
                graph.replay()
        torch.cuda.synchronize()
        assert all(map(torch.equal, outs, expected))


def through_dlpack(q, k, v, **options):
    cute_fmha_prefill.attention(q, k, v, out=(out := torch.empty_like(q)), **options)
    return out


@pytest.mark.parametrize("call", [attention, through_dlpack])
def test_side_stream_orders_the_call(target, call):
    q, k, v = busy_inputs(target)
    expected, late = attention(q, k, v, causal=True), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = call(late.copy_(q), k, v, causal=True)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(target, own_streams):
    inputs = [busy_inputs(target, seed) for seed in range(4)]
    expected = [attention(*qkv, causal=True) for qkv in inputs]
    outs = [torch.empty(10, *x.shape, dtype=x.dtype, device=x.device) for x in expected]
    torch.cuda.synchronize()

    def work(qkv, results):
        # Without a stream or an allocation, the call is the thread's first use of CUDA.
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            for out in results:
                attention(*qkv, causal=True, out=out)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs, outs))
    torch.cuda.synchronize()
    assert all((results == x).all() for results, x in zip(outs, expected, strict=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current(target):
    qkv = [x.to("cuda:1") for x in busy_inputs(target)]
    assert torch.equal(check(*qkv, causal=True)[0], through_dlpack(*qkv, causal=True))
    assert torch.cuda.current_device() == 0


def test_no_host_sync_and_no_memory_beyond_the_output(target):
    q, k, v = make_qkv(target, (8192,), (8192,), heads=(16, 2))
    lengths = offsets([5000, 3192], q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = attention(q, k, v, causal=True, cu_seqlens_q=lengths, cu_seqlens_k=lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == out.nbytes


@pytest.mark.parametrize("keys", [0, 5, 200])
def test_tensors_at_the_edges_of_mapped_memory(target, keys):
    """A zero fill faults if its tensor map's origin is not mapped."""
    for tensors in (make_qkv(target, (1, 3), (1, keys), seed=seed) for seed in range(4)):
        torch.cuda.empty_cache()
        pools = [torch.empty(1 << 24, dtype=torch.bfloat16, device="cuda") for _ in range(6)]
        del pools[::2]
        torch.cuda.empty_cache()  # which unmaps the neighbours
        for ends in (False, True):
            places = [len(pools[0]) - x.numel() if ends else 0 for x in tensors]
            views = (
                p[i : i + x.numel()].view_as(x).copy_(x)
                for p, i, x in zip(pools, places, tensors, strict=True)
            )
            check(*views, causal=True)


def test_offsets_past_2_to_the_31(target):
    tensors = make_qkv(target, (300,), (300,))
    pool = torch.empty(301, 1 << 23, dtype=torch.bfloat16, device="cuda")
    q, k, v, out = (
        pool[1:, 256 * i :][:, : x[0].numel()].unflatten(1, x.shape[1:]).copy_(x)
        for i, x in enumerate([*tensors, tensors[0]])
    )
    lengths = offsets([260, 40], q)
    check(q, k, v, out=out, causal=True, cu_seqlens_q=lengths, cu_seqlens_k=lengths)
    q, k, v, out = (x.unflatten(0, (10, 30)) for x in (q, k, v, out))
    check(q, k, v, out=out)


@pytest.mark.parametrize("ragged", [False, True])
def test_70000_requests(target, ragged):
    q, k, v = make_qkv(target, (70_000, 1), (70_000, 3), dims=(64, 64))
    scores = torch.einsum("bihd,bjd->bihj", q.double(), k[:, :, 0].double()) / 8
    expected = torch.einsum("bihj,bjd->bihd", scores.softmax(-1), v[:, :, 0].double())
    options = {}
    if ragged:
        q, options["cu_seqlens_q"] = q[:, 0], offsets([1] * 70_000, q)
    assert_close(attention(q, k, v, **options).view_as(expected), None, expected, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "splits"), [(64, False), (64, True), (128, False)])
def test_a_million_keys(target, monkeypatch, dtype, dim, splits):
    choose_tiles(monkeypatch, tall=True)
    monkeypatch.setattr(plan, "_may_split", lambda *_: splits)
    q, k, v = make_qkv(target, (1, 16), (1, 1 << 20), dims=(dim, dim), dtype=dtype)
    check(q, k, v, causal=True, seqused_k=int32([1_000_003], q))
    # Even weights on values of one sign show any bias in a long sum.
    check(q, k / 32, torch.rand_like(v) + 1)


def test_warm_start_imports_no_compiler(target):
    attention(*make_qkv(target, (1, 8), (1, 8)))
    script = """
import sys, torch, cute_attention
assert not torch.cuda.is_initialized()
x = torch.ones(1, 8, 1, 128, dtype=torch.bfloat16, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # even the first call can be captured
    out = cute_attention.attention(x, x, x)
graph.replay()
assert (out == 1).all() and "cutlass" not in sys.modules
"""
    environment = os.environ | {"CUTE_KERNEL_COMPILE": "never", "CC": "none"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
