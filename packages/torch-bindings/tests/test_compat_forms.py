"""The less usual forms that FlashAttention's functions take, against formulas."""

import math
from functools import partial

import pytest
import torch

from cute_attention.compat import flash_attn_2 as fa2
from cute_attention.compat import flash_attn_3 as fa3
from cute_attention.compat import flash_attn_4 as fa4
from cute_attention.compat import sglang, sglang_fa4, vllm
from support.attention import FP8, FP8_LIMIT, assert_close
from support.formulas import BF16, assert_matches, cases_in, each, formula, ints, pages_of, random


def dense(device, dim=128):
    return [random(device, 2, n, heads, dim) for n, heads in ((9, 4), (40, 2), (40, 2))]


def tables(device, positions, pairs):
    angles = torch.rand(positions, pairs, device=device) * 2 * math.pi
    return angles.cos().to(BF16), angles.sin().to(BF16)


def turned(x, cos, sin, positions, interleaved):
    """For (tokens, heads, dim), as a product of complex numbers."""
    pairs, x = cos.shape[1], x.double()
    index = torch.arange(pairs)
    first, second = (2 * index, 2 * index + 1) if interleaved else (index, index + pairs)
    turn = torch.complex(cos[positions].double(), sin[positions].double())[:, None]
    product = torch.complex(x[..., first], x[..., second]) * turn
    x[..., first], x[..., second] = product.real, product.imag
    return x.to(BF16)


def case_a_window_that_ends_before_its_query(device):
    q, k, v = dense(device)
    expected, _ = each(q, k, v, torch.stack, keep=lambda position, key: key <= position - 33)
    assert_matches(fa4.flash_attn_func(q, k, v, window_size=(None, -33))[0], None, expected)


def case_a_window_of_tensors(device):
    q, k, v = dense(device)
    for window in (torch.tensor([5, 2]), tuple(torch.tensor([-1, 3])), ints(device, 4, -1)):
        expected = each(q, k, v, torch.stack, window=[int(x) for x in window])[0]
        for function in (fa2.flash_attn_func, fa3.flash_attn_func, fa3.flash_attn_with_kvcache):
            assert_matches(function(q, k, v, window_size=window), None, expected)


def case_strided_and_misaligned_inputs(device):
    q = random(device, 18, 4, 256)[..., ::2]
    k = random(device, 80, 2, 129)[..., :128]
    v = random(device, 80 * 2 * 128 + 1)[1:].view(80, 2, 128)
    cu_q, cu_k = ints(device, [0, 0], [9, 40], [18, 80]).unbind(1)
    used = ints(device, 33).expand(2)
    expected = each(q.split(9), [k[:33], k[40:73]], [v[:33], v[40:73]])[0]
    out = fa3.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 9, 40, seqused_k=used)
    assert_matches(out, None, expected)


def case_rotary_on_append(device):
    """Without a mask, all of a request's queries stand at its first new position."""
    (q, k, v), new, lengths = dense(device), random(device, 2, 9, 2, 128), [20, 3]
    for function, pairs, interleaved, mask in [
        (fa2.flash_attn_with_kvcache, 64, True, {"causal": True}),
        (fa2.flash_attn_with_kvcache, 16, False, {}),
        (fa3.flash_attn_with_kvcache, 16, True, {"window_size": (7, 2)}),
        (sglang.flash_attn_with_kvcache, 64, False, {"causal": True}),
    ]:
        cos, sin = tables(device, 40, pairs)
        out = function(
            q, k, v, new, new, rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved,
            cache_seqlens=ints(device, *lengths), **mask,
        )  # fmt: skip
        options = {"causal": "causal" in mask, "window": mask.get("window_size", (-1, -1))}
        for i, n in enumerate(lengths):
            at = torch.arange(n, n + 9)
            written = turned(new[i], cos, sin, at, interleaved)
            torch.testing.assert_close(k[i, n : n + 9], written)
            assert v[i, n : n + 9].equal(new[i])
            own = turned(q[i], cos, sin, at if mask else at[:1], interleaved)
            assert_matches(out[i], None, formula(own, k[i, : n + 9], v[i, : n + 9], **options)[0])


