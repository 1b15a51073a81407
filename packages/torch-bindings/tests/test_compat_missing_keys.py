"""A request that needs a key which does not exist gets NaN, and harms no other request or call."""

import pytest
import torch

import cute_attention as ca
from cute_attention.compat import flash_attn_3 as fa3
from cute_attention.compat import flash_attn_4 as fa4
from cute_attention.compat import flashinfer
from support.formulas import assert_matches, cases_in, chosen, formula, ints, random

MOST = 2**31 - 1


def check_requests(out, q, wanted):
    """For each request: its keys and values, "nan" or "zeros"."""
    for own, rows, keys in zip(out, q, wanted, strict=True):
        if isinstance(keys, str):
            assert own.isnan().all() if keys == "nan" else (own == 0).all()
        else:
            assert_matches(own, None, formula(rows, *keys)[0])


def case_append_without_room(device):
    """Past the table, through a page of -1, overflowing; then padding, and a good request."""
    k, v = random(device, 2, 4, 16, 2, 128)
    q, new = random(device, 2, 5, 2, 2, 128)
    expected = k.clone()
    expected[0, 15], expected[3, 4:6] = new[0, 0], new[4]
    table, lengths = ints(device, [0], [-1], [1], [2], [3]), ints(device, 15, 3, MOST, -1, 4)
    out = fa3.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=lengths, page_table=table)
    assert k.equal(expected)
    check_requests(out, q, ["nan", "nan", "nan", "zeros", (k[3, :6], v[3, :6])])


def case_append_past_a_dense_cache(device):
    k, v = random(device, 2, 2, 16, 2, 128)
    q, new = random(device, 2, 2, 2, 2, 128)
    out = fa3.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=ints(device, 15, 14))
    check_requests(out, q, ["nan", (k[1], v[1])])


def case_a_cache_row_that_does_not_exist(device):
    k, v = random(device, 2, 2, 16, 2, 128)
    q, new = random(device, 2, 3, 1, 2, 128)
    expected = k.clone()
    expected[0, 5] = new[2, 0]
    for table in (None, ints(device, [0], [1])):
        where = {"cache_batch_idx": ints(device, -1, 2, 0), "page_table": table}
        out = fa3.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=5, **where)
        assert k.equal(expected)
        check_requests(out, q, ["nan", "nan", (k[0, :6], v[0, :6])])


def case_new_keys_that_do_not_exist(device):
    """The second request's run past `k`; the offsets of the padding after it fall to 0."""
    k, v = random(device, 2, 4, 16, 2, 128)
    q, new = random(device, 4, 1, 2, 128), random(device, 3, 2, 128)
    expected = k.clone()
    expected[0, 5:7] = new[:2]
    where = {"cache_seqlens": ints(device, 5, 5, 0, 0)}
    where["cu_seqlens_k_new"] = ints(device, 0, 2, 4, 0, 0)
    out = fa3.flash_attn_with_kvcache(q, k, v, new, new, **where)
    assert k.equal(expected)
    check_requests(out, q, [(k[0, :7], v[0, :7]), "nan", "zeros", "zeros"])


def case_a_table_that_is_too_narrow(device):
    q, (k, v) = random(device, 3, 1, 2, 128), random(device, 2, 8, 16, 2, 128)
    table = ca.page_table_from_csr(ints(device, -1, 2, 5, 8), ints(device, *range(8)), 2)
    out = ca.attention(q, k, v, page_table=table, seqused_k=ints(device, 20, 33, 32))
    check_requests(out, q, ["nan", "nan", (k[5:7].flatten(0, 1), v[5:7].flatten(0, 1))])


def case_flashinfer_prefill(device):
    """A graph's buffer still holds the pages of the first plan."""
    q, cache = random(device, 5, 2, 128), random(device, 8, 2, 16, 2, 128)
    buffers = (ints(device, *[0] * n) for n in (6, 6, 8, 5))
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(q, "NHD", True, *buffers)
    each_one, shape = ints("cpu", *range(6)), (2, 2, 128, 16)
    wrapper.plan(each_one, each_one, ints("cpu", *range(8)), ints("cpu", *[1] * 5), *shape)
    # A last page that is too long, a page of -1, a good request, padding, a list past the end.
    lists = ints("cpu", 0, 1, 2, 3, 3, 4), ints("cpu", 0, -1, 2)
    wanted = ["nan", "nan", tuple(cache[2, :, :9]), "zeros", "nan"]
    wrapper.plan(each_one, *lists, ints("cpu", 17, 5, 9, 40, 1), *shape)
    check_requests(wrapper.run(q, cache)[:, None], q[:, None], wanted)
    lengths = torch.tensor([2**32 + 1, 5, 9, 0, 1])
    wrapper.plan(each_one, *lists, each_one[1:], *shape, seq_lens=lengths)
    check_requests(wrapper.run(q, cache)[:, None], q[:, None], wanted)


