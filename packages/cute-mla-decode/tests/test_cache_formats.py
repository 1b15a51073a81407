"""Every row of the table of formats, dense and sparse, with NaN wherever no key is."""

import math

import pytest
import torch

from cute_attention import reference
from cute_mla_decode.cache_formats import CACHE_FORMATS
from cute_mla_decode.sizes import MISSING_INDEX
from support.attention import FP8, int32, offsets
from support.dlpack import mla_decode, sparse_mla
from support.formats import check, make_dense_call, make_sparse_call
from support.invariance import Hooks
from support.overrides import change_config, shorten_segments

BF16, FP16 = torch.bfloat16, torch.float16
full, slow = pytest.mark.full, pytest.mark.slow
#: Each format with a 16-bit query, and the plain ones with an FP8 query too.
KINDS = [(name, BF16) for name in CACHE_FORMATS]
KINDS += [(name, FP8) for name, row in CACHE_FORMATS.items() if not row.is_quantised]


def number(value, like):
    return like.new_full((1,), value, dtype=torch.float32)


@full
@pytest.mark.parametrize(("name", "dtype"), KINDS, ids=str)
@pytest.mark.parametrize("heads", [7, 61])
def test_dense(target, name, dtype, heads):
    """With two tokens, these are the smallest and the largest tiles."""
    check(mla_decode, **make_dense_call(target, name, heads, dtype))


@full
@pytest.mark.parametrize(("name", "dtype"), KINDS, ids=str)
@pytest.mark.parametrize("heads", [13, 125])
def test_sparse(target, name, dtype, heads):
    check(sparse_mla, **make_sparse_call(target, name, heads, dtype))


@full
@pytest.mark.parametrize(("name", "heads"), [("v4", 30), ("v4", 125), ("512+64_e4m3", 125)])
def test_float16_queries(target, name, heads):
    check(sparse_mla, **make_sparse_call(target, name, heads, FP16))


@full
@pytest.mark.parametrize("name", ["512+0", "256+64"])
def test_dense_pairs_in_small_pages(target, name):
    call, latent = make_dense_call(target, name, 40, page=3), CACHE_FORMATS[name].latent
    for key in ("q", "kv_cache"):
        call[key] = call[key][..., :latent].clone(), call[key][..., latent:].clone()
    check(mla_decode, **call)


@slow
@pytest.mark.arch("sm_100a")
def test_narrow_dense_keys(target):
    check(mla_decode, **make_dense_call(target, "256+64", 16))


@slow
def test_an_fp8_query_with_descales_of_either_sign(target):
    """One whole block is skipped, and the running maximum of e4m3 also moves down."""
    call = make_sparse_call(target, "512+64", 16, FP8)
    call["indices"][0, 64:128] = -1
    for q_descale, kv_descale in [(0.7, 1.3), (0.5, -1.5), (0.0, 2.0)]:
        descales = number(q_descale, call["q"]), number(kv_descale, call["q"])
        check(sparse_mla, **call, q_descale=descales[0], kv_descale=descales[1])


