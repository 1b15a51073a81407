"""`sparse_mla`'s kernels against float64, with NaN in every slot that is not chosen."""

import math

import pytest
import torch

from support.attention import int32, offsets
from support.dlpack import sparse_mla
from support.latent import make_keys, paginate
from support.overrides import change_config
from support.sparse import check, make_sparse, store

BF16, FP16 = torch.bfloat16, torch.float16
full = pytest.mark.full
#: (heads, packed). The architectures share out the first four, which cover every way of loading.
USUAL = [(128, True), (16, True), (64, False), (16, False)]
OTHERS = [(32, False), (32, True), (64, True), (128, False)]
kernels = pytest.mark.parametrize(
    ("heads", "packed"), [*USUAL, *(pytest.param(*x, marks=full) for x in OTHERS)]
)


@kernels
def test_split_and_whole_tiles(target, heads, packed):
    """With 3 SMs, some tiles are whole and the rest are split."""
    check(*make_sparse(target, (2, 2), heads - 3, 300, packed=packed), scale=0.03, out_scale=-1.5)


@full
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("heads", [1, 17, 20, 33, 65, 150])
def test_any_heads_and_dtype(target, heads, packed, dtype):
    check(*make_sparse(target, (5,), heads, 450, dtype, packed))


@kernels
def test_the_mask_hits_the_right_columns(target, heads, packed):
    """Keys are unit vectors and all scores equal, so the output shows which columns counted.

    Each column is skipped in a pattern of its own: its number's bits, and their complement.
    """
    device = target.torch_device
    width = 128 if target.arch != "sm_90a" and (heads > 64 or packed) else 64
    columns = torch.arange(2 * width)
    bits = torch.arange(width.bit_length() - 1)[:, None]
    kept = ((columns % width) >> bits & 1) == columns // width
    keys = torch.cat([torch.full((1, 576), math.nan), torch.eye(2 * width, 576) + 2.0**-7])
    indices = (columns + 1).where(kept, -1).int().to(device)
    q = torch.zeros(len(kept), heads, 576, dtype=BF16, device=device)
    out, lse, _ = check(q, store(keys, BF16, packed).to(device), indices)
    assert ((out[..., : 2 * width] > 1.5 * 2.0**-7).cpu() == kept[:, None]).all()
    assert torch.allclose(lse, torch.full_like(lse, math.log(width)), atol=1e-3)


@pytest.mark.one_arch
@pytest.mark.parametrize("k", [0, 1, 63, 65])
def test_any_k(target, k):
    check(*make_sparse(target, (2,), 3, k, packed=True, holes=0))


@pytest.mark.one_arch
def test_a_repeat_counts_twice(target):
    q, kv, indices = make_sparse(target, (1,), 4, 70, packed=True, holes=0)
    once, twice = (check(q, kv, x)[1] for x in (indices, indices.repeat(1, 2)))
    assert torch.allclose(twice, once + math.log(2), atol=1e-4)


@pytest.mark.one_arch
def test_rows_without_a_valid_index_and_a_cache_without_slots(target):
    q, kv, indices = make_sparse(target, (3,), 5, 200, packed=True)
    indices[0], indices[2, 64:] = -1, len(kv)
    out, lse, top = check(q, kv, indices)
    assert (out[0] == 0).all() and (lse[0] == -math.inf).all() and (top[0] == -math.inf).all()
    assert (check(q[:1], kv[:0], indices[1:2])[0] == 0).all()


@pytest.mark.one_arch
@pytest.mark.parametrize("lengths", [[[1, 999], [-4, 130]], [64, 0]], ids=["tokens", "requests"])
def test_entries_past_topk_length_are_not_followed(target, lengths):
    q, kv, indices = make_sparse(target, (2, 2), 4, 200, packed=True)
    lengths = int32(lengths, q)
    unused = torch.arange(200, device=q.device) >= lengths.view(2, -1, 1)
    check(q, kv, indices.masked_fill(unused, 0), topk_length=lengths)  # slot 0 is NaN


def paged(target, lengths, leading, page, k=100):
    """Positions that are partly past a request's end, where its pages are NaN or -1."""
    generator, device = torch.Generator().manual_seed(0), target.torch_device
    cache, table = paginate([make_keys(max(n, 0), generator) for n in lengths], page, generator)
    q = torch.randn(*leading, 4, 576, generator=generator).to(device, BF16)
    indices = torch.randint(-2, max(lengths) + 9, (*leading, k), generator=generator)
    options = {"page_table": table.to(device), "seqlens": int32(lengths, q)}
    return (q, store(cache, BF16, True).to(device), indices.int().to(device)), options


@pytest.mark.one_arch
@pytest.mark.parametrize("page", [1, 48])
def test_positions_through_a_page_table(target, page):
    inputs, options = paged(target, [70, 2, -3], (3, 3), page, k=64)
    inputs[2][..., :3] = int32([[[69, 68, 67]], [[1, 0, 0]], [[0, 1, 2]]], inputs[0])
    masked = check(*inputs, causal=True, **options)[0]
    plain = sparse_mla(*inputs, **options)
    assert (masked[1, 0] == 0).all() and (masked[2] == 0).all()
    assert torch.equal(masked[:, -1], plain[:, -1]) and not torch.equal(masked[0, 1], plain[0, 1])


