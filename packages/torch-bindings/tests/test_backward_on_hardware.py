"""What only a real GPU can show of the backward pass: CTAs that race, memory, and large inputs."""

import pytest
import torch

from cute_attention import SoftCap, attention, reference
from support.attention import make_qkv, offsets
from support.gradients import LIMITS, assert_gradient_close, check_gradients, gradients, upstream

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def spread_qkv(*arguments, **options):
    """Where few keys have all the weight, the output's rounding fails an odd row of thousands."""
    q, k, v = make_qkv(*arguments, **options)
    return q, k / 4, v


def named(qkv):
    return dict(zip("qkv", qkv, strict=True))


def assert_all_close(found, exact):
    for name, x in exact.items():
        assert_gradient_close(name, found[name], x.double(), LIMITS[BF16])


def same_bits(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (700, 90)}], ids=str)
def test_deterministic_runs_give_the_same_bits(target, dim, options):
    """Several rounds of tiles add to the same sums, while another stream takes SMs away."""
    q, k, v = make_qkv(target, (2, 4000), (2, 4100), heads=(8, 2), dims=(dim, dim))
    arguments, noise = (attention, named((q, k, v)), upstream(q, v)), q.new_ones(4096, 4096)
    first, side = gradients(*arguments, deterministic=True, **options), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for run in range(10):
        with torch.cuda.stream(side):
            for _ in range(run):
                noise @ noise
        assert same_bits(first, gradients(*arguments, deterministic=True, **options))
    side.synchronize()
    loose = gradients(*arguments, **options)
    assert_all_close(loose, first)
    assert all(torch.equal(loose[name], first[name]) for name in "kv")


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "options"),
    [
        (1, 8192, (2, 1), {}),
        (1, 8192, (2, 1), {"causal": True, "deterministic": True}),
        (1, 4096, (3, 3), {"causal": True, "variant": SoftCap(2)}),
        (40, 500, (16, 4), {"causal": True}),  # a tile goes through a whole group of heads
        (40, 500, (12, 1), {"deterministic": True}),  # or through a part of one
    ],
)
def test_large_shapes(target, batch, tokens, heads, options):
    qkv = spread_qkv(target, (batch, tokens), (batch, tokens + 64), heads)
    check_gradients(*qkv, through=attention, **options)


@pytest.mark.parametrize(("queries", "keys"), [(16, 1 << 20), (1 << 18, 130)])
def test_long_sums(target, queries, keys):
    """Even weights, and for the values terms of one sign, show any bias of an accumulator."""
    q, k, v = make_qkv(target, (1, queries), (1, keys), heads=(1, 1), dims=(64, 64))
    check_gradients(q, k / 8, v, [torch.rand_like(q) + 1], through=attention)


@pytest.mark.parametrize("deterministic", [False, True])
def test_70000_requests(target, deterministic):
    def plain(q, k, v, return_lse):
        weights = (torch.einsum("bihd,bjd->bihj", q, k[:, :, 0]) / 8).softmax(-1)
        return torch.einsum("bihj,bjd->bihd", weights, v[:, :, 0])

    def ragged(q, k, v, return_lse):
        starts = {
            "cu_seqlens_q": offsets([2] * len(q), q),
            "cu_seqlens_k": offsets([5] * len(k), k),
        }
        flat = (x.flatten(0, 1) for x in (q, k, v))
        return attention(*flat, deterministic=deterministic, **starts).view_as(q)

    q, k, v = make_qkv(target, (70_000, 2), (70_000, 5), dims=(64, 64))
    inputs, given = named((q, k / 8, v)), upstream(q, v)
    exact = gradients(plain, {name: x.double() for name, x in inputs.items()}, given)
    assert_all_close(gradients(ragged, inputs, given), exact)
    assert_all_close(gradients(attention, inputs, given, deterministic=deterministic), exact)


def test_offsets_past_2_to_the_31(target):
    """Of elements, in every input, gradient and sum. Each request is the same."""
    qkv, copies = spread_qkv(target, (1, 128), (1, 128), heads=(8, 8)), (1 << 14) + 1
    given = upstream(qkv[0], qkv[2])
    exact = gradients(reference.attention, named(x.double() for x in qkv), given)
    *inputs, grad_out = (x.repeat(copies, 1, 1, 1) for x in (*qkv, *given))
    found = gradients(attention, named(inputs), [grad_out])
    assert_all_close({name: x[-1:] for name, x in found.items()}, exact)
    assert all((x == x[:1]).all() for x in found.values())
    del inputs, grad_out, found
    torch.cuda.empty_cache()


@pytest.mark.parametrize("deterministic", [False, True])
def test_memory_is_linear_and_the_host_never_waits(target, deterministic):
    def peak(tokens):
        q, k, v = make_qkv(target, (tokens,), (tokens,), heads=(4, 1))
        given, starts = upstream(q, v), offsets([tokens - 9, 9], q)
        options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "deterministic": deterministic}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            gradients(attention, named((q, k, v)), given, causal=True, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / q.nbytes

    # In sizes of q: the output 1, the gradients 1.5, the sums 2, the heads' partial gradients 2.
    assert max(map(peak, (1 << 14, 1 << 17))) < 6.6


def test_a_graph_of_a_training_step_follows_new_lengths(target):
    q, k, v = spread_qkv(target, (4000,), (6000,), heads=(8, 2))
    options = {"cu_seqlens_q": offsets([1] * 4, q), "cu_seqlens_k": offsets([1] * 4, q)}
    options |= {"causal": True, "deterministic": True}
    arguments = attention, named((q, k, v)), upstream(q, v)
    gradients(*arguments, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradients(*arguments, **options)
    for queries, keys in [([1000] * 4, [1500] * 4), ([3, 0, 2000, 1], [900, 5, 2100, 2900])] * 2:
        options["cu_seqlens_q"].copy_(offsets(queries, q))
        options["cu_seqlens_k"].copy_(offsets(keys, q))
        expected = check_gradients(q, k, v, through=attention, **options)
        torch.cuda.empty_cache()
        graph.replay()
        assert same_bits(found, expected)


def test_a_side_stream_orders_the_backward_pass(target):
    q, k, v = make_qkv(target, (4, 1024), (4, 1024), heads=(16, 4))
    inputs, (given,) = named((q, k, v)), upstream(q, v)
    expected = gradients(attention, inputs, [given], deterministic=True)
    leaves, late = [x.requires_grad_() for x in (q, k, v)], torch.zeros_like(given)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = attention(*leaves, deterministic=True)
        torch.cuda._sleep(50_000_000)
        found = torch.autograd.grad(out, leaves, late.copy_(given))
    torch.cuda.synchronize()
    assert same_bits(named(found), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current(target):
    qkv = (x.to("cuda:1") for x in spread_qkv(target, (2, 500), (2, 600)))
    check_gradients(*qkv, through=attention, causal=True)
    assert torch.cuda.current_device() == 0