def case_rotary_on_ragged_tokens_at_their_own_positions(device):
    (k, v), (q, new) = random(device, 2, 2, 16, 2, 128), random(device, 2, 5, 2, 128)
    (cos, sin), offsets = tables(device, 50, 32), ints(device, 0, 2, 5)
    out = fa3.flash_attn_with_kvcache(
        q, k, v, new, new, None, cos, sin, ints(device, 4, 9), cu_seqlens_q=offsets,
        cu_seqlens_k_new=offsets, rotary_seqlens=ints(device, 30, 47), causal=True,
    )  # fmt: skip
    at = torch.tensor([30, 31, 47, 48, 49])
    torch.testing.assert_close(torch.cat([k[0, 4:6], k[1, 9:12]]), turned(new, cos, sin, at, True))
    qs = turned(q, cos, sin, at, True).split([2, 3])
    assert_matches(
        out, None, each(qs, [k[0, :6], k[1, :12]], [v[0, :6], v[1, :12]], causal=True)[0]
    )


def case_a_position_past_the_rotary_tables(device):
    """It is NaN; a padding row stays zeros, and the other request is right."""
    (k, v), (q, new) = random(device, 2, 3, 16, 2, 128), random(device, 2, 3, 1, 2, 128)
    cos, sin = tables(device, 8, 64)
    out = fa2.flash_attn_with_kvcache(q, k, v, new, new, cos, sin, ints(device, 8, -1, 7))
    assert out[0].isnan().all() and not out[1].any()
    own = turned(q[2], cos, sin, [7], True)
    assert_matches(out[2], None, formula(own, k[2, :8], v[2, :8])[0])


def case_packed_with_fewer_kv_heads(device):
    qkv = random(device, 2, 20, 8, 128)
    expected = each(*qkv.split([4, 2, 2], 2), torch.stack, causal=True)[0]
    assert_matches(fa3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=4), None, expected)
    qkv = qkv[:, :, :6].unflatten(2, (3, 2))
    assert_matches(fa3.flash_attn_qkvpacked_func(qkv), None, each(*qkv.unbind(2), torch.stack)[0])


