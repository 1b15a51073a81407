"""`attention` as servers call it: paged, mixed and split. Unused cache is always NaN."""

import itertools
import math
import random
from functools import partial

import pytest
import torch

import cute_fmha_prefill
from cute_attention import reference
from cute_core.attention.combine.params import TASK_BYTES
from support.attention import FP8, assert_close, check, int32, make_batch, make_qkv
from support.dlpack import attention, attention_workspace
from support.overrides import (
    choose_tiles,
    prefer_tile,
    record_attention_plans,
    run_steps_beside,
    split_keys,
)
from support.variants import some

BF16, FP16 = torch.bfloat16, torch.float16


DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (72, 40), (512, 512)]
MATRIX = itertools.product(DIMS, [1, 3, 16, 32, 48, 64, 128, 256], [BF16, FP16])


@pytest.mark.parametrize(
    ("dims", "page", "dtype"),
    [
        ((128, 128), 16, BF16),
        ((128, 128), 256, BF16),
        ((104, 120), 1, BF16),
        ((512, 392), 64, BF16),
        *(pytest.param(*case, marks=pytest.mark.full) for case in MATRIX),
    ],
    ids=str,
)
def test_a_mixed_batch(target, monkeypatch, dims, page, dtype):
    """A decode step that is split, a chunk of several tiles, an empty request, a short step."""
    run_steps_beside(monkeypatch, False)
    qkv, options = make_batch(target, [1, 300, 0, 2], [900, 330, 5, 7], page, (2, 1), dims, dtype)
    check(*qkv, causal=True, **options)


@pytest.mark.parametrize(
    ("dims", "page", "large"),
    some([((128, 128), 16, True), ((104, 120), 1, False)], DIMS[:-1], [1, 16], [False]),
    ids=str,
)
def test_decode_steps_beside_the_prefill_kernel(target, monkeypatch, dims, page, large):
    """The requests of 32 and 33 tokens fall on either side of the line between the kernels."""
    prefer_tile(monkeypatch, large)
    run_steps_beside(monkeypatch, True)
    plans = record_attention_plans(monkeypatch)
    queries, keys = [1, 200, 0, 32, 33], [700, 230, 5, 32, 70]
    (q, k, v), options = make_batch(target, queries, keys, page, (2, 1), dims)
    sink = torch.tensor([1.0, 9.0], device=q.device)
    out, _ = check(torch.cat([q, q[:3]]), k, v, causal=True, sink=sink, **options)
    assert (out[-3:] == 0).all()
    if target.arch == "sm_90a" or max(dims) <= 128:  # Blackwell's CTA pairs split keys instead
        assert [type(x.spec).__name__ for x in plans[0].launches] == ["FmhaDecode", "FmhaForward"]


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize(
    ("dtype", "cache"), some([(BF16, BF16)], [BF16, FP16, FP8], [FP8]), ids=str
)
def test_a_short_prefill_takes_small_key_blocks(target, monkeypatch, dtype, cache):
    plans = record_attention_plans(monkeypatch)
    (q, k, v), options = make_batch(target, [150, 9], [400, 50], 16, (3, 1))
    check(q.to(dtype), k.to(cache), v.to(cache), causal=True, **options)
    assert plans[0].launches[0].spec.config.tile_n == (128 if dtype == FP8 else 64)


@pytest.mark.sms(8)
@pytest.mark.parametrize("tokens", [40, 330], ids=["half tiles", "whole tiles"])
@pytest.mark.parametrize("large", [False, True])
def test_a_paged_prefill_takes_the_plain_kernel(target, monkeypatch, tokens, large):
    choose_tiles(monkeypatch, large)
    starts = [0, 37]
    qkv, options = make_batch(target, [tokens, 9], [tokens + 150, 50], 16, (3, 1), unused=starts)
    check(*qkv, causal=True, seqstart_k=int32(starts, qkv[0]), **options)


@pytest.mark.arch("sm_90a")
@pytest.mark.sms(8)
@pytest.mark.parametrize("tokens", [40, 200, 330], ids=["idle SMs", "one round", "a counter"])
def test_a_lone_request_between_margins(target, monkeypatch, tokens):
    """Its first tiles are found without a search, and the later ones and the margins with one."""
    split_keys(monkeypatch, False)
    heads = (6, 2) if tokens == 330 else (2, 1)
    (q, k, v), options = make_batch(target, [tokens], [tokens + 90], 16, heads, unused=[37])
    q = torch.nn.functional.pad(q, (0, 0, 0, 0, 3, 70), value=math.nan)
    options |= {"cu_seqlens_q": options["cu_seqlens_q"] + 3, "seqstart_k": int32([37], q)}
    out, _ = check(q, k, v, causal=True, **options)
    assert (out[:3] == 0).all() and (out[-70:] == 0).all()


