import pytest
import torch

from support.indexer import FP8, padded, rare
from triton_paged_metadata import append_indexer_cache, append_mla_cache, reference
from triton_paged_metadata._cache_formats import CACHE_FORMATS, CacheFormat

SLOTS = [5, -1, 63, 0, 64, 17, -(2**31), 2**31 - 1, 16, 40]  # of 64
KINDS = [
    (torch.bfloat16, torch.int64, False),
    (torch.float16, torch.int32, True),
    (torch.float32, torch.int64, True),
]


def tokens(width, dtype, device):
    x = torch.randn(len(SLOTS), width) * torch.logspace(-3, 3, len(SLOTS))[:, None]
    x[0], x[1], x[2, 0] = 0, torch.nan, 448 * 4
    return padded(x.to(device, dtype), 3)


def noise(*shape, device):
    return torch.randint(0, 120, shape, dtype=torch.uint8, device=device)


def check(function, cache, *arguments, **options):
    """The bits are the reference's, and nothing else of the cache changes."""
    wanted = cache.clone()
    getattr(reference, function.__name__)(wanted, *arguments, **options)
    assert not torch.equal(cache.view(torch.uint8), wanted.view(torch.uint8))
    function(cache, *arguments, **options)
    assert torch.equal(cache.view(torch.uint8), wanted.view(torch.uint8))


def check_quantised(values, scales, x, rounded):
    least = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    assert (scales >= 0.999999 * least).all() and (scales < (1.000001 + rounded) * least).all()
    assert not rounded or (scales.frexp().mantissa == 0.5).all()
    error = (values.view(FP8).float() * scales - x).abs()
    assert (error <= x.abs() / 16 + scales / 1024).all()


@pytest.mark.parametrize(("dtype", "slot_dtype", "rounded"), KINDS)
@pytest.mark.parametrize(("page", "dim"), [(16, 128), rare(64, 64), rare(1, 32)])
def test_indexer(device, dtype, slot_dtype, rounded, page, dim):
    cache = padded(noise(64 // page, page * (dim + 4), device=device)).unflatten(1, (page, 1, -1))
    k, slots = tokens(dim, dtype, device), torch.tensor(SLOTS, dtype=slot_dtype, device=device)
    check(append_indexer_cache, cache, k, slots, power_of_two_scales=rounded)
    keys, scales = (x.reshape(64, -1) for x in cache.flatten(1).split(page * dim, dim=1))
    kept = (slots >= 0) & (slots < 64)
    check_quantised(keys[slots[kept]], scales[slots[kept]].view(torch.float32), k[kept], rounded)


@pytest.mark.parametrize(("dtype", "slot_dtype", "rounded"), KINDS)
def test_packed_latent(device, dtype, slot_dtype, rounded):
    cache = padded(noise(4, 16 * 656, device=device)).unflatten(1, (16, 1, 656))
    kv, slots = tokens(576, dtype, device), torch.tensor(SLOTS, dtype=slot_dtype, device=device)
    check(append_mla_cache, cache, kv, slots, power_of_two_scales=rounded)
    kept = (slots >= 0) & (slots < 64)
    values, scales, rotary = cache.reshape(64, 656)[slots[kept]].split([512, 16, 128], dim=1)
    groups = values.unflatten(1, (4, 128)), scales.view(torch.float32)[..., None]
    check_quantised(*groups, kv[kept, :512].unflatten(1, (4, 128)), rounded)
    assert torch.equal(rotary.view(torch.bfloat16), kv[kept, 512:].bfloat16())


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64,), (4, 16), (64, 1)])
def test_latent_pairs_and_cache_shapes(device, dtype, shape):
    cache = padded(noise(*shape, 656 if dtype == FP8 else 1152, device=device)).view(dtype)
    kv, slots = tokens(576, torch.bfloat16, device), torch.tensor(SLOTS, device=device)
    pair = kv[:, :512].contiguous(), kv[:, None, 512:]
    check(append_mla_cache, cache, pair, slots.repeat_interleave(2)[::2])
    if dtype != FP8:
        assert torch.equal(cache.reshape(64, 576)[17], kv[5].to(dtype))


#: No model has these. A new row needs no change to the append.
NEW_ROWS = [
    CacheFormat("new_inline", 512, 64, "e4m3", coded=512, scales="ue8m0", scale_group=128),
    CacheFormat("new_apart", 512, 0, "e4m3", 384, "float32", scale_group=128, scales_apart=True),
    CacheFormat("new_fp4", 256, 64, "e2m1", coded=256, scales="e4m3", scale_group=16),
]


@pytest.mark.parametrize("row", [*CACHE_FORMATS.values(), *NEW_ROWS], ids=lambda row: row.name)
def test_every_latent_format(device, monkeypatch, row):
    name = row.name
    monkeypatch.setitem(CACHE_FORMATS, name, row)
    size = 16 * row.width * (1 if row.codes else 2)
    cache = padded(noise(4, size, device=device)).view(torch.uint8 if row.codes else torch.float16)
    kv = tokens(row.latent + row.rotary, torch.bfloat16, device)
    kv[3, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(2)  # e2m1's ties
    options = {"kv_format": name}
    if row.codes and not row.scales:
        options["kv_descale"] = torch.tensor(0.3, device=device)
    slots = torch.tensor(SLOTS, device=device)
    check(append_mla_cache, cache.unflatten(1, (16, -1)), kv, slots, **options)
    pair = (-kv).split([row.latent, row.rotary], dim=1)
    check(append_mla_cache, cache.unflatten(1, (16, 1, -1)), pair, slots, kv_format=name)


def test_slots_past_32_bit_offsets(device):
    pool = torch.empty(2**32 + 4096, dtype=torch.uint8, device=device)  # barely touched
    slots = torch.tensor([5, 2**32 + 1], device=device)
    for function, row, width in ((append_indexer_cache, 132, 128), (append_mla_cache, 656, 576)):
        cache = pool.as_strided((3, 2, row), (2**31, row, 1)).zero_()
        check(function, cache, torch.randn(2, width, device=device), slots)


def test_nan_stays_in_its_channel(device):
    cache, k = noise(1, 1, 132, device=device), torch.ones(1, 128, device=device)
    k[0, 3] = torch.nan
    append_indexer_cache(cache, k[:0], torch.zeros(0, device=device).int())
    append_indexer_cache(cache, k, torch.zeros(1, device=device).int())
    assert torch.allclose(cache[0, :, :128].view(FP8).float(), 448 * k, equal_nan=True)