def case_flashinfer_latent(device):
    """The first plan's pages lie where the second's first length leads."""
    q, cache = random(device, 2, 16, 576), random(device, 4, 16, 576)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(q, True, max_kv_len=64)
    offsets, options = ints("cpu", 0, 1, 2), {"page_size": 16, "causal": True, "sm_scale": 1 / 24}
    lengths = ints("cpu", 40, 7)
    wrapper.plan(offsets, ints("cpu", 0, 3, 4), ints("cpu", 0, 1, 2, 3), lengths, **options)
    wrapper.plan(offsets, offsets, ints("cpu", 0, 3), lengths, **options)
    out, keys = wrapper.run(query=q, kv_cache=cache), cache[3, :7, None]
    check_requests(out[:, None], q[:, None], ["nan", (keys, keys[..., :512])])


def case_gathered_keys_past_the_end(device):
    q, k = random(device, 2, 16, 576), random(device, 40, 1, 576)
    indices = ints(device, *range(128)).repeat(2, 1)
    parts = q[..., 512:], k[..., 512:], k[..., :512], q[..., :512]
    offsets = ints(device, 0, 1, 2), ints(device, 0, 15, 41)
    out = fa4.flash_attn_varlen_func(*parts, *offsets, gather_kv_indices=indices)[0]
    assert_matches(out[:1], None, chosen(q[:1], k[:15], indices[:1])[0])
    assert out[1].isnan().all()


def case_from_the_indexer_to_attention(device):
    """Pages of -1 and past the cache, a length past the table, padding, and a good request."""
    lengths = ints(device, 100, 100, 129, 0, 100)
    table = ints(device, [0, -1], [0, 2], [0, 1], [-1, -1], [0, 1])
    cache = torch.empty(2, 64, 1, 132, dtype=torch.uint8, device=device)
    ca.append_indexer_cache(cache, random(device, 128, 128), torch.arange(128, device=device))
    scorers = random(device, 5, 1, 64, 128, dtype=torch.float8_e4m3fn)
    weights = random(device, 5, 64).float()
    schedule = ca.get_paged_mqa_logits_metadata(lengths, 64, 4)
    logits = ca.paged_mqa_logits(scorers, cache, weights, lengths, table, schedule, 192)
    q, kv = random(device, 5, 1, 16, 576), random(device, 2, 64, 576)
    for k in (32, 192):
        slots = ca.topk_indices(logits, lengths, k, page_table=table, page_size=64)[:, None]
        positions = ca.topk_indices(logits, lengths, k)[:, None]
        keys = kv.view(128, 1, 576)[slots[4, 0, :100].long()]
        wanted = ["nan", "nan", "nan", "zeros", (keys, keys[..., :512])]
        check_requests(ca.sparse_mla(q, kv, slots), q, wanted)
        check_requests(
            ca.sparse_mla(q, kv, positions, page_table=table, seqlens=lengths), q, wanted
        )


def case_merging_keeps_a_nan(device):
    """As across ranks, or over chunks of a context."""
    parts, lses = random(device, 2, 3, 2, 128), random(device, 2, 3, 2).float()
    parts[0, 0] = parts[1, 1] = lses[0, 0] = lses[1, 1] = torch.nan
    lses[0, 1] = -torch.inf
    out = ca.merge_states(parts, lses)
    assert out[:2].isnan().all() and out[2].isfinite().all()


PLAIN, ON_KERNELS = cases_in(globals(), "flashinfer_prefill")


@pytest.mark.parametrize("case", PLAIN)
def test_on_the_reference(case):
    torch.manual_seed(0)
    case("cpu")


@pytest.mark.one_arch
@pytest.mark.parametrize("case", ON_KERNELS)
def test_on_kernels(target, case):
    torch.manual_seed(0)
    case(target.torch_device)
