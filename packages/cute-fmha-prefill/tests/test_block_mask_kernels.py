"""The kernels under a block mask, against float64."""

import math
from dataclasses import replace

import pytest
import torch

from cute_attention import Alibi, BlockMask, Sigmoid, SoftCap, Variant, reference
from support import dlpack
from support.attention import (
    FP8,
    assert_close,
    assert_only_nan,
    check,
    descales,
    int32,
    make_batch,
    make_qkv,
    offsets,
)
from support.block_masks import Stripes, random_mask, random_states, spoil_block
from support.gradients import check_gradients, same_bits, spread_qkv

full, slow = pytest.mark.full, pytest.mark.slow


def test_hidden_blocks_are_never_loaded(target):
    q, k, v = make_qkv(target, (1, 150), (1, 600), heads=(2, 1))
    spoil_block(k, v)
    check(q, k, v, block_mask=random_mask(q, (1, 2, 2, 5)))


@full
@pytest.mark.parametrize("block_size", [(128, 128), (64, 64), (256, 128), (100, 192)], ids=str)
@pytest.mark.parametrize("heads", [(1, 1, 1), (4, 2, 1), (6, 2, 6), (4, 1, 2)], ids=str)
def test_block_sizes_and_heads(target, block_size, heads):
    q, k, v = make_qkv(target, (2, 270), (2, 500), heads[:2], dims=(64, 64))
    spoil_block(k, v, block_size[1])
    shape = 2, heads[2], -(-270 // block_size[0]), -(-500 // block_size[1])
    check(q, k, v, causal=True, block_mask=random_mask(q, shape, block_size))


@full
@pytest.mark.parametrize("block_keys", [64, 128])
@pytest.mark.parametrize("dims", [(96, 96), (192, 128), (256, 256), (512, 512)], ids=str)
def test_head_dims(target, dims, block_keys):
    q, k, v = make_qkv(target, (1, 140), (1, 400), (1, 1), dims)
    spoil_block(k, v, block_keys)
    check(q, k, v, block_mask=random_mask(q, (1, 1, 2, 400 // block_keys + 1), (128, block_keys)))


@full
@pytest.mark.parametrize("queries", [3, 140], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("dim", "block_keys", "fp8_query"),
    [(128, 128, True), (128, 64, True), (256, 128, True), (128, 128, False), (128, 64, False)],
)
def test_fp8(target, queries, dim, block_keys, fp8_query):
    q, k, v = make_qkv(target, (2, queries), (2, 400), (2, 1), (dim, dim))
    spoil_block(k, v, block_keys)
    mask = random_mask(q, (2, 1, 2, 400 // block_keys + 1), (128, block_keys))
    scales = descales(q, 2, 1)
    scales["k_descale"][0] *= -1
    check(q.to(FP8) if fp8_query else q, k.to(FP8), v.to(FP8), block_mask=mask, **scales)


def test_ragged_requests_with_margins(target):
    queries, keys = [130, 0, 20, 40], [300, 50, 0, 520]
    q, k, v = make_qkv(target, (sum(queries) + 9,), (sum(keys),), heads=(2, 1))
    lengths = {"cu_seqlens_q": offsets(queries, q, start=4), "cu_seqlens_k": offsets(keys, q)}
    lengths |= {"seqused_q": int32([129, 0, 20, 7], q), "seqstart_k": int32([0, 0, 0, 30], q)}
    sink = torch.tensor([2.0, 5.0], device=q.device)
    check(q, k, v, causal=True, sink=sink, block_mask=random_mask(q, (4, 2, 2, 4)), **lengths)


@pytest.mark.parametrize(
    ("page", "padding"), [(16, 0), pytest.param(16, 21, marks=full), pytest.param(5, 0, marks=full)]
)
def test_pages_of_hidden_blocks_are_not_followed(target, page, padding):
    (q, k, v), options = make_batch(target, [70, 1], [420, 300], page, heads=(2, 1))
    options["page_table"][:, -(-(128 + padding) // page) : (256 + padding) // page] = -1
    options |= {"seqstart_k": int32([padding] * 2, q)} if padding else {}
    check(q, k, v, causal=True, block_mask=random_mask(q, (2, 2, 1, 4)), **options)


class NoEleventhKey(Variant):
    def mask(self, at):
        return at.key % 11 != 0


VARIANTS = {
    "scores and a mask": lambda q: [SoftCap(5), Alibi(q.new_tensor([0.02, 0.01])), NoEleventhKey()],
    "weights": lambda q: Sigmoid(-3.0),
}


@full
@pytest.mark.parametrize("queries", [2, 140], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_applies_in_full_blocks_too(target, name, queries):
    q, k, v = spread_qkv(target, (1, queries), (1, 500), heads=(2, 1), dims=(64, 64))
    options = {"variant": VARIANTS[name](q), "block_mask": random_mask(q, (1, 1, 2, 4), seed=1)}
    check(q, k, v, return_lse=name != "weights", **options)
    check_gradients(q, k, v, **options)


class Lattice(Variant):
    """It has each form that is rewritten: quotients, remainders, and distances between them."""

    def __init__(self, reach):
        self.reach = reach

    def mask(self, at):
        query, key = at.query - (at.seqlen_k - at.seqlen_q), at.key
        near = (abs(query % 32 - key % 32) <= self.reach) & (query // 64 - key // 64 < self.reach)
        far = (key // 12 % 5 - query % 7 > self.reach - 9) | (abs(at.query - key) >= 3 * self.reach)
        return near ^ far ^ ((key - at.query) // 24 % 3 == 0) ^ (query // 4 % 2 == key // 2 % 4)


@slow
@pytest.mark.parametrize("queries", [[150, 70], pytest.param([2, 2], marks=full)], ids=str)
def test_a_predicate_that_divides_and_compares_positions(target, queries):
    keys = [333, 45]
    q, k, v = spread_qkv(target, (sum(queries),), (sum(keys),), heads=(1, 1), dims=(64, 64))
    options = {"cu_seqlens_q": offsets(queries, q), "cu_seqlens_k": offsets(keys, q)}
    options["seqstart_k"] = int32([21, 0], q)
    every = torch.ones(1, 1, 2, 3, dtype=torch.bool, device=q.device)
    for reach in 9, 2**31 - 1, -(2**31):
        mask = BlockMask.from_blocks(~every, every, predicate=Lattice(reach))
        check(q, k, v, block_mask=mask, **options)
        check_gradients(q, k, v, block_mask=mask, **options)


def test_lists_may_be_unordered_repeat_and_stray(target):
    q, k, v = make_qkv(target, (1, 150), (1, 600), heads=(2, 1))
    huge = 2**31 - 1
    partial = int32([[4, -1, 0, 4, 5, 2, 1], [huge, 3, -huge, 3, 0, 1 << 24, 2]], q)
    whole = int32([[2, 9, 2], [4, 1, 1]], q)
    ugly = BlockMask(
        indices=partial.T.contiguous().T.expand(1, 2, 2, 7),
        counts=int32([6, huge], q).expand(1, 2, 2),
        full_indices=whole.expand(1, 2, 2, 3),
        full_counts=int32([3, -4], q).expand(1, 2, 2),
        predicate=Stripes(),
    )
    states = int32([[1, 0, 2, 0, 1], [1, 0, 1, 1, 0]], q).expand(1, 2, 2, 5)
    tidy = BlockMask.from_blocks(states == 2, states == 1, predicate=Stripes())
    out, _ = check(q, k, v, block_mask=ugly)
    assert torch.equal(out, dlpack.attention(q, k, v, block_mask=tidy))


def test_a_request_longer_than_the_mask_is_nan(target):
    q, k, v = make_qkv(target, (170,), (500,), heads=(2, 1))
    good = {"cu_seqlens_q": int32([0, 20, 170], q), "cu_seqlens_k": int32([0, 200, 500], q)}
    good["block_mask"] = mask = random_mask(q, (2, 2, 2, 3))
    lists = {name: x[:, :, :1] for name, x in vars(mask).items() if isinstance(x, torch.Tensor)}
    bad = {"block_mask": replace(mask, **lists)}
    assert_only_nan("attention", (q, k, v), good, bad, rows=slice(20, None))


@slow
@pytest.mark.parametrize("scale", [1, 40], ids=["decode", "prefill"])
def test_requests_that_overlap_leave_the_others_right(target, scale):
    starts = [scale * x for x in (1, 7, 1, 7, 1, 7, 2, 9, 10)]
    q, k, v = make_qkv(target, (11 * scale,), (8, 300), heads=(2, 1))
    options = {"cu_seqlens_q": int32(starts, q), "block_mask": random_mask(q, (8, 2, 3, 3))}
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    options["cu_seqlens_k"] = offsets([300] * 8, q)
    if scale == 1:
        options["block_mask"] = random_mask(q, (8, 1, 7, 3), block_size=(1, 128))
    out = dlpack.attention(q, k, v, **options)
    exact = reference.attention(q.double(), k.double(), v.double(), **options)
    assert out.isfinite().all()
    for rows in (slice(scale), slice(7 * scale, None)):
        assert_close(out[rows], None, exact[rows], None)


def chosen_pages(like, queries, keys, heads, entries):
    """Each token's own page of 128, and others at random. Page 1 is never chosen."""
    own = torch.cat([torch.arange(k - n, k) // 128 for n, k in zip(queries, keys, strict=True)])
    generator = torch.Generator().manual_seed(3)
    pages = torch.randint(max(keys) // 128 + 1, (len(own), heads, entries), generator=generator)
    pages[..., 0] = own[:, None]
    return pages.where(pages != 1, -1).to(like.device)


@pytest.mark.sms(6)
@pytest.mark.parametrize(
    ("queries", "heads"),
    [
        ([1, 1, 1], (8, 2)),
        pytest.param([9, 1, 3], (8, 2), marks=slow),
        pytest.param([2, 1, 0], (40, 1), marks=full),  # too many rows for the decode kernel
    ],
    ids=str,
)
def test_pages_chosen_for_each_token_and_kv_head(target, queries, heads):
    keys = [1300, 90, 700]
    (q, k, v), options = make_batch(target, queries, keys, 128, heads, dims=(64, 64))
    hidden = options["page_table"][[0, 2], 1]
    k[hidden] = v[hidden] = math.nan
    mask = BlockMask.from_pages(chosen_pages(q, queries, keys, heads[1], entries=4), 128)
    check(q, k, v, causal=True, block_mask=mask, **options)


@slow
@pytest.mark.sms(5)
@pytest.mark.parametrize("queries", [1, pytest.param(7, marks=full)])
def test_a_decode_step_splits_its_list(target, queries):
    q, k, v = make_qkv(target, (1, queries), (1, 3000), heads=(4, 1), dims=(64, 64))
    spoil_block(k, v)
    check(q, k, v, causal=True, block_mask=random_mask(q, (1, 1, 1, 24)))


@full
def test_lists_longer_than_the_bitmap(target):
    keys = 64 * 4096 + 300
    q, k, v = make_qkv(target, (1, 1), (1, 600), heads=(4, 1), dims=(64, 64))
    table = (torch.arange(-(-keys // 100), device=q.device, dtype=torch.int32) % 6)[None]
    pages = int32([1366, 0, 1365, 7], q).view(1, 1, 1, 4)  # 1365 lies across the bitmap's end
    options = {"page_table": table, "seqused_k": int32([keys], q)}
    caches = (x.view(6, 100, 1, 64) for x in (k, v))
    check(q, *caches, block_mask=BlockMask.from_pages(pages, 192), **options)


@slow
def test_gradients(target):
    q, k, v = spread_qkv(target, (1, 200), (1, 500), heads=(2, 1), dims=(64, 64))
    spoil_block(k, v)
    found = check_gradients(q, k, v, block_mask=random_mask(q, (1, 2, 2, 4)))
    assert not found["k"][:, 128:256].any()


@slow
@pytest.mark.parametrize("mask_heads", [1, 3])
def test_without_query_heads_the_keys_gradients_are_zeros(target, mask_heads):
    q, k, v = spread_qkv(target, (1, 5), (1, 200), heads=(0, 2), dims=(64, 64))
    check_gradients(q, k, v, block_mask=random_mask(q, (1, mask_heads, 1, 2)))


@full
@pytest.mark.sms(4)
@pytest.mark.parametrize(
    "dims", [(96, 96), (128, 128), (192, 128), (256, 256), (512, 512)], ids=str
)
def test_gradients_at_every_head_dim(target, dims):
    q, k, v = spread_qkv(target, (1, 200), (1, 400), (2, 1), dims)
    spoil_block(k, v)
    mask = random_mask(q, (1, 1, 2, 4), seed=2)
    check_gradients(q, k, v, causal=True, deterministic=True, block_mask=mask)


@full
@pytest.mark.sms(4)
@pytest.mark.parametrize("block_size", [(128, 128), (256, 384)], ids=str)
def test_ragged_deterministic_gradients(target, block_size):
    queries, keys = [300, 0, 20, 140], [200, 50, 0, 820]
    q, k, v = spread_qkv(target, (sum(queries) + 9,), (sum(keys) + 5,), (4, 2), dims=(64, 64))
    options = {"cu_seqlens_q": offsets(queries, q, start=4), "cu_seqlens_k": offsets(keys, q)}
    options |= {"seqstart_k": int32([0, 0, 0, 30], q), "causal": True, "deterministic": True}
    options["block_mask"] = random_mask(q, (4, 2, 3, 7), block_size)
    assert same_bits(*(check_gradients(q, k, v, **options) for _ in range(2)))


@full
@pytest.mark.sms(4)
@pytest.mark.parametrize("seed", range(3))
def test_garbage_offsets_neither_fault_nor_hang(target, seed):
    q, k, v = spread_qkv(target, (260,), (300,), heads=(1, 1), dims=(64, 64))
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(-40, 340, (2, 6), generator=generator, dtype=torch.int32).to(q.device)
    starts[:, :4] = int32([0, 250, 3, 255], q)
    options = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "causal": bool(seed)}
    states = random_states(q, (5, 1, 2, 3), seed)
    mask = BlockMask.from_blocks(states == 2, states == 1, predicate=Stripes())
    leaf = q.clone().requires_grad_()
    dlpack.attention(leaf, k, v, block_mask=mask, deterministic=True, **options).sum().backward()
    pages = BlockMask.from_pages(torch.zeros(26, 1, 2, dtype=torch.int32, device=q.device), 64)
    dlpack.attention(q[:26], k, v, block_mask=pages, **options | {"cu_seqlens_q": starts[0] // 10})
    check(q[None], k[None], v[None], block_mask=random_mask(q, (1, 1, 3, 3)))
