"""The decode kernel. Unused cache is always NaN, and the workspace starts as garbage."""

import itertools
import math
import random
from functools import partial

import pytest
import torch

from cute_fmha_prefill.decode import FmhaDecode
from support.attention import (
    E5M2,
    FP8,
    assert_close,
    assert_repeats,
    check,
    descales,
    int32,
    limits_of,
    make_batch,
    make_qkv,
    offsets,
)
from support.dlpack import attention, attention_workspace
from support.overrides import (
    change_decode_configs,
    choose_decode_tile,
    record_attention_plans,
    tune_decode,
)
from support.variants import NAMES, expected, make_case, run, sinks, some

BF16, FP16 = torch.bfloat16, torch.float16
#: Of the query and of the cache.
TYPES = [(BF16, BF16), (BF16, FP8), (FP8, FP8), (FP16, FP16), (FP16, FP8), (BF16, E5M2)]
DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (80, 48), (512, 512), (320, 64)]


@pytest.fixture(autouse=True)
def plans(target, monkeypatch):
    """Every call here must be one launch of the decode kernel."""
    found = record_attention_plans(monkeypatch)
    yield found
    assert {tuple(type(x.spec) for x in plan.launches) for plan in found} == {(FmhaDecode,)}


def cast(qkv, types):
    return [x.to(dtype) for x, dtype in zip(qkv, (*types, types[1]), strict=True)]


def every_kernel():
    usual = [((128, 128), types, 16) for types in TYPES[:3]]
    usual += [((128, 128), TYPES[0], 32), ((80, 48), TYPES[1], 8)]
    fitting = (
        (dims, types, rows)
        for dims, types, rows in itertools.product(DIMS, TYPES, (8, 16, 24, 32))
        if rows * max(dims) <= 4096
        if types in TYPES[:3] or dims == (128, 128)
    )
    return [*usual, *(pytest.param(*x, marks=pytest.mark.full) for x in fitting if x not in usual)]


@pytest.mark.parametrize(("dims", "types", "rows"), every_kernel(), ids=str)
def test_every_kernel(target, monkeypatch, plans, dims, types, rows):
    """Two speculative tokens, with rows to spare. One request is split, and one has no keys."""
    choose_decode_tile(monkeypatch, rows)
    heads = rows - 2, 2
    qkv, options = make_batch(target, [2] * 4, [500, 0, 2, 70], 16, heads, dims)
    options |= descales(qkv[0], 4, 2) if types[1].itemsize == 1 else {}
    check(*cast(qkv, types), causal=True, sink=sinks(heads[0], qkv[0].half()), **options)
    assert plans[0].launches[0].spec.config.tile_m == rows