def case_qv_with_several_kv_heads_a_window_and_unused_queries(device):
    (q, k, _), (qv, _, v) = dense(device, 64), dense(device, 256)
    queries, keys = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    out, lse = fa3.flash_attn_func(q, k, v, qv=qv, causal=True, return_attn_probs=True)
    expected, expected_lse = each(queries, keys, v, torch.stack, causal=True)
    assert_matches(out, lse, expected, expected_lse.mT)
    out = fa3.flash_attn_varlen_func(
        q, k, v, None, None, 9, 40, ints(device, 9, 4), ints(device, 40, 25), qv=qv,
        window_size=(6, 2), attention_chunk=12,
    )  # fmt: skip
    options = {"window": (6, 2), "keep": lambda i, j: i // 12 == j // 12}
    expected[0] = formula(queries[0], keys[0], v[0], **options)[0]
    expected[1, :4] = formula(queries[1, :4], keys[1, :25], v[1, :25], **options)[0]
    expected[1, 4:] = 0
    assert_matches(out, None, expected)


def case_combine(device):
    for dim, dtype in ((64, BF16), (59, BF16), (64, None)):
        outs = torch.randn(3, 2, 5, 4, dim, device=device)
        lses = torch.randn(3, 2, 4, 5, device=device).mT
        lses[1:, 0] = -math.inf
        expected = (outs * lses.softmax(0)[..., None]).sum(0).double(), lses.double().logsumexp(0)
        limit = None if dtype else 1e-4
        for module in (fa3, fa4):
            out, lse = module.flash_attn_combine(outs, lses, out_dtype=dtype)
            assert out.dtype == (dtype or torch.float32) and lse.mT.is_contiguous()
            assert_close(out, lse, *expected, limit=limit)
        given = torch.empty_like(out[0])
        assert fa4.flash_attn_combine(outs[:, 0], lses[:, 0], given, return_lse=False) == (
            given,
            None,
        )
        assert_close(given, None, expected[0][0], None, limit=limit)


def case_sglangs_fourth_version(device):
    q, k, v = dense(device)
    sink, offsets = random(device, 4) + 2, (ints(device, 0, 9, 18), ints(device, 0, 40, 80))
    expected, lse = each(q, k, v, causal=True, sink=sink)
    flat, options = (
        [x.flatten(0, 1) for x in (q, k, v)],
        {"causal": True, "return_softmax_lse": True},
    )
    for name in ("sinks", "learnable_sink"):
        result = sglang_fa4.flash_attn_varlen_func(
            *flat, *offsets, **options, **{name: sink}, ver=4
        )
        assert_matches(*result, expected, lse.T)
    (k, table), (v, _) = pages_of(k, 16), pages_of(v, 16)
    result = sglang_fa4.flash_attn_with_kvcache(
        flat[0], k, v, cache_seqlens=40, page_table=table, cu_seqlens_q=offsets[0], sinks=sink,
        **options,
    )  # fmt: skip
    assert_matches(*result, expected, lse.T)


PLAIN, ON_KERNELS = cases_in(globals())


@pytest.mark.parametrize("case", PLAIN)
def test_on_the_reference(case):
    torch.manual_seed(0)
    case("cpu")


@pytest.mark.parametrize("case", ON_KERNELS)
def test_on_kernels(target, case):
    torch.manual_seed(0)
    case(target.torch_device)


def version_4_calls(q, k, v):
    return (
        lambda **options: fa4.flash_attn_func(q, k, v, **options)[0],
        lambda **options: fa4.flash_attn_varlen_func(q, k, v, **options)[0],
        partial(sglang_fa4.flash_attn_varlen_func, q, k, v),
        partial(sglang_fa4.flash_attn_with_kvcache, q, k, v),
        partial(sglang.flash_attn_varlen_func, q, k, v, None, None, ver=4),
        partial(sglang.flash_attn_with_kvcache, q, k, v, ver=4),
    )


@pytest.mark.parametrize(
    ("window", "first", "last"),
    [((None, -35), -99, -35), ((-5, None), 5, 99), ((9, -2), -9, -2), ((-2, 2**40), 2, 99)],
)
def test_version_4_takes_a_negative_bound_for_an_offset(window, first, last):
    q, k, v = dense("cpu")
    expected, _ = each(
        q, k, v, torch.stack, keep=lambda p, key: (key >= p + first) & (key <= p + last)
    )
    for call in version_4_calls(q, k, v):
        assert_matches(call(window_size=window), None, expected)


@pytest.mark.parametrize("window", [(None, -1), (-1, None), (3, -5)])
def test_version_4_refuses_a_window_on_which_its_releases_disagree(window):
    for call in version_4_calls(*dense("cpu")):
        with pytest.raises(NotImplementedError, match="give None for no bound"):
            call(window_size=window)


def test_an_offset_is_refused_beside_a_function():
    q, k, v = dense("cpu")
    with pytest.raises(NotImplementedError, match="score_mod is not implemented with a negative"):
        fa4.flash_attn_func(q, k, v, window_size=(9, -2), score_mod=lambda score, *_, **__: score)
    images = {"mask_mod": sglang_fa4.make_image_mask_mod(-1)}
    images["aux_tensors"] = [ints("cpu", *[[-1, -1]] * 18), ints("cpu", 0, 9, 18)]
    with pytest.raises(NotImplementedError, match="window_size must have no negative bound"):
        sglang_fa4.flash_attn_varlen_func(q, k, v, window_size=(9, -2), **images)


def test_version_4_takes_negative_bounds_that_are_no_offsets():
    q, k, v = dense("cpu")
    for window, causal in [((-1, -1), False), ((-3, -3), False), ((9, -1), False), ((-5, 0), True)]:
        out, _ = fa4.flash_attn_func(q, k, v, window_size=window, causal=causal)
        usual = [max(x, -1) for x in window]
        assert_matches(out, None, each(q, k, v, torch.stack, window=usual, causal=causal)[0])
    with pytest.raises(NotImplementedError, match="no bound"):  # an offset in SGLang's fork
        sglang_fa4.flash_attn_with_kvcache(q, k, v, window_size=(9, -1))


@pytest.mark.one_arch
@pytest.mark.launches_nothing
def test_a_cache_is_never_copied(target):
    device = target.torch_device
    q, cache = random(device, 1, 1, 2, 128), random(device, 1, 16, 2, 129)[..., :128]
    offsets = ints(device, 0, 1)
    with pytest.raises(ValueError, match="k must have a last stride of 1 and others"):
        fa2.flash_attn_with_kvcache(q, cache, cache)
    with pytest.raises(ValueError, match="k must have a last stride of 1 and others"):
        vllm.flash_attn_varlen_func(
            q[0], cache, cache, 1, offsets, 1, None, offsets[1:], block_table=offsets[:1, None]
        )
    q, cache = random(device, 1, 1, 2, 59), random(device, 1, 16, 2, 59)
    with pytest.raises(NotImplementedError, match="head dim that is a multiple of 8"):
        fa2.flash_attn_with_kvcache(q, cache, cache)


@pytest.mark.full
@pytest.mark.parametrize("form", ["pages", "fp8"])
def test_a_call_without_a_backward_pass_raises_only_in_that_pass(target, form):
    q, k, v = dense(target.torch_device)
    q, k, v = (x.to(FP8 if form == "fp8" else BF16) for x in (q, k, v))
    options = {"page_table": ints(q.device, [0], [1])} if form == "pages" else {}
    expected, _ = fa4.flash_attn_varlen_func(q, k, v, **options)
    out, lse = fa4.flash_attn_varlen_func(q.requires_grad_(), k, v, **options)
    assert out.equal(expected)
    for result in (out, lse):
        with pytest.raises(NotImplementedError, match="backward pass"):
            result.sum().backward(retain_graph=True)


@pytest.mark.full
def test_an_fp8_query_at_head_dim_512(target):
    q, k, v = (x.to(FP8) for x in dense(target.torch_device, 512))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)), enable_gqa=True
    ).transpose(1, 2)
    for out in (fa3.flash_attn_func(q, k, v), fa4.flash_attn_func(q, k, v)[0]):
        assert (out - expected).norm() < FP8_LIMIT * expected.norm()


