"""Our kernels may start before the stream's last one ends, so they must wait for its results."""

import pytest
import torch

from cute_attention import attention, merge_states, mla_decode, sparse_mla
from support.attention import make_batch, make_qkv
from support.latent import make_paged
from support.sparse import make_sparse

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def two_kernels(target, monkeypatch):
    """Mixed batches as small as these would otherwise take the split-KV kernel."""
    monkeypatch.setattr("cute_fmha_prefill.forward.plan.has_long_prefill", lambda *_: True)


@triton.jit
def copy_late(source, target, count):
    """Lets the next kernel start at once, and writes half a millisecond later."""
    tl.extra.cuda.gdc_launch_dependents()
    end = tl.extra.cuda.globaltimer() + 500_000
    while tl.extra.cuda.globaltimer() < end:
        pass
    for first in range(0, count, 1024):
        at = first + tl.arange(0, 1024)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


def paged(target):
    qkv, options = make_batch(target, [1, 1], [900, 3000], 64, (16, 4))
    return lambda *qkv: attention(*qkv, **options), qkv


def mixed(target):
    """Its prefill kernel starts beside the decode kernel, and leaves the wait to that."""
    qkv, options = make_batch(target, [1, 700, 1], [900, 700, 9000], 64, (16, 4))
    return lambda *qkv: attention(*qkv, **options), qkv


def lengths(target):
    qkv, options = make_batch(target, [1, 1], [900, 3000], 64, (16, 4))
    return lambda used: attention(*qkv, **options | {"seqused_k": used}), [options["seqused_k"]]


CALLS = {
    "dense": lambda target: (attention, make_qkv(target, (1, 128), (1, 128), (4, 2))),
    "paged": paged,
    "mixed": mixed,
    "lengths": lengths,
    "latent": lambda target: (mla_decode, make_paged(target, [900, 3000], 1, 16, 64, BF16)),
    "sparse": lambda target: (sparse_mla, make_sparse(target, (3,), 16, 700, BF16, True)),
    "merge": lambda _: (merge_states, [torch.randn(2, 9, 8, *x).cuda() for x in ((64,), ())]),
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_waits_for_a_kernel_that_lets_it_start_early(target, kind):
    function, (source, *others) = CALLS[kind](target)
    source = source.contiguous()
    expected, late = function(source, *others), torch.empty_like(source)
    for _ in range(5):
        late.zero_()
        copy_late[(1,)](source, late, source.numel())
        assert torch.equal(function(late, *others), expected)


@pytest.mark.parametrize("captured", [False, True])
def test_a_mixed_batch_sees_what_the_call_before_it_wrote(target, captured):
    """A slow decode step, which lets its successors start early, writes some of its queries."""
    (q, k, v), mixed_options = make_batch(target, [1, 700, 1], [900, 700, 9000], 64, (16, 4))
    step, step_options = make_batch(target, [1] * 8, [20_000] * 8, 64, (16, 4))

    def both():
        q[300:308] = 0
        attention(*step, out=q[300:308], **step_options)
        return attention(q, k, v, **mixed_options)

    both()
    torch.cuda.synchronize()
    expected = attention(q, k, v, **mixed_options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both()
    for _ in range(100):
        assert torch.equal((graph.replay() or replayed) if captured else both(), expected)


def test_what_follows_a_mixed_batch_sees_its_slow_decode_step(target):
    """The prefill kernel is the stream's last, but ends its own work first."""
    qkv, options = make_batch(target, [600, 1], [600, 200_000], 64, (16, 4))
    expected = attention(*qkv, **options)
    torch.cuda.synchronize()
    for _ in range(20):
        out = attention(*qkv, out=torch.zeros_like(expected), **options)
        assert torch.equal(out.clone(), expected)
