"""What only a real GPU can show of the backward kernels: CTAs that race, and large inputs."""

import pytest
import torch

from cute_attention import reference
from cute_core import SoftCap
from support.attention import make_qkv, offsets
from support.dlpack import attention
from support.gradients import (
    LIMITS,
    assert_gradient_close,
    check_gradients,
    gradients,
    named,
    same_bits,
    spread_qkv,
    upstream,
)

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


def assert_all_close(found, exact):
    for name, x in exact.items():
        assert_gradient_close(name, found[name], x.double(), LIMITS[BF16])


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
