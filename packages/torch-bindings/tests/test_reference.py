"""The reference against PyTorch's SDPA, with masks written out separately."""

import math
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from cute_attention import attention, reference
from support.attention import FP8, descales


def randn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def sdpa(q, k, v, causal=False, window=(None, None), scale=None):
    """One request, as (tokens, heads, dim)."""
    shift, mask = len(k) - len(q), torch.ones(len(q), len(k), dtype=torch.bool)
    mask = mask.tril(shift) if causal else mask
    mask = mask if window[0] is None else mask.triu(shift - window[0])
    mask = mask if window[1] is None else mask.tril(shift + window[1])
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    scores = q @ k.repeat_interleave(len(q) // len(k), 0).mT * (scale or q.shape[-1] ** -0.5)
    return out.transpose(0, 1), scores.masked_fill(~mask, -math.inf).logsumexp(-1).T


OPTIONS = [
    {},
    {"causal": True},
    {"window": (3, 2), "scale": 0.7},
    {"window": (None, 1)},
    {"window": (0, 4), "causal": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (4, 15), (15, 4)])
def test_dense(queries, keys, options, monkeypatch):
    monkeypatch.setattr(reference._attention, "_CHUNK_SCORES", 200)
    q, k, v = randn((2, queries, 6, 10), (2, keys, 2, 10), (2, keys, 2, 7))
    out, lse = reference.attention(q, k, v, return_lse=True, **options)
    for b in range(2):
        torch.testing.assert_close((out[b], lse[b]), sdpa(q[b], k[b], v[b], **options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_ragged_with_used_lengths(options):
    q, k, v = randn((22, 4, 8), (30, 1, 8), (30, 1, 8))
    k[9:12] = v[9:12] = math.nan
    lengths = {
        "cu_seqlens_q": list(accumulate([5, 0, 3, 11], initial=1)),
        "cu_seqlens_k": [0, 12, 14, 20, 30],
        "seqused_q": [5, 0, 3, 8],
        "seqused_k": [9, 2, -1, 10],
    }
    lengths = {name: torch.tensor(x, dtype=torch.int32) for name, x in lengths.items()}
    expected = torch.zeros_like(q), torch.full_like(q[..., 0], -math.inf)
    for rows, keys in [(slice(1, 6), slice(0, 9)), (slice(9, 17), slice(20, 30))]:
        expected[0][rows], expected[1][rows] = sdpa(q[rows], k[keys], v[keys], **options)
    found = reference.attention(q, k, v, return_lse=True, **lengths, **options)
    torch.testing.assert_close(found, expected)


def test_cpu_tensors_run_the_reference_in_their_own_dtype():
    q, k, v = (x.bfloat16() for x in randn(*[(1, 5, 2, 8)] * 3))
    out, lse = attention(q, k, v, causal=True, return_lse=True, out=(buffer := torch.empty_like(q)))
    assert out is buffer
    assert lse.dtype == torch.float32
    assert torch.equal(
        out, reference.attention(q.float(), k.float(), v.float(), causal=True).bfloat16()
    )


def test_gradients_on_the_cpu_with_rows_that_see_nothing():
    inputs = [x.requires_grad_() for x in randn((1, 4, 2, 3), (1, 2, 1, 3), (1, 2, 1, 3))]
    assert torch.autograd.gradcheck(lambda *x: attention(*x, causal=True), inputs)


def test_a_loss_of_the_lse_alone_gives_the_values_zeros():
    q, k, v = (x.requires_grad_() for x in randn((1, 4, 2, 3), (1, 5, 1, 3), (1, 5, 1, 3)))
    dq, dv = torch.autograd.grad(attention(q, k, v, return_lse=True)[1].sum(), (q, v))
    assert dq.any() and dv.equal(torch.zeros_like(v))


def test_pages_padding_and_sink():
    """Against plain tensors, with the sink as a key of no value."""
    q, k, v = randn((1, 3, 2, 8), (1, 12, 2, 8), (1, 12, 2, 8))
    table, sink = torch.tensor([[2, 0, 1]], dtype=torch.int32), torch.tensor([0.5, 2.0])
    pages = (x.view(3, 4, 2, 8)[[1, 2, 0]] for x in (k, v))
    start, used = torch.tensor([[5], [11]], dtype=torch.int32)
    options = {"page_table": table, "seqstart_k": start, "seqused_k": used, "sink": sink}
    out, lse = reference.attention(q, *pages, return_lse=True, **options)
    scores = torch.einsum("ihd,jhd->ihj", q[0], k[0, 5:11]) / 8**0.5
    scores = torch.cat([scores, sink[:, None].expand(3, 2, 1)], dim=-1)
    expected = torch.einsum("ihj,jhd->ihd", scores.softmax(-1)[..., :-1], v[0, 5:11])
    torch.testing.assert_close((out[0], lse[0]), (expected, scores.logsumexp(-1)))


def test_the_reference_multiplies_by_descales():
    q, k, v = (torch.randn(2, 3, heads, 16).to(FP8) for heads in (4, 2, 2))
    options = descales(q, 2, 2)
    k_factor, v_factor = (options[name][:, None, :, None] for name in ("k_descale", "v_descale"))
    expected = reference.attention(0.8 * q.float(), k_factor * k.float(), v_factor * v.float())
    for cache in ((k, v), (k.view(torch.uint8), v.view(torch.uint8))):
        torch.testing.assert_close(attention(q, *cache, **options), expected.bfloat16())
