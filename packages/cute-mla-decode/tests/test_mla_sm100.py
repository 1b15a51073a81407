"""The paths of the Blackwell latent kernel that small inputs on three SMs would not reach."""

import math

import pytest
import torch

from cute_core.runtime.hook import hooked
from ptxsim.hook import SimulatedGpu
from support import formats, sparse
from support.attention import int32, offsets
from support.dlpack import mla_decode, sparse_mla
from support.latent import FP8, check, make_keys, make_paged
from support.overrides import change_config, shorten_segments
from support.target import Target
from support.variants import check_latent

FULL = pytest.mark.full


@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("heads", [24, pytest.param(100, marks=FULL)])
def test_rows_summed_in_segments(target, monkeypatch, heads):
    """With segments of two key blocks, in place of hundreds."""
    change_config(monkeypatch, "mla_decode", segment_blocks=2)
    inputs = make_paged(target, [900, 300, 0], 1, heads)
    check(*inputs, sink=torch.linspace(-3, 14, heads, device=target.torch_device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(FP8, marks=FULL)], ids=str)
def test_several_pairs_split_ragged_requests(request, dtype):
    gpu = SimulatedGpu("sm_100a", sm_count=6, seed=request.config.getoption("--schedule"))
    with hooked(gpu):
        q, *rest = make_paged(Target(gpu.device, is_gpu=False), [1300, 0, 70], (6,), 70, 16, dtype)
        sink = torch.linspace(-3, 14, 70)
        check(q, *rest, causal=True, sink=sink, cu_seqlens_q=offsets([3, 1, 1], q))
    assert any("cta_group::2" in form for form in gpu.reports[0].executed_forms)


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("dtype", [torch.float16, FP8], ids=str)
def test_a_pair_with_an_unpaged_cache_in_two_tensors(target, dtype):
    generator, device = torch.Generator().manual_seed(0), target.torch_device
    q, keys = torch.randn(3, 1, 72, 576, generator=generator), make_keys(600, generator)
    keys[390:] = math.nan
    q, keys = (tuple(p.to(device, dtype).contiguous() for p in x.split(512, -1)) for x in (q, keys))
    descales = {"q_descale": [0.3, 1.0, 1.7], "kv_descale": [0.6, 0.9, 0.5]}
    descales = {name: torch.tensor(values, device=device) for name, values in descales.items()}
    check(q, keys, cu_seqlens_k=offsets([1, 300, 84], q[0], start=5), out_scale=2, **descales)


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.sms(2)
@pytest.mark.parametrize("heads", [13, 125])
@pytest.mark.parametrize("name", ["v32", "256+64_e4m3", "512+64"])
def test_short_tiles_of_odd_and_even_length(target, name, heads):
    """Q takes turns with the blocks, so a loading group may get no block for several tiles."""
    lengths = [9, 64, 1, 0, 30, 50, 64, 7, 65, 20, 190, 128, 3, 129, 64, 2]
    call = formats.make_sparse_call(target, name, heads, tokens=len(lengths), k=190)
    formats.check(sparse_mla, **call, topk_length=int32(lengths, call["q"]))


def _one_key_for_each_head(target, size):
    """Head h scores far higher on one key than on the others. Those lie in every warp and block."""
    generator = torch.Generator().manual_seed(0)
    q, keys = torch.randn(1, 64, 576, generator=generator), make_keys(640, generator)
    q[0, :, 512:], keys[:, 512:] = size * torch.eye(64), 0
    keys[torch.randperm(640, generator=generator)[:64], 512:] = 32 * torch.eye(64)
    inputs = q.bfloat16(), sparse.pack(keys), torch.arange(640).int()[None]
    return [x.to(target.torch_device) for x in inputs]


@pytest.mark.slow
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("size", [12, 2**12])
def test_each_transposed_row_moves_its_own_maximum(target, size):
    """The warps decide together whether any row moves, but no row's bits depend on another's."""
    q, kv, indices = _one_key_for_each_head(target, size)
    together = sparse.check(q, kv, indices, batch_invariant=True)
    q[:, 1::2] = 0
    apart = sparse.check(q, kv, indices, batch_invariant=True)
    assert all(torch.equal(a[:, ::2], b[:, ::2]) for a, b in zip(together, apart, strict=True))