@pytest.mark.parametrize(
    ("rows", "types"),
    [
        (8, TYPES[0]),
        (16, TYPES[1]),
        *(pytest.param(n, x, marks=pytest.mark.full) for n in (24, 32) for x in TYPES[:2]),
    ],
    ids=str,
)
def test_row_tiles(target, monkeypatch, plans, rows, types):
    """They end inside a token. One request leaves some of them empty, and one takes two tiles."""
    choose_decode_tile(monkeypatch, rows)
    qkv, options = make_batch(target, [5, 1, 9, 5], [300, 40, 70, 0], 16, (7, 1))
    options |= descales(qkv[0], 4, 1) if types[1].itemsize == 1 else {}
    check(*cast(qkv, types), causal=True, sink=sinks(7, qkv[0].half()), **options)
    assert plans[0].launches[0].params.row_tiles.value == -(-35 // rows)


@pytest.mark.one_arch
@pytest.mark.sms(6)
def test_split_row_tiles_of_a_group_wider_than_a_tile(target, monkeypatch, plans):
    choose_decode_tile(monkeypatch, 8)
    qkv, options = make_batch(target, [1], [600], 16, (11, 1))
    check(*qkv, **options)
    assert plans[0].workspace_bytes > 0


@pytest.mark.parametrize("page", [1, 3, 48, 256])
def test_any_page_size(target, page):
    qkv, options = make_batch(target, [1, 1], [290, 49], page, (5, 1))
    check(*qkv, **options)


@pytest.mark.parametrize("ragged", [False, True])
def test_unpaged_keys_and_a_batch_axis(target, ragged):
    q, k, v = make_qkv(target, (2, 1), (2, 200), (6, 2))
    k[1, 77:] = v[1, 77:] = math.nan
    options = {"seqused_k": int32([200, 77], q)}
    if ragged:
        k, v, options["cu_seqlens_k"] = k.flatten(0, 1), v.flatten(0, 1), offsets([200] * 2, q)
    check(q, k, v, **options)


def test_window_and_left_padding_never_read_earlier_keys(target):
    starts = [70, 67, 60]
    qkv, options = make_batch(target, [2] * 3, [400, 100, 50], 16, (4, 1), unused=starts)
    check(*qkv, causal=True, seqstart_k=int32(starts, qkv[0]), **options)
    check(*qkv, window=(30, 0), seqstart_k=int32([0, 0, 50], qkv[0]), **options)


@pytest.mark.sms(11)
@pytest.mark.one_arch
@pytest.mark.parametrize(
    "keys", [[1500], pytest.param([700, 9, 1100], marks=pytest.mark.full)], ids=str
)
@pytest.mark.slow
def test_many_splits_are_merged_as_a_tree(target, monkeypatch, plans, keys):
    """At dim 512 a team has room for only a few partial results."""
    tune_decode(monkeypatch, target.arch, shortest_split=1)
    keys = [n * (8 if target.is_gpu else 1) for n in keys]
    qkv, options = make_batch(target, [1] * len(keys), keys, 64, (8, 1), (512, 512))
    check(*qkv, **options)
    params = plans[0].launches[0].params
    assert params.line.workers.count > params.radix.value


@pytest.mark.parametrize("batch", [33, 300])
def test_more_requests_than_a_warp_has_lanes(target, batch):
    """Most are padding rows, so that whole windows of the search have no work."""
    rng = random.Random(batch)
    keys = [rng.choice([1, 40, 130]) if i % 97 < 3 or i == 32 else 0 for i in range(batch)]
    queries = [int(n > 0 or i % 16 == 0) for i, n in enumerate(keys)]
    qkv, options = make_batch(target, queries, keys, 16, (2, 1))
    check(*qkv, **options)


def test_a_request_longer_than_the_shapes_suggest(target):
    """Twelve tokens in twelve requests look like one each."""
    queries, keys = [1, 9, 2, *[0] * 9], [30, 260, 2, *[7] * 9]
    qkv, options = make_batch(target, queries, keys, 16, (3, 1))
    check(*qkv, causal=True, **options)


def test_tokens_outside_all_requests_and_unused_ones_are_zero(target):
    (q, k, v), options = make_batch(target, [2, 2, 2, 2], [150, 20, 9, 9], 16, (4, 1))
    options |= {"cu_seqlens_q": int32([1, 3, 5, 5, 5], q), "seqused_q": int32([1, 2, 0, 0], q)}
    q[0] = q[2] = q[5:] = math.nan
    out, lse = check(q, k, v, causal=True, **options)
    assert out.any(-1).all(-1).tolist() == [False, True, False, True, True, False, False, False]
    assert (lse[5:] == -math.inf).all()


def test_output_in_place_of_the_queries(target):
    (q, k, v), options = make_batch(target, [1, 1], [900, 20], 16, (4, 1))
    apart = attention(q, k, v, **options)
    assert torch.equal(attention(q, k, v, out=q, **options), apart)


@pytest.mark.parametrize("byte", [0, 1])
def test_the_workspace_may_hold_anything_and_be_used_again(target, byte):
    qkv, options = make_batch(target, [1], [900], 16, (4, 1))
    workspace = attention_workspace(qkv[0], qkv[2], **options).fill_(byte)
    out, _ = check(*qkv, through=partial(attention, workspace=workspace), **options)
    assert (workspace != byte).any()
    assert torch.equal(attention(*qkv, workspace=workspace, **options), out)


@pytest.mark.one_arch
@pytest.mark.parametrize(
    ("name", "types"), some([("everything", TYPES[0])], NAMES, TYPES[:2]), ids=str
)
def test_variants(target, name, types):
    queries, keys = [2] * 3, [700, 0, 77]
    qkv, options = make_batch(target, queries, keys, 16, (4, 1))
    (q, k, v), case = cast(qkv, types), make_case(name, 4, qkv[0].device)
    result, sink = run(attention, case, q, k, v, sink=sinks(4, q), window=(599, 0), **options)
    rows = list(zip(options["page_table"].long(), keys, strict=True))
    own = ([x.double()[row].flatten(0, 1)[:n] for row, n in rows] for x in (k, v))
    exact = expected(case, q.split(queries), *own, 128**-0.5, left=599, sink=sink)
    assert_close(*result, *exact, *limits_of(q, k))


@pytest.mark.full
def test_rows_summed_in_segments(target, monkeypatch):
    """With segments of two key blocks, in place of thousands."""
    change_decode_configs(monkeypatch, segment_blocks=2)
    tune_decode(monkeypatch, target.arch, shortest_split=1 << 10)
    qkv, options = make_batch(target, [1, 1], [1500, 260], 16, (4, 1))
    check(*qkv, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("types", [TYPES[3], TYPES[1]], ids=str)
@pytest.mark.parametrize("shortest_split", [4, 1 << 20], ids=["split", "whole"])
def test_a_million_keys(target, monkeypatch, types, shortest_split):
    """Even weights on values of one sign show any bias in a long sum."""
    tune_decode(monkeypatch, target.arch, shortest_split=shortest_split)
    q, k, v = make_qkv(target, (1, 1), (1, 1 << 20), (8, 1))
    check(*cast((q, k / 32, torch.rand_like(v) + 1), types), seqused_k=int32([1_000_003], q))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_random_steps(target, monkeypatch, seed):
    rng = random.Random(seed)
    group, kv_heads = rng.choice([1, 4, 5, 7, 8]), rng.choice([1, 2, 3, 8])
    tokens, batch = rng.choice([1, 1, 2, 4]), rng.choice([1, 2, 13, 70, 400])
    keys = [int(2 ** rng.uniform(0, 15 - batch.bit_length() / 2)) for _ in range(batch)]
    heads, page = (group * kv_heads, kv_heads), rng.choice([1, 16, 64])
    qkv, options = make_batch(target, [tokens] * batch, keys, page, heads, seed=seed)
    qkv = cast(qkv, TYPES[seed % 3])
    tune_decode(monkeypatch, target.arch, hidden_chunk=1 << 20, many_tiles=1 << 10)
    options |= {"causal": True, "window": (rng.choice([None, 300]), None)}
    out, _ = check(*qkv, **options)
    assert all(torch.equal(attention(*qkv, **options), out) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_row_tiles(target, monkeypatch, seed):
    rng = random.Random(seed)
    choose_decode_tile(monkeypatch, 8 * (1 + seed % 4))
    tune_decode(monkeypatch, target.arch, hidden_chunk=1 << 20)
    group, kv_heads = rng.choice([3, 7, 8, 12, 40]), rng.choice([1, 2, 3])
    tokens, batch = rng.choice([3, 5, 8]), rng.choice([1, 2, 13, 70])
    keys = [int(2 ** rng.uniform(2, 15 - batch.bit_length() / 2)) for _ in range(batch)]
    heads = group * kv_heads, kv_heads
    qkv, options = make_batch(target, [tokens] * batch, keys, 16, heads, seed=seed)
    qkv = cast(qkv, TYPES[seed % 3])
    options |= {"causal": True, "window": (rng.choice([None, 300]), None)}
    out, _ = check(*qkv, **options)
    assert all(torch.equal(attention(*qkv, **options), out) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize("types", TYPES[:2], ids=str)
@pytest.mark.parametrize("keys", [[30_000], range(100, 6000, 300)], ids=["tree", "ragged"])
def test_a_thousand_runs_give_the_same_bits(target, types, keys):
    qkv, options = make_batch(target, [1] * len(keys), list(keys), 16, (8, 1))
    qkv = cast(qkv, types)
    assert_repeats(lambda: attention(*qkv, return_lse=True, **options))
