"""Each option of the public functions reaches the kernels, and the results come back.

The kernel packages test the kernels themselves. Here every option changes the result.
"""

import math

import pytest
import torch

from cute_attention import (
    SoftCap,
    attention,
    mla_decode,
    mla_workspace_bytes,
    reference,
    sparse_mla,
)
from support import dlpack, latent, sparse
from support.attention import (
    FP8,
    check,
    descales,
    equal_huge_scores,
    int32,
    make_batch,
    make_qkv,
    offsets,
)
from support.call_sequences import attention_calls, check_garbage_between, mla_call
from support.gradients import assert_gradient_close, check_gradients, gradients, upstream
from support.variants import check_latent


def test_attention_on_a_dense_batch(target):
    q, k, v = make_qkv(target, (2, 20), (2, 50))
    options = {"seqused_q": int32([20, 9], q), "seqused_k": int32([31, 50], q)}
    options |= {"causal": True, "scale": 0.05}
    out, _ = check(q, k, v, through=attention, **options)
    allocated = attention(q, k, v, **options)
    assert allocated.is_contiguous() and torch.equal(allocated, out)
    version = q._version
    assert attention(q, k, v, out=q, **options) is q
    assert torch.equal(q, out) and q._version > version


def test_attention_on_a_ragged_batch_with_more_tiles_than_sms(target):
    """The second call draws its tiles from the counter that the first has used."""
    q, k, v = make_qkv(target, (25,), (70,))
    options = {"cu_seqlens_q": offsets([5] * 5, q), "cu_seqlens_k": offsets([30] + [10] * 4, q)}
    for window in ([6, 2], (3, 0)):
        check(q, k, v, through=attention, window=window, **options)


def test_attention_over_pages_with_a_request_that_is_split(target):
    qkv, options = make_batch(target, [1, 3], [1100, 20], 16, heads=(2, 1))
    options |= {"seqstart_k": int32([0, 7], qkv[0]), "sink": torch.tensor([4.0, 9]).to(qkv[0])}
    check(*qkv, through=attention, causal=True, **options)


@pytest.mark.one_arch
def test_attention_in_fp8(target):
    q, k, v = make_qkv(target, (2, 5), (2, 40), heads=(4, 2), dtype=FP8)
    options = descales(q, 2, 2) | {"causal": True}
    out, _ = check(q, k, v, through=attention, **options)
    assert torch.equal(attention(q, k.view(torch.uint8), v.view(torch.uint8), **options), out)


@pytest.mark.one_arch
def test_attention_with_a_variant(target):
    qkv = make_qkv(target, (1, 5), (1, 9), dims=(64, 64))
    check(*qkv, through=attention, variant=SoftCap(3), causal=True)


@pytest.mark.one_arch
def test_gradients_of_a_ragged_batch(target):
    q, k, v = make_qkv(target, (20,), (50,))
    options = {"cu_seqlens_q": offsets([12, 8], q), "cu_seqlens_k": offsets([20, 30], q)}
    options |= {"seqused_q": int32([12, 5], q), "seqused_k": int32([17, 30], q)}
    options |= {"seqstart_k": int32([4, 0], q), "window": (15, 2), "scale": 0.05}
    check_gradients(q, k, v, through=attention, **options)


@pytest.mark.one_arch
def test_autograd_saves_what_a_huge_lse_loses_to_rounding(target):
    q, k, v = equal_huge_scores(target, 90)
    inputs, given = {"q": q, "k": k, "v": v}, upstream(q, v)
    exact = gradients(reference.attention, {n: x.double() for n, x in inputs.items()}, given)
    assert_gradient_close("v", gradients(attention, inputs, given)["v"], exact["v"], 1e-2)