@pytest.mark.parametrize("padding", [0, 300])
def test_padding_alone_is_left_in_the_queue(target, monkeypatch, padding):
    """The line takes the requests' tiles, and only the first of the padding's."""
    split_keys(monkeypatch, True)
    (q, k, v), options = make_batch(target, [100, 30], [300, 30], 16, (1, 1))
    q = torch.cat([q, q.new_full((padding, *q.shape[1:]), math.nan)])
    out, _ = check(q, k, v, causal=True, **options)
    assert not out[130:].any()


@pytest.mark.sms(6)
def test_heads_of_a_decode_step_go_through_their_keys_together(target, monkeypatch):
    split_keys(monkeypatch, True)
    qkv, options = make_batch(target, [1, 1], [1100, 130], 64)
    check(*qkv, **options)


@pytest.mark.arch("sm_100a")
@pytest.mark.launches_nothing
def test_wide_values_cannot_overwrite_the_queries_on_blackwell(target):
    q, k, v = make_qkv(target, (1, 40), (1, 1), dims=(512, 512))
    with pytest.raises(ValueError, match="out must not be q for values wider than 256"):
        attention(q, k, v, out=q)


@pytest.mark.parametrize("beside", [False, True])
def test_the_counter_is_zero_again_and_stale_jobs_are_cleared(target, monkeypatch, beside):
    """With a counter, twice, then without one, and then without a workspace."""
    run_steps_beside(monkeypatch, beside)
    qkv, options = make_batch(target, [1, 270], [700, 270], 64, heads=(2, 1))
    size, q = cute_fmha_prefill.workspace_bytes(batch=2, head_dim=128), qkv[0]
    job = [2, 0, 0, 0, 0, 10**9, 0, 1, *[0] * (TASK_BYTES // 4 - 8)]
    workspace = int32(job, q).repeat(size // TASK_BYTES + 1).view(torch.uint8)
    exact, counter = reference.attention(*(x.double() for x in qkv), **options), int32([0], q)
    both = {"counter": counter, "workspace": workspace}
    for given in (both, both, {"workspace": workspace}, {}):
        out = torch.full_like(q, math.nan)
        cute_fmha_prefill.attention(*qkv, out=out, **given, **options)
        assert_close(out, None, exact, None)
        assert counter == 0
    with pytest.raises(ValueError, match="workspace must be given with batch_invariant"):
        cute_fmha_prefill.attention(*qkv, out=out, batch_invariant=True, **options)


@pytest.mark.parametrize("page", [pytest.param(1, marks=pytest.mark.full), 64])
@pytest.mark.usefixtures("either_kernel")
def test_left_padding_and_window_never_read_earlier_keys(target, page):
    """Keys that start inside a page, that start and end inside one, and none at all."""
    queries, keys, starts = [3, 1, 1], [400, 100, 50], [70, 67, 60]
    qkv, options = make_batch(target, queries, keys, page, (2, 1), unused=starts)
    check(*qkv, seqstart_k=int32(starts, qkv[0]), **options)
    check(*qkv, window=(30, 0), seqstart_k=int32([0, 0, 50], qkv[0]), **options)


def test_a_dense_batch_with_more_tiles_than_ctas(target):
    q, k, v = make_qkv(target, (40 if target.is_gpu else 4, 390), (1, 32), heads=(1, 1))
    table, lengths = int32([[0]] * len(q), q), int32([20] * len(q), q)
    check(q, k, v, page_table=table, seqused_k=lengths)
    used = int32([1, 390, 0, 300] * (len(q) // 4), q)
    check(q, k, v, page_table=table, seqused_k=lengths, seqused_q=used)


def test_left_padding_without_pages(target):
    q, k, v = make_qkv(target, (2, 140), (2, 140))
    k[0, :37] = v[0, :37] = math.nan
    out, _ = check(q, k, v, causal=True, seqstart_k=int32([37, -3], q))
    assert (out[0, :37] == 0).all()


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_sink(target, dtype, paged):
    """With a split request, a causal row 0, and a request without keys."""
    if paged:
        qkv, options = make_batch(target, [1, 20, 1], [1100, 20, 0], 16, heads=(4, 1))
    else:
        qkv, options = make_qkv(target, (1, 70), (1, 70), heads=(4, 1)), {}
    sink = torch.tensor([-math.inf, 0, 4, 14], device=target.torch_device).to(dtype)
    out, _ = check(*qkv, causal=True, sink=sink, **options)
    plain = reference.attention(*qkv, causal=True, **options)
    assert out.flatten(0, -3)[0, 3].norm() < 0.9 * plain.flatten(0, -3)[0, 3].norm()


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.usefixtures("either_kernel")
def test_cache_layouts_and_padding_rows(target, page):
    """Head-major pages with K and V side by side; stale pages; tokens past the last request."""
    (q, k, v), options = make_batch(target, [1, 1, 1], [150, 0, 1], page)
    pool = torch.cat([k, v], dim=-1).transpose(1, 2).contiguous().transpose(1, 2)
    options["page_table"][1], options["page_table"][2] = 0, -1
    out, _ = check(torch.cat([q, q]), *pool.chunk(2, dim=-1), **options)
    assert (out[1:] == 0).all()
    options["page_table"] = options["page_table"][:, :0]
    assert (check(q, k, v, **options)[0] == 0).all()


@pytest.mark.parametrize("tokens", [1, 70])
def test_unpaged_keys_are_split_too(target, tokens):
    q, k, v = make_qkv(target, (1, tokens), (1, 1000), heads=(1, 1))
    k[0, 990:] = v[0, 990:] = math.nan
    check(q, k, v, causal=True, seqused_k=int32([990], q))


@pytest.mark.full
def test_batch_invariance(target):
    """A request that is split: alone, then before others and in other pages."""
    (q, k, v), options = make_batch(target, [2, 200], [2100, 200], 64, heads=(2, 1))
    together = check(q, k, v, causal=True, batch_invariant=True, **options)
    table, (k, v) = len(k) - 1 - options["page_table"][:1], (x.flip(0) for x in (k, v))
    own = {"page_table": table, "seqused_k": options["seqused_k"][:1], "return_lse": True}
    alone = attention(q[None, :2], k, v, causal=True, batch_invariant=True, **own)
    assert all(torch.equal(a[0], b[:2]) for a, b in zip(alone, together, strict=True))
    # And padded to a dense batch's length.
    own["seqused_q"], padded = int32([2], q), torch.cat([q, q])[None]
    inside = attention(padded, k, v, causal=True, batch_invariant=True, **own)
    assert all(torch.equal(a[0, :2], b[:2]) for a, b in zip(inside, together, strict=True))
    assert (inside[0][0, 2:] == 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_batches(target, seed):
    rng = random.Random(seed)
    queries = [rng.choice([0, 1, 1, 1, 1, 4, 90, 1500]) for _ in range(rng.choice([1, 5, 50]))]
    queries[0] += 1
    keys = [length + int(2 ** rng.uniform(0, 13)) for length in queries]
    heads, page = rng.choice([(32, 8), (5, 1), (12, 1), (4, 4)]), rng.choice([1, 16, 64, 256])
    qkv, options = make_batch(target, queries, keys, page, heads, rng.choice(DIMS), seed=seed)
    options |= {"causal": True, "window": (rng.choice([None, 1000]), None)}
    out, _ = check(*qkv, batch_invariant=seed % 3 == 0, **options)
    for _ in range(10):
        assert torch.equal(attention(*qkv, batch_invariant=seed % 3 == 0, **options), out)


@pytest.mark.full
@pytest.mark.sms(6)
@pytest.mark.parametrize(("keys", "is_split"), [([5200, 140], True), ([900] * 3, False)], ids=str)
def test_a_chunk_that_would_end_long_after_the_others_is_split(target, monkeypatch, keys, is_split):
    """A request has tiles for a third of the SMs."""
    run_steps_beside(monkeypatch, False)
    heads = target.device.sm_count // 6
    tokens = 12 + (128 if target.arch == "sm_90a" else 256)  # two tiles
    keys = [max(n, tokens) for n in keys]
    qkv, options = make_batch(target, [tokens] * len(keys), keys, 64, (heads, heads))
    workspace = attention_workspace(qkv[0], qkv[2], **options).fill_(1)
    check(*qkv, causal=True, through=partial(attention, workspace=workspace), **options)
    assert ((workspace != 1).sum() > 128 * 128) == is_split
