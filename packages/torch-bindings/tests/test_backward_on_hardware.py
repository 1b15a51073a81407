"""What only a real GPU can show of the backward pass: memory, graphs and streams."""

import pytest
import torch

from cute_attention import attention
from support.attention import make_qkv, offsets
from support.gradients import check_gradients, gradients, named, same_bits, spread_qkv, upstream

pytestmark = pytest.mark.gpu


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