def test_mla_decode_over_pages(target):
    q, cache, *rest = latent.make_paged(target, [300, 20], (5,), heads=2)
    options = {"cu_seqlens_q": offsets([2, 3], q), "causal": True, "scale": 0.03, "out_scale": -2}
    options |= {"sink": torch.tensor([3.0, 7]).to(q), "kv_descale": q.new_tensor([0.5, 2]).float()}
    options["q_descale"] = torch.tensor(0.7, device=q.device)
    out, _ = latent.check(q, cache, *rest, through=mla_decode, **options)
    size = mla_workspace_bytes(batch=2, heads=2, device=q.device)
    options |= {"workspace": q.new_full((size,), 0xFF, dtype=torch.uint8)}
    options["out"] = torch.full_like(out, math.nan)
    assert mla_decode(q.split(512, -1), cache.split(512, -1), *rest, **options) is options["out"]
    assert torch.equal(options["out"], out) and (options["workspace"] != 0xFF).any()


@pytest.mark.one_arch
def test_mla_decode_without_pages_in_fp8(target):
    q, cache, *_ = latent.make_paged(target, [64], (2, 1), dtype=FP8)
    starts = offsets([40, 24], q)
    latent.check(q, cache[1].view(torch.uint8), through=mla_decode, cu_seqlens_k=starts)


@pytest.mark.parametrize(("name", "heads"), [("everything", 5), ("signed", 64)])
def test_mla_decode_with_a_variant(target, name, heads):
    check_latent(target, name, torch.bfloat16, heads, mla_decode)


@pytest.mark.parametrize("packed", [False, True])
def test_sparse_mla_by_slot(target, packed):
    q, kv, indices = sparse.make_sparse(target, (2,), 4, 100, packed=packed)
    options = {"topk_length": int32([100, 30], q), "scale": 0.03, "out_scale": -2}
    options["sink"] = torch.linspace(0, 9, 4, device=q.device)
    out, _, top = sparse.check(q, kv, indices, through=sparse_mla, **options)
    given = torch.full_like(out, math.nan)
    results = sparse_mla(q.split(512, -1), kv, indices, out=given, return_max_score=True, **options)
    assert results[0] is given and all(map(torch.equal, results, (out, top)))


@pytest.mark.one_arch
def test_sparse_mla_through_a_page_table(target):
    q, cache, table, lengths = latent.make_paged(target, [40, 9], (3,), heads=4, page=16)
    options = {"page_table": table, "seqlens": lengths, "cu_seqlens_q": offsets([1, 2], q)}
    indices = int32([list(range(45))] * 3, q)
    sparse.check(q, sparse.pack(cache), indices, through=sparse_mla, causal=True, **options)


@pytest.mark.one_arch
@pytest.mark.parametrize("function", [attention, mla_decode, sparse_mla])
def test_batch_invariant_reaches_the_kernels(target, function):
    """A lone request is split otherwise without the flag, which changes its bits."""
    if function is attention:
        inputs, options = make_batch(target, [1], [1100], 16, heads=(2, 1))
    elif function is mla_decode:
        inputs, options = latent.make_paged(target, [450], 1), {}
    else:
        inputs, options = sparse.make_sparse(target, (1,), 16, 700, packed=True), {}
    expected = getattr(dlpack, function.__name__)(*inputs, batch_invariant=True, **options)
    assert torch.equal(function(*inputs, batch_invariant=True, **options), expected)
    assert not torch.equal(function(*inputs, **options), expected)


@pytest.mark.launches_nothing
@pytest.mark.one_arch
@pytest.mark.parametrize("leading", [(0, 4), (2, 0)], ids=str)
def test_results_without_rows(target, leading):
    q, k, v = make_qkv(target, leading, (leading[0], 4), dims=(128, 64))
    wide, kv, indices = sparse.make_sparse(target, leading, 2, 5)
    for width, (out, lse) in [
        (64, attention(q, k, v, return_lse=True)),
        (512, mla_decode(wide, kv.expand(len(q), -1, -1), return_lse=True)),
        (512, sparse_mla(wide, kv, indices, return_lse=True)),
    ]:
        assert (out.shape, lse.shape) == ((*leading, 2, width), (*leading, 2))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(2))
def test_garbage_between_valid_calls(target, seed):
    """Both kernel packages share the stream's counter and the allocator's memory."""
    calls = [*attention_calls(target, attention), mla_call(target, mla_decode)]
    check_garbage_between(target, calls, seed, simulated_rounds=4)