@pytest.mark.slow
@pytest.mark.arch("sm_100a")
def test_nan_stays_in_its_transposed_row_or_tile(target):
    """A CTA takes several tiles, so what a NaN leaves in its buffers must not reach the next."""
    q, kv, indices = sparse.make_sparse(target, (7,), 64, 200, packed=True, holes=0)
    q[0, 37, 5], kv[indices[1, 150], 300] = math.nan, 0x7F
    is_nan = sparse_mla(q, kv, indices, batch_invariant=True).isnan()
    expected = torch.zeros_like(is_nan)
    expected[0, 37] = expected[1] = True
    assert torch.equal(is_nan, expected)


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("descale", [-1.5, (0.25, -2.0)], ids=str)
def test_transposed_scores_with_descales(target, descale):
    call = formats.make_sparse_call(target, "512+64_e4m3", 45, torch.float16)
    numbers = torch.tensor(descale, device=target.torch_device)
    formats.check(sparse_mla, **call, kv_descale=numbers.unbind() if numbers.ndim else numbers)


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("heads", [1, 5, 21])
def test_the_causal_mask_of_transposed_scores(target, monkeypatch, heads):
    """The tokens' last keys lie on both sides of the edges of quads, warps and blocks."""
    change_config(monkeypatch, "mla_decode", segment_blocks=2)
    call = formats.make_dense_call(target, "v32", heads, lengths=(129, 2, 610, 37, 256))
    shape = 5, 64 // heads, heads, 576
    call["q"] = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(call["q"])
    descale = torch.tensor([1, 0.5, -0.25, -1, 2], device=target.torch_device)
    formats.check(mla_decode, **call, kv_descale=descale)


@FULL
@pytest.mark.arch("sm_100a")
def test_a_variant_over_dequantised_keys(target):
    check_latent(target, "everything", torch.bfloat16, 20, cache_dtype=FP8)


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.sms(2)
@pytest.mark.parametrize(
    ("name", "dtype", "page"),
    [
        ("512+64_e4m3", torch.bfloat16, 16),
        ("512+64_e4m3", torch.float16, 3),
        ("256+64_e4m3", torch.bfloat16, 3),
    ],
    ids=str,
)
def test_terms_in_many_tiles_and_segments(target, monkeypatch, name, dtype, page):
    """Q is prepared a tile ahead, with a scale for each row."""
    change_config(monkeypatch, "mla_decode", segment_blocks=2)
    lengths = 9, 64, 1, 0, 450, 30, 65, 2
    call = formats.make_dense_call(target, name, 8, dtype, page, lengths)
    call["q"][::2, :, ::3] *= 2.0**-12
    formats.check(mla_decode, **call, sink=torch.linspace(-3, 1, 8, device=target.torch_device))


@FULL
@pytest.mark.arch("sm_100a")
def test_terms_keep_every_bit_of_float16(target):
    """A key of one channel makes the LSE that channel of Q. The numbers are of all sizes."""
    device = target.torch_device
    numbers = torch.linspace(1, 0x77FF, 16 * 20).short().view(torch.float16)
    numbers = (numbers * (-1) ** torch.arange(len(numbers))).view(-1, 1, 16).to(device)
    q = numbers.new_zeros(*numbers.shape, 576)
    q[..., 530], q[..., 0] = numbers, 1  # so that small rows are not scaled
    cache = torch.zeros(len(q), 1, 576, device=device)
    cache[..., 530] = 1
    _, lse = mla_decode(q, cache.to(FP8), scale=1.0, return_lse=True)
    torch.testing.assert_close(lse, numbers.float(), rtol=2e-6, atol=2.0**-26)


@FULL
@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize("name", ["everything", "signed"])
def test_terms_with_variants(target, name):
    check_latent(target, name, torch.bfloat16, 5, cache_dtype=FP8)


@FULL
@pytest.mark.arch("sm_100a")
def test_terms_are_batch_invariant(target, monkeypatch):
    shorten_segments(monkeypatch)
    call = formats.make_dense_call(target, "512+64_e4m3", 11) | {"batch_invariant": True}
    together = formats.check(mla_decode, **call)
    call |= {"q": call["q"][:1, 1:], **{key: call[key][:1] for key in ("page_table", "seqlens")}}
    alone = formats.check(mla_decode, **call)
    assert all(torch.equal(a[0, 0], b[0, 1]) for a, b in zip(alone, together, strict=True))


@pytest.mark.slow
@pytest.mark.arch("sm_100a")
@pytest.mark.sms(2)
def test_a_sparse_pair_moves_no_more_shared_memory_than_flash_mla(target):
    """For 128 keys, its kernel for 128 heads moves 344 KiB in each CTA. Ours should move 320."""
    if target.is_gpu:
        pytest.skip("is about the simulator's counts")
    target.simulator.count_work = True
    for blocks in (2, 4):
        inputs = sparse.make_sparse(target, (1,), 128, 128 * blocks, holes=0)
        sparse.check(*inputs, batch_invariant=True)
    short, long = target.simulator.reports
    moved = (long.work - short.work).shared_bytes.total() / (2 * 2 * 1024)
    print(f"{moved:.0f} KiB for 128 keys")
    assert 320 <= moved < 1.05 * 320