@pytest.mark.one_arch
def test_ragged_tokens_of_more_requests_than_a_warp_has_lanes(target):
    lengths, tokens = [(7 * i) % 5 for i in range(69)] + [40], [0] * 70
    tokens[1], tokens[34], tokens[69] = 2, 1, 3
    inputs, options = paged(target, lengths, (8,), 16, k=64)
    starts, sink = offsets(tokens, inputs[0], start=1), inputs[0].new_ones(4)
    out, lse, _ = check(*inputs, cu_seqlens_q=starts, causal=True, sink=sink, **options)
    assert (out[[0, 7]] == 0).all() and (lse[[0, 7]] == -math.inf).all()


@pytest.mark.one_arch
def test_tables_and_lengths_out_of_range_stay_in_bounds(target):
    (q, kv, indices), options = paged(target, [32, 32], (2, 1), 16)
    table, lengths = options["page_table"], int32([2**31 - 1, -(2**31)], q)
    table[0, 1] = len(kv)
    out = sparse_mla(q, kv, indices, page_table=table, seqlens=lengths)
    assert out[0].isnan().all() and (out[1] == 0).all()
    assert (check(q, kv, indices, page_table=table[:, :0], seqlens=lengths)[0] == 0).all()


@pytest.mark.one_arch
def test_sink_counts_once_however_keys_are_split(target):
    q, kv, indices = make_sparse(target, (1,), 8, 500, packed=True)
    sink = torch.linspace(-3, 14, 16, device=q.device).bfloat16()[::2]
    out = check(q, kv, indices, sink=sink)[0]
    assert out[0, -1].norm() < 0.9 * sparse_mla(q, kv, indices)[0, -1].norm()
    assert torch.equal(check(q, kv, indices[:, :0], sink=sink)[1][0], sink.float())


@pytest.mark.one_arch
def test_strided_tensors_are_used_in_place(target):
    """A page's stride exceeds its bytes, the latent query is head-major, the rest are slices."""
    q, kv, indices = make_sparse(target, (1, 2), 6, 70, packed=True)
    pool = kv.new_full((len(kv) // 7 + 1, 9, 1, 672), 255)
    pages = pool[:, 1:8, :, 16:]
    pages[torch.arange(len(kv)) // 7, torch.arange(len(kv)) % 7, 0] = kv
    indices[indices == len(kv)] = -1
    pair = q[..., :512].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3), q[..., 512:].clone()
    out, spread = q.new_empty(1, 2, 9, 528)[:, :, :6, 8:520], indices.repeat_interleave(3, -1)
    result = check(pair, pages.view(torch.float8_e4m3fn), spread[..., ::3], out=out)[0]
    assert torch.equal(result, sparse_mla(q, kv, indices))


@pytest.mark.arch("sm_90a")
def test_a_16_bit_cache_as_a_pair(target):
    q, kv, indices = make_sparse(target, (1,), 40, 70)
    check(q, (kv[:, None, :512].clone(), kv[:, None, 512:].clone()), indices)


@pytest.mark.one_arch
def test_all_scores_far_below_zero(target):
    q, keys = torch.zeros(1, 4, 576), make_keys(150, torch.Generator().manual_seed(0))
    q[..., 512], q[..., 513], keys[:, 512] = -256, 8, 128
    inputs = q.bfloat16(), store(keys, BF16, True), torch.arange(-9, 150).int()[None]
    _, lse, top = check(*(x.to(target.torch_device) for x in inputs))
    assert lse.max() < -1000 and (top <= lse).all()


@pytest.mark.one_arch
def test_scales_of_any_size(target):
    q, keys = torch.zeros(1, 4, 576), make_keys(64, torch.Generator().manual_seed(0))
    keys[:, :512] *= torch.tensor([1e-20, 1, 3e7, 1e20]).repeat_interleave(128)
    inputs = q.bfloat16(), store(keys, BF16, True), torch.arange(64).int()[None]
    out = check(*(x.to(target.torch_device) for x in inputs))[0]
    error = (out[0, 0].cpu().double() - keys[:, :512].double().mean(0)).view(4, 128)
    assert (error.norm(dim=1) < 0.1 * keys[:, :512].double().mean(0).view(4, 128).norm(dim=1)).all()


@pytest.mark.one_arch
def test_batch_invariance(target):
    """Alone, a token would be split; among two others it would not."""
    k = 330 if target.arch == "sm_90a" else 660  # six blocks
    q, kv, indices = make_sparse(target, (3,), 16, k, packed=True)
    alone = check(q[1:2], kv, indices[1:2], batch_invariant=True)
    moved = torch.cat([kv[-1:], kv]), torch.where(indices >= 0, indices + 1, indices)
    together = check(q, *moved, batch_invariant=True)
    assert all(torch.equal(a[0], b[1]) for a, b in zip(alone, together, strict=True))
    assert not torch.equal(sparse_mla(q[1:2], kv, indices[1:2]), alone[0])


@full
@pytest.mark.parametrize("tokens", [1, 3], ids=["split", "whole"])
def test_long_lists_are_summed_in_segments(target, monkeypatch, tokens):
    """With segments of two blocks, in place of a thousand."""
    change_config(monkeypatch, "sparse_mla", segment_blocks=2)
    inputs = make_sparse(target, (tokens,), 61, 1100 // tokens, packed=True)
    check(*inputs, sink=torch.linspace(0, 12, 61, device=target.torch_device), out_scale=0.5)


@pytest.mark.launches_nothing
@pytest.mark.one_arch
@pytest.mark.parametrize("shape", [(0, 1, 16), (2, 0, 16), (2, 0)], ids=str)
def test_nothing_to_do(target, shape):
    q, kv, indices = make_sparse(target, shape[:-1], shape[-1], 5, packed=True)
    out, lse = sparse_mla(q, kv, indices, return_lse=True)
    assert (out.shape, lse.shape) == ((*shape, 512), shape)
