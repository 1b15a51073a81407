"""What only a real GPU can show of `mla_decode`: graphs, streams, memory and very large inputs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cute_attention import mla_decode, mla_workspace_bytes
from support.attention import assert_close, int32, offsets
from support.latent import FP8, assert_right, check, make_paged

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize("seed", range(24))
def test_random_batches(target, seed):
    rng = random.Random(seed)
    batch, heads = rng.choice([1, 3, 40, 150]), rng.choice([1, 5, 8, 16, 20, 32, 64, 96, 128])
    even = rng.random() < 0.4
    lengths = [
        rng.randint(900, 960) if even else int(2 ** rng.uniform(0, 12)) for _ in range(batch)
    ]
    tokens = [rng.randint(0, 4) for _ in lengths]
    queries = (sum(tokens) + 2,) if seed % 2 else rng.randint(1, 5)
    page, dtype = rng.choice([1, 16, 64, 256]), rng.choice([BF16, FP16, FP8])
    q, *rest = make_paged(target, lengths, queries, heads, page, dtype, seed)
    options = {"cu_seqlens_q": offsets(tokens, q)} if seed % 2 else {}
    out, _ = check(q, *rest, causal=True, batch_invariant=seed % 3 == 0, **options)
    for _ in range(20):
        again = mla_decode(q, *rest, causal=True, batch_invariant=seed % 3 == 0, **options)
        assert torch.equal(again, out)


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


@pytest.mark.parametrize("page", [1, 64])
def test_offsets_past_2_to_the_31(target, page):
    q, cache, *rest = make_paged(target, [200, 100], 1, page=page)
    stride = ((1 << 31) // (len(cache) - 2) + 8) // 8 * 8
    pool = cache.new_empty(len(cache) * stride)
    check(q, pool.as_strided(cache.shape, (stride, 576, 1)).copy_(cache), *rest)


def test_70000_requests(target):
    q, keys = (torch.randn(70_000, n, 576, device="cuda").bfloat16() for n in (2, 3))
    scores = q.double() @ keys.double().mT / 24
    expected = scores.softmax(-1) @ keys[..., :512].double()
    assert_close(mla_decode(q[:, None], keys)[:, 0], None, expected, None)


@pytest.mark.parametrize(
    ("heads", "dtype"), [(16, FP16), (64, FP16), (16, FP8), (64, FP8)], ids=str
)
def test_a_million_keys_of_one_sign(target, heads, dtype):
    """Even weights on such values show any bias in a long sum. Every SM has a whole request."""
    batch, count = target.device.sm_count, 1 << 20
    q = (torch.randn(1, 1, heads, 576, device="cuda") / 8).to(dtype)
    keys = (torch.rand(1, count, 576, device="cuda") + 1).to(dtype)
    out, lse = mla_decode(q.expand(batch, -1, -1, -1), keys.expand(batch, -1, -1), return_lse=True)
    assert_right(out[-1:], lse[-1:], q, keys)
    check(q, keys.view(-1, 64, 576), int32([list(range(count // 64))], q), int32([1_000_003], q))
