"""The compatibility modules give gradients, against float64 autograd of a formula, or refuse."""

import math

import pytest
import torch

from cute_attention import SoftCap
from cute_attention.compat import flash_attn_3 as fa3
from cute_attention.compat import flash_attn_4 as fa4
from cute_attention.compat import flash_mla, flashinfer, sglang, vllm
from support.formulas import cases_in, each, ints, random


def leaves(device):
    """Dense q, k and v."""
    sizes = (9, 4), (40, 2), (40, 2)
    return [random(device, 2, n, heads, 128).requires_grad_() for n, heads in sizes]


def ragged(qkv):
    """The same tensors without a batch axis, then the offsets of the queries and the keys."""
    device = qkv[0].device
    return *(x.flatten(0, 1) for x in qkv), ints(device, 0, 9, 18), ints(device, 0, 40, 80)


def assert_gradients(inputs, results, **options):
    """Each result is an output, and an LSE with the heads last in natural logs, or None."""
    exact = [x.detach().double().requires_grad_() for x in inputs]
    options |= {"sink": exact[3]} if exact[3:] else {}
    truth = each(*exact[:3], torch.stack, causal=True, **options)
    weights = [random(x.device, *x.shape).double() for x in truth]

    def gradients(parts, of):
        loss = sum((x.reshape(w.shape) * w).sum() for x, w in zip(parts, weights, strict=False))
        return torch.autograd.grad(loss, of, retain_graph=True)

    for result in results:
        parts = [x for x in result if x is not None]
        expected = gradients(truth[: len(parts)], exact)
        for x, y in zip(gradients(parts, inputs), expected, strict=True):
            assert (x - y).norm() <= 1e-2 * y.norm()


def heads_last(result):
    return result[0], result[1].mT


def case_dense(device):
    qkv = leaves(device)
    results = [
        (fa3.flash_attn_func(*qkv, causal=True, deterministic=True), None),
        heads_last(fa3.flash_attn_func(*qkv, causal=True, return_attn_probs=True)),
        heads_last(fa4.flash_attn_func(*qkv, causal=True)),  # training returns the LSE unasked
    ]
    assert_gradients(qkv, results)


def case_ragged(device):
    qkv = leaves(device)
    *flat, cu_q, cu_k = inputs = ragged(qkv)
    options = {"causal": True, "return_softmax_lse": True}
    results = [
        fa3.flash_attn_varlen_func(*inputs, 9, 40, causal=True, return_attn_probs=True),
        fa4.flash_attn_varlen_func(*flat, None, cu_q, cu_k, causal=True, deterministic=True),
        vllm.flash_attn_varlen_func(*flat, 9, cu_q, 40, cu_k, **options),
        sglang.flash_attn_varlen_func(*inputs, **options),
    ]
    assert_gradients(qkv, map(heads_last, results))


def case_sink_window_and_softcap(device):
    qkv, sink = leaves(device), (random(device, 4).float() + 2).requires_grad_()
    options = {"causal": True, "window_size": (20, 0), "softcap": 1.5}
    results = [
        fa4.flash_attn_func(*qkv, learnable_sink=sink, **options),
        sglang.flash_attn_varlen_func(*ragged(qkv), sinks=sink, return_softmax_lse=True, **options),
    ]
    assert_gradients([*qkv, sink], map(heads_last, results), window=(20, 0), cap=1.5)


def case_chunks(device):
    qkv = leaves(device)
    out = fa3.flash_attn_func(*qkv, causal=True, attention_chunk=16)
    assert_gradients(qkv, [(out, None)], keep=lambda i, j: i // 16 == j // 16)


def case_flashinfer(device):
    """A base-2 LSE, a buffer for it, and a scale of the values all keep the gradient."""
    qkv = leaves(device)
    *flat, cu_q, cu_k = ragged(qkv)
    plain = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(cu_q)
    plain.plan(cu_q, cu_k, 4, 2, 128, causal=True, logits_soft_cap=1.5)
    with_variant = flashinfer.BatchPrefillCuteDSLWrapper(cu_q)
    with_variant.plan(cu_q, cu_k, 4, 2, 128, variant=SoftCap(1.5))
    out, lse = plain.run_return_lse(*flat, v_scale=0.5, lse=torch.empty(18, 4, device=device))
    results = [(out * 2, lse), with_variant.run(*flat, return_lse=True)]
    assert_gradients(qkv, [(out, lse * math.log(2)) for out, lse in results], cap=1.5)


PLAIN, ON_KERNELS = cases_in(globals())


@pytest.mark.parametrize("case", PLAIN)
def test_on_the_reference(case):
    torch.manual_seed(0)
    case("cpu")


@pytest.mark.parametrize("case", ON_KERNELS)
def test_on_kernels(target, case):
    torch.manual_seed(0)
    case(target.torch_device)


def test_an_append_refuses_before_it_writes():
    q, k, v = (x.detach() for x in leaves("cpu"))
    new, before = random("cpu", 2, 9, 2, 128).requires_grad_(), k.clone()
    with pytest.raises(NotImplementedError, match="appending has no backward pass, and k requires"):
        fa3.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=3)
    assert k.equal(before)
    with torch.no_grad():
        fa3.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=3)
    assert k[:, 3:12].equal(new)


@pytest.mark.parametrize("name", ["q", "attn_sink"])
def test_flash_mla_refuses(name):
    given = {"q": random("cpu", 1, 1, 4, 576), "attn_sink": torch.zeros(4)}
    given[name].requires_grad_()
    (q, sink), cache, slots = given.values(), random("cpu", 1, 8, 1, 576), ints("cpu", [[0]])
    message = f"has no backward pass, and {name} requires a gradient"
    with pytest.raises(NotImplementedError, match=message):
        flash_mla.flash_mla_sparse_fwd(q[0], cache[0], slots, 1.0, attn_sink=sink)
    with pytest.raises(NotImplementedError, match=message):
        flash_mla.flash_mla_with_kvcache(
            q, cache, None, None, 512, None, indices=slots, attn_sink=sink
        )