@full
@pytest.mark.parametrize("heads", [13, 125])
def test_the_largest_score_of_an_fp8_query_outlasts_cancellation(target, heads):
    """Two large products cancel, and a sum of 13 bits loses all that lies between them."""
    call = make_sparse_call(target, "512+64", heads, FP8)
    q, cache = call.pop("q").float(), call["kv"].view(FP8)
    q[..., [0, -1]], cache[..., 0], cache[..., -1] = 32.0, 32.0, -32.0
    out, largest = sparse_mla(q.to(FP8), **call, return_max_score=True)
    assert torch.equal(out, sparse_mla(q.to(FP8), **call))
    exact = reference.sparse_mla(q.double(), cache.double(), call["indices"], return_max_score=True)
    torch.testing.assert_close(largest.double(), exact[1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("heads", [pytest.param(5, marks=slow), pytest.param(61, marks=full)])
def test_descales_of_an_fp8_cache_under_a_16_bit_query(target, heads):
    call = make_dense_call(target, "512+64_e4m3", heads, lengths=(130, 40))
    q, cache = call["q"], call["kv_cache"]
    check(mla_decode, **call, kv_descale=torch.tensor([0.3, -1.7], device=q.device))
    call["kv_cache"] = cache[..., :512].clone().view(FP8), cache[..., 512:].clone().view(FP8)
    for pair in [(0.25, -2.0), (0.0, 1.0)]:
        check(mla_decode, **call, kv_descale=tuple(number(x, q) for x in pair))


@pytest.mark.parametrize("heads", [pytest.param(5, marks=slow), pytest.param(61, marks=full)])
def test_queries_beyond_the_range_of_float16(target, heads):
    """Hopper multiplies plain FP8 rows in fp16. Rows of very different sizes share a tile."""
    call = make_dense_call(target, "512+64_e4m3", heads, lengths=(130, 40))
    q = call["q"]
    for size in (2.0**-60, 2.0**60):
        call["q"] = q * size
        call["q"][:, :, 1], call["q"][:, :, 2] = 0, call["q"][:, :, 2] * 2.0**-50
        right = check(mla_decode, **call, scale=0.05 / size)[0]
    call["q"][:, :, 0, 7] = math.inf
    out = mla_decode(call.pop("q"), **call, scale=0.05 / size)
    assert out[:, :, 0].isnan().all() and torch.equal(out[:, :, 1:], right[:, :, 1:])


@full
@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("lengths", [(1100,), (330,) * 3], ids=["split", "whole"])
def test_long_rows_of_an_fp8_cache_are_summed_in_segments(target, monkeypatch, lengths):
    change_config(monkeypatch, "mla_decode", segment_blocks=2)
    call = make_dense_call(target, "512+64_e4m3", 30, lengths=lengths)
    sink = torch.linspace(0, 12, 30, device=target.torch_device)
    check(mla_decode, **call, sink=sink, out_scale=0.5)


@full
@pytest.mark.arch("sm_90a")
def test_hooks_over_an_fp8_cache_see_whole_rows(target):
    call = make_dense_call(target, "512+64_e4m3", 30, lengths=(1100, 0, 75))
    check(mla_decode, **call, variant=Hooks())


@full
@pytest.mark.parametrize(("heads", "dtype"), [(13, BF16), (30, FP16)], ids=str)
def test_an_fp8_cache_in_small_pages(target, heads, dtype):
    check(mla_decode, **make_dense_call(target, "512+64_e4m3", heads, dtype, page=3))


@full
def test_a_quantised_cache_without_pages_and_with_missing_ones(target):
    call = make_dense_call(target, "512+64_e4m3", 5, page=80, lengths=(80, 80, 80))
    q, pages = call["q"], call["kv_cache"][call["page_table"][:, 0]].view(FP8)
    check(mla_decode, q=q, kv_cache=pages, seqlens=int32([70, 0, 3], q))
    check(
        mla_decode, q=q, kv_cache=pages.flatten(0, 1), cu_seqlens_k=offsets([7, 130, 1], q, start=2)
    )
    right = check(mla_decode, **call)[0]
    call["page_table"][1] = len(call["kv_cache"])
    out = mla_decode(call.pop("q"), **call)
    assert out[1].isnan().all() and torch.equal(out[::2], right[::2])


@full
@pytest.mark.parametrize(("name", "heads"), [("v32", 8), ("256+64", 70), ("512+64_e4m3", 70)])
def test_batch_invariance(target, monkeypatch, name, heads):
    shorten_segments(monkeypatch)
    call = make_dense_call(target, name, heads) | {"batch_invariant": True}
    together = check(mla_decode, **call)
    call |= {"q": call["q"][:1, 1:], **{key: call[key][:1] for key in ("page_table", "seqlens")}}
    alone = check(mla_decode, **call)
    assert all(torch.equal(a[0, 0], b[0, 1]) for a, b in zip(alone, together, strict=True))


def check_two_lists(target, name, extra, heads, dtype=BF16):
    """Each list is whole, cut short or empty. What follows a length is `MISSING_INDEX`."""
    call = make_sparse_call(target, name, heads, dtype, extra, tokens=4, k=100)
    q = call["q"]
    lengths = {"": int32([100, 37, 0, 64], q), "extra_": int32([999, 70, 150, -1], q)}
    for prefix, counts in lengths.items():
        indices = call[f"{prefix}indices"]
        indices[torch.arange(indices.shape[1], device=q.device) >= counts[:, None]] = MISSING_INDEX
        call[f"{prefix}topk_length"] = counts
    sink = torch.linspace(-3, 9, heads, device=q.device)
    right = check(sparse_mla, **call, sink=sink)[0]
    call["extra_indices"][1, 69] = MISSING_INDEX
    out = sparse_mla(call.pop("q"), **call, sink=sink)
    assert out[1].isnan().all() and torch.equal(out[[0, 2, 3]], right[[0, 2, 3]])


@pytest.mark.arch("sm_100a")
def test_deepseek_v4(target):
    check_two_lists(target, "v4", "v4", heads=9)


@full
@pytest.mark.parametrize(
    ("name", "heads", "dtype"),
    [("v4", 16, BF16), ("v4", 128, BF16), ("512+64", 20, BF16), ("512+0", 70, FP8)],
    ids=str,
)
def test_a_second_cache(target, name, heads, dtype):
    check_two_lists(target, name, name, heads, dtype)


@full
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize(("layout", "heads"), [("", 64), ("", 128), ("_apart", 64)])
def test_a_second_cache_in_fp4(target, layout, heads):
    check_two_lists(target, f"v41{layout}", f"v41_fp4{layout}", heads)


@full
def test_a_second_cache_beside_a_page_table(target):
    call = make_sparse_call(target, "v4", 9, extra="v4", tokens=2, k=64)
    pages = len(call["kv"])
    table = torch.arange(pages, device=call["q"].device).int()[None]
    lengths, starts = int32([pages * 64 - 30], table), int32([0, 2], table)
    check(sparse_mla, **call, page_table=table, seqlens=lengths, cu_seqlens_q=starts, causal=True)


@pytest.mark.one_arch
@pytest.mark.parametrize("invariant", [False, pytest.param(True, marks=full)])
def test_several_kv_heads(target, invariant):
    call = make_dense_call(target, "512+64", 12, page=64, lengths=(200, 30))
    cache = call["kv_cache"]
    call["kv_cache"] = torch.stack([cache, -0.5 * cache, cache.roll(1, -1)], dim=2)
    sink = torch.linspace(0, 9, 12, device=cache.device)
    out, lse = check(mla_decode, **call, sink=sink, batch_invariant=invariant)
    assert out.shape == (2, 2, 12, 512) and lse.min() > -math.inf
