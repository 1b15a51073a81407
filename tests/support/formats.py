"""Latent caches in any format, which are NaN wherever no key was written."""

import torch

from cute_attention import reference
from cute_mla_decode import dense, sparse
from cute_mla_decode.cache_formats import CACHE_FORMATS

from .attention import FP8, FP8_LIMIT, FP8_LSE_LIMIT, assert_close


def kernels_of_other_formats(arch):
    """By name: the smallest and the largest tile, for a format of each kind of loader."""
    found = {}
    for rows in (dense.ROW_CLASSES[0], dense.ROW_CLASSES[-1]):
        for name in ("256+64", "512+64_e4m3", "v32"):
            spec = dense.kernel_spec(
                arch, "bfloat16", rows, False, cache_format=CACHE_FORMATS[name]
            )
            found[f"dense-{name}-{rows}"] = spec
        kinds = [("float8_e4m3fn", "512+64"), ("bfloat16", "512+0"), ("bfloat16", "v4", "v4")]
        kinds += [("bfloat16", "v41", "v41_fp4")] * (arch != "sm_90a")
        for dtype, *names in kinds:
            spec = sparse.kernel_spec(arch, dtype, rows, *map(CACHE_FORMATS.get, names))
            found[f"sparse-{dtype}-{'-'.join(names)}-{rows}"] = spec
    return found


def make_keys(count, channels, generator):
    """Their size rises and falls along the keys and along the channels, so every scale matters."""
    keys = torch.randn(count, channels, generator=generator)
    keys *= 2.0 ** -(torch.arange(channels) // 16 % 5)
    return keys * (3.3 + 3 * torch.cos(torch.arange(count) / 50))[:, None]


def make_cache(name, dtype, pages, page, slots, generator):
    """For a query of this `dtype`. Its keys are exact in 16 bits, and its pages are padded."""
    row = CACHE_FORMATS[name]
    is_bytes = row.is_quantised or dtype == FP8
    size = page * row.width * (1 if is_bytes else 2)
    pool = torch.full((pages, size + 16 + -size % 16), 0xFF, dtype=torch.uint8)
    cache = pool[:, :size].view(torch.uint8 if is_bytes else dtype).unflatten(1, (page, row.width))
    keys = make_keys(len(slots), row.key, generator)
    name += "_e4m3" * (dtype == FP8)
    rounds = row.scales == "float32"
    reference.append_mla_cache(cache, keys, slots, kv_format=name, power_of_two_scales=rounds)
    return cache


def _moved(x, device):
    """With its strides."""
    if not torch.is_tensor(x):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)


def make_dense_call(target, name, heads, dtype=torch.bfloat16, page=48, lengths=(330, 0, 75)):
    """The arguments of `mla_decode`, with two tokens a request."""
    generator = torch.Generator().manual_seed(0)
    width = -(-max(lengths) // page)
    table = torch.randperm(len(lengths) * width, generator=generator).view(-1, width) + 1
    slots = (table[..., None] * page + torch.arange(page)).flatten(1)
    slots = torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)])
    q = torch.randn(len(lengths), 2, heads, CACHE_FORMATS[name].key, generator=generator)
    call = {
        "q": q.to(dtype),
        "kv_cache": make_cache(name, dtype, table.numel() + 1, page, slots, generator),
        "page_table": table.int(),
        "seqlens": torch.tensor(lengths).int(),
        "kv_format": name,
        "causal": True,
    }
    return {key: _moved(x, target.torch_device) for key, x in call.items()}


def _make_list(name, dtype, tokens, k, page, generator):
    pages = -(-tokens * k // page) + 1
    slots = torch.randperm((pages - 1) * page, generator=generator)[: tokens * k] + page
    skipped = torch.rand(len(slots), generator=generator) < 0.1
    cache = make_cache(name, dtype, pages, page, slots[~skipped], generator)
    wrong = torch.tensor([-1, pages * page, -(2**31), 2**31 - 1])
    return cache, slots.where(~skipped, wrong[slots % 4]).int().view(tokens, k)


def make_sparse_call(target, name, heads, dtype=torch.bfloat16, extra=None, tokens=2, k=270):
    """The arguments of `sparse_mla`. `extra` is the format of a second cache."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(tokens, heads, CACHE_FORMATS[name].key, generator=generator)
    call = {"q": q.to(dtype), "kv_format": name}
    call["kv"], call["indices"] = _make_list(name, dtype, tokens, k, 64, generator)
    if extra:
        call["extra_kv"], call["extra_indices"] = _make_list(
            extra, dtype, tokens, 150, 2, generator
        )
    return {key: _moved(x, target.torch_device) for key, x in call.items()}


def _exact(x, is_quantised):
    if isinstance(x, tuple):
        return tuple(_exact(part, is_quantised) for part in x)
    if x.itemsize == 1 and is_quantised:
        return x
    return (x.view(FP8) if x.itemsize == 1 else x).double()


def check(function, q, kv_format=None, **call):
    """Hold either operation to the float64 reference."""
    call["return_lse"], is_sparse = True, "indices" in call
    call |= {"return_max_score": True} if is_sparse else {}
    cache = call.pop("kv" if is_sparse else "kv_cache")
    results = function(q, cache, kv_format=kv_format, **call)
    is_fp8 = (q[0] if isinstance(q, tuple) else q).dtype == FP8
    if "extra_kv" in call:
        call["extra_kv"] = _exact(call["extra_kv"], not is_fp8)
    factor = 1.0
    if is_fp8 and is_sparse:  # the reference has no descales for float64 rows
        factor = call.pop("kv_descale", factor)
        q = q.double() * call.pop("q_descale", 1.0) * factor
    exact = (reference.sparse_mla if is_sparse else reference.mla_decode)(
        _exact(q, False), _exact(cache, not is_fp8), kv_format=kv_format, **call
    )
    limits = (FP8_LIMIT, FP8_LSE_LIMIT) if is_fp8 else ()
    assert_close(*results[:2], exact[0] * factor, exact[1], *limits)
    if is_sparse:
        largest = results[2].double()
        torch.testing.assert_close(largest, exact[2], atol=1e-3, rtol=1e-3, equal_nan=True)
    return results
