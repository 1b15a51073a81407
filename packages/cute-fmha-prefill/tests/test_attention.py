"""The kernel against float64, feature by feature."""

import itertools
import random

import pytest
import torch

from support.attention import check, int32, make_qkv, offsets
from support.dlpack import attention
from support.overrides import change_config, choose_tiles, prefer_tile, split_keys

BF16, FP16 = torch.bfloat16, torch.float16
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window": (150, 40)},
    "causal-window": {"causal": True, "window": (70, None)},
}
DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]


def run_case(target, dims, dtype, ragged, mask, heads):
    if not ragged:
        q, k, v = make_qkv(target, (1, 400 // heads[0]), (1, 420), heads, dims, dtype)
        return check(q, k, v, **MASKS[mask])
    queries, keys = [1, 270 // heads[0], 0, 30], [390, 270, 7, 19]
    q, k, v = make_qkv(target, (sum(queries),), (sum(keys),), heads, dims, dtype)
    lengths = {"cu_seqlens_q": offsets(queries, q), "cu_seqlens_k": offsets(keys, q)}
    return check(q, k, v, **lengths, **MASKS[mask])


def name(value):
    if isinstance(value, bool):
        return "ragged" if value else "dense"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).split(".")[-1]


@pytest.mark.parametrize(
    ("dims", "dtype", "ragged", "mask", "heads"),
    [
        (dims, (BF16, FP16)[(i + j // 2) % 2], bool((i // 2 + j) % 2), mask, heads)
        for i, dims in enumerate(DIMS)
        for j, mask in enumerate(MASKS)
        for heads in [[(1, 1), (4, 1), (4, 2), (5, 1)][(i + j) % 4]]
        if (i + j) % 3 == 1  # `test_every_kernel` has the rest
    ],
    ids=name,
)
@pytest.mark.slow
def test_pairs_of_features(target, dims, dtype, ragged, mask, heads):
    run_case(target, dims, dtype, ragged, mask, heads)


@pytest.mark.full
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("ragged", [False, True], ids=name)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name)
@pytest.mark.parametrize("dims", [*itertools.product([64, 96, 128, 192, 256], repeat=2)], ids=name)
def test_every_kernel(target, dims, dtype, ragged, mask):
    run_case(target, dims, dtype, ragged, mask, (6, 2))


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("large", [False, True], ids=["short", "large"])
@pytest.mark.parametrize(
    ("dims", "dtype", "ragged", "mask"),
    [
        ((128, 128), BF16, False, "window"),
        ((128, 128), BF16, True, "causal"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in itertools.product(
                [(128, 128), (128, 64), (96, 128)], [FP16], [False, True], MASKS
            )
        ),
    ],
    ids=name,
)
def test_both_heights_of_tile(target, monkeypatch, large, dims, dtype, ragged, mask):
    choose_tiles(monkeypatch, large)
    run_case(target, dims, dtype, ragged, mask, (5, 1))


@pytest.mark.full
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("large", [False, True], ids=["256 rows", "512 rows"])
@pytest.mark.parametrize(
    ("dims", "ragged", "mask"),
    [((128, 128), False, "full"), ((192, 128), True, "causal")],
    ids=name,
)
def test_both_tiles_on_blackwell(target, monkeypatch, large, dims, ragged, mask):
    choose_tiles(monkeypatch, large)
    run_case(target, dims, BF16, ragged, mask, (5, 1))


@pytest.mark.parametrize(
    "dim",
    [
        pytest.param(dim, marks=() if dim in (8, 104) else pytest.mark.full)
        for dim in range(8, 257, 8)
    ],
)
def test_other_head_dims(target, dim):
    q, k, v = make_qkv(target, (1, 40), (1, 150), dims=(dim, dim))
    # Neither the channels beside an input nor those beside the output may be touched.
    wide = [torch.full_like(x, torch.nan).repeat(1, 1, 1, 2) for x in (q, k, v, q)]
    q, k, v, out = (w[..., :dim].copy_(x) for w, x in zip(wide, (q, k, v, q), strict=True))
    check(q, k, v, out=out, causal=True)
    assert wide[3][..., dim:].isnan().all()


@pytest.mark.parametrize(
    ("heads", "tokens"),
    [
        ((3, 3), 50),
        ((10, 2), 1),
        ((7, 1), 17),
        ((12, 1), 3),
        ((12, 1), 64),
        ((71, 1), 1),
        ((131, 1), 1),
    ],
    ids=name,
)
def test_head_groups(target, heads, tokens):
    if heads[0] > 128 and not target.is_gpu:
        heads = (130, 1)  # also more than a tile, but not a prime: two tiles, not 131
    check(*make_qkv(target, (1, tokens), (1, 140), heads), causal=True)


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (128, 128), (129, 127), (1, 600), (300, 20), (127, 385)]
)
def test_unequal_lengths(target, queries, keys):
    check(*make_qkv(target, (2, queries), (2, keys), heads=(1, 1)), causal=True)


@pytest.mark.parametrize(
    "window",
    [(0, 0), (None, 3), (127, 0), (128, None), (1, 128), (2**31 - 1, 2**70), [5, 6]],
    ids=str,
)
def test_windows(target, window):
    check(*make_qkv(target, (1, 200), (1, 330), heads=(1, 1)), window=window)


@pytest.mark.parametrize("scale", [0.01, 1, 30.0])
def test_scale(target, scale):
    q, k, v = make_qkv(target, (1, 64), (1, 400))
    check(q.round(), k.round(), v, scale=scale)  # whole numbers, so that the scores are exact


@pytest.mark.parametrize("ragged_keys", [False, True])
@pytest.mark.parametrize("ragged_queries", [False, True])
def test_used_lengths_win(target, ragged_queries, ragged_keys):
    q, k, v = make_qkv(target, (3, 70), (3, 200))
    options = {"seqused_q": int32([70, 5, 66], q), "seqused_k": int32([130, 200, 9], q)}
    if ragged_queries:
        q, options["cu_seqlens_q"] = q.flatten(0, 1), offsets([70] * 3, q)
    if ragged_keys:
        k, v, options["cu_seqlens_k"] = k.flatten(0, 1), v.flatten(0, 1), offsets([200] * 3, q)
    check(q, k, v, causal=True, **options)


def test_the_same_call_gives_the_same_bits(target):
    q, k, v = make_qkv(target, (2, 150), (2, 300))
    out, _ = check(q, k, v, causal=True)
    assert torch.equal(attention(q, k, v, causal=True), out)


def test_bits_of_a_request_do_not_depend_on_its_place_in_a_tile(target, monkeypatch):
    choose_tiles(monkeypatch, large=True)
    q, k, v = make_qkv(target, (100,), (500,), heads=(4, 1))
    lengths = {"cu_seqlens_q": offsets([45, 55], q), "cu_seqlens_k": offsets([110, 390], q)}
    together = attention(q, k, v, causal=True, **lengths)
    alone = attention(q[None, 45:], k[None, 110:], v[None, 110:], causal=True)
    assert torch.equal(together[45:], alone[0])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(48))
def test_random_batches_with_many_tiles_for_each_sm(target, seed):
    pick = random.Random(seed).choice
    dims, key_heads = DIMS[seed % len(DIMS)], pick([1, 2, 8])
    heads = (key_heads * pick([1, 4, 5, 7, 12]), key_heads)
    bounds = [None, 0, 100, 700]
    options = {"causal": pick([False, True]), "window": (pick(bounds), pick(bounds))}
    if seed // len(DIMS) % 2:
        keys = [pick([0, 1, 77, 128, 500, 1500]) for _ in range(pick([5, 40]))]
        queries = [pick([length, length // 3, 1, 200]) for length in keys]
        q, k, v = make_qkv(target, (sum(queries),), (sum(keys),), heads, dims, seed=seed)
        options |= {"cu_seqlens_q": offsets(queries, q), "cu_seqlens_k": offsets(keys, q)}
    else:
        shapes = (4, pick([700, 2048])), (4, pick([333, 2048, 3001]))
        q, k, v = make_qkv(target, *shapes, heads, dims, seed=seed)
    out, _ = check(q, k, v, **options)
    assert all(torch.equal(attention(q, k, v, **options), out) for _ in range(5))


@pytest.fixture(params=[(64, 64), (192, 128), (256, 256)], ids=name)
def layout(request, monkeypatch):
    """Head dims. On Blackwell: one CTA with two Q tiles, and pairs with two and with one each."""
    prefer_tile(monkeypatch, large=True)
    return request.param


def test_one_key_block_for_tile_after_tile(target, layout):
    """No tile's output may start from the accumulator that the tile before left."""
    check(*make_qkv(target, (5, 40), (5, 90), heads=(2, 2), dims=layout))


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (200, 33)}], ids=["causal", "window"]
)
def test_band_shifted_across_extra_blocks(target, layout, options):
    check(*make_qkv(target, (1, 530), (1, 530 + 191), heads=(1, 1), dims=layout), **options)


@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize(
    ("keys", "segment_keys", "items"),
    [
        (512, None, 3 + 7),
        (513, None, 5 + 9),
        (384, None, 2 + 5),
        pytest.param(512, 128, 4 + 8, marks=pytest.mark.full),
        pytest.param(512, 256, 3 + 7, marks=pytest.mark.full),
    ],
)
def test_the_first_q_tile_skips_a_hidden_block(target, monkeypatch, keys, segment_keys, items):
    """Unless that is a whole segment. Or all: with 384 keys, the first work tile has one block."""
    if target.is_gpu:
        pytest.skip("is about the simulator's counts")
    if segment_keys:
        change_config(monkeypatch, "attention", segment_keys=segment_keys)
    split_keys(monkeypatch, False)
    target.simulator.count_work = True
    check(*make_qkv(target, (1, 512), (1, keys), heads=(1, 1), dims=(64, 64)), causal=True)
    assert target.simulator.reports[0].work.tensor_flops.total() == items * 4 * 128 * 128 * 64


def test_empty_tiles_between_full_ones(target, layout):
    """Among them tiles with no keys, and tiles whose rows all fall to one CTA of a pair."""
    q, k, v = make_qkv(target, (4, 520), (4, 140), heads=(1, 1), dims=layout)
    lengths = {"seqused_q": int32([0, 3, 520, 260], q), "seqused_k": int32([140, 140, 0, 140], q)}
    check(q, k, v, causal=True, **lengths)


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (300, 0)}], ids=str)
def test_rows_summed_in_segments(target, monkeypatch, options):
    """With segments of two key blocks, in place of hundreds."""
    change_config(monkeypatch, "attention", segment_blocks=2)
    split_keys(monkeypatch, False)
    q, k, v = make_qkv(target, (2, 200), (2, 800), heads=(1, 1), dims=(64, 64))
    check(q, k, v, seqused_k=int32([800, 150], q), seqused_q=int32([195, 200], q), **options)