@pytest.mark.one_arch
@pytest.mark.launches_nothing
def test_other_refusals_do_not_wait_for_the_backward_pass(target):
    q, k, v = (x.requires_grad_() for x in dense(target.torch_device, 520))
    with pytest.raises(NotImplementedError, match="q must have a head dim"):
        fa3.flash_attn_func(q, k, v)
    q, k, v = (x.requires_grad_() for x in dense(target.torch_device))
    with pytest.raises(NotImplementedError, match="no backward pass with out"):
        sglang.flash_attn_varlen_func(q, k, v, None, None, out=torch.empty_like(q))


COS = torch.ones(8, 16, dtype=BF16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotary_sin": None}, "rotary_sin must be given"),
        ({"k": None, "v": None}, "k must be given with rotary_cos"),
        ({"rotary_cos": COS.repeat(1, 5)}, r"rotary_cos must have shape \(positions, at most 64\)"),
        ({"rotary_sin": COS[:4]}, "rotary_sin must have rotary_cos's shape"),
        ({"rotary_sin": COS.to("meta")}, "rotary_sin must be on the query's device"),
        ({"rotary_seqlens": ints("cpu", 1)}, r"rotary_seqlens must be int32 of shape \(2,\)"),
        ({"window_size": (1, 2, 3)}, r"window_size must be \(left, right\)"),
    ],
)
def test_a_bad_rotary_embedding_writes_nothing(change, message):
    (q, k, v), new = dense("cpu"), random("cpu", 2, 9, 2, 128)
    given = {"k": new, "v": new, "rotary_cos": COS, "rotary_sin": COS, "cache_seqlens": 0}
    before = k.clone()
    with pytest.raises(ValueError, match=message):
        fa3.flash_attn_with_kvcache(q, k, v, **given | change)
    assert k.equal(before)


def test_combine_keeps_its_word_about_out():
    outs, lses, out = torch.ones(2, 3, 1, 8), torch.ones(2, 3, 1), torch.ones(3, 1, 8)
    with pytest.raises(NotImplementedError, match="seqused is not implemented with out"):
        fa4.flash_attn_combine(outs, lses, out, seqused=ints("cpu", 1))
    with pytest.raises(ValueError, match=r"out must be torch\.bfloat16 of shape"):
        fa3.flash_attn_combine(outs, lses, out, BF16)
