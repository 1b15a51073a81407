"""What only a real GPU can show of `mla_decode` and `sparse_mla`: graphs, streams and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cute_attention import mla_decode, mla_workspace_bytes, sparse_mla
from support import sparse
from support.attention import int32, offsets
from support.latent import assert_right, check, make_paged

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("heads", [16, 128])
def test_graph_follows_new_lengths(target, heads):
    q, cache, table, lengths = make_paged(target, [6000] * 4, (8,), heads)
    starts = offsets([0] * 4, q)
    lengths.fill_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = mla_decode(q, cache, table, lengths, cu_seqlens_q=starts, return_lse=True)
    for keys, tokens in [([6000] * 4, [2] * 4), ([3, 0, 5000, 64], [1, 1, 5, 0])] * 2:
        lengths.copy_(int32(keys, q)), starts.copy_(offsets(tokens, q))
        mla_decode(*make_paged(target, [500] * 8, 4, 128))
        torch.cuda.empty_cache()
        out.fill_(torch.nan)
        graph.replay()
        assert_right(out, lse, q, cache, table, lengths, cu_seqlens_q=starts)


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(target, own_streams):
    inputs = [make_paged(target, [9000, 500], 1, seed=seed) for seed in range(4)]
    expected = [mla_decode(*x) for x in inputs]
    outs = [x.new_empty(50, *x.shape) for x in expected]
    torch.cuda.synchronize()

    def work(arguments, results):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            for out in results:
                mla_decode(*arguments, out=out)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs, outs))
    torch.cuda.synchronize()
    assert all((results == x).all() for results, x in zip(outs, expected, strict=True))


def test_side_stream_orders_the_call(target):
    q, *rest = make_paged(target, [9000, 500], 1)
    expected, late = mla_decode(q, *rest), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = mla_decode(late.copy_(q), *rest).clone()
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current(target):
    inputs = [x.to("cuda:1") for x in make_paged(target, [9000, 500], 1)]
    assert torch.equal(check(*inputs)[0], mla_decode(*inputs))
    assert torch.cuda.current_device() == 0


def test_no_host_sync_and_no_memory_beyond_the_workspace(target):
    inputs = make_paged(target, [20_000, 500], 2, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = mla_decode(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stats, limit = torch.cuda.memory_stats(), mla_workspace_bytes(batch=2, heads=128)
    assert stats["requested_bytes.all.peak"] - before <= out.nbytes + limit
    assert stats["requested_bytes.all.current"] - before == out.nbytes


def test_sparse_graph_follows_new_indices_without_a_host_sync(target):
    q, kv, indices = sparse.make_sparse(target, (4,), 16, 2048, packed=True)
    lengths = int32([0] * 4, q)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = sparse_mla(
            q, kv, indices, topk_length=lengths, return_lse=True, return_max_score=True
        )
    for counts in ([2048] * 4, [3, 0, 2000, 64]):
        lengths.copy_(int32(counts, q)), indices.copy_(indices.roll(1, 0))
        torch.cuda.empty_cache()
        results[0].fill_(torch.nan)
        graph.replay()
        sparse.assert_right(results, q, kv, indices, topk_length=lengths)
