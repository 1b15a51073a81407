"""Sparse attention inputs: chosen keys in a cache that is NaN everywhere else."""

import math

import torch

from cute_attention import reference

from . import dlpack
from .attention import FP8, FP8_CACHE_LIMIT, LSE_LIMIT, assert_close
from .latent import make_keys


def pack(keys):
    """(..., 576) as 656-byte records, with scales that are no powers of two and differ by group."""
    groups = keys[..., :512].float().unflatten(-1, (4, 128))
    scales = groups.abs().amax(-1) / torch.tensor([448.0, 97.0, 311.0, 23.0], device=keys.device)
    codes = (groups / scales[..., None]).to(FP8).flatten(-2)
    fields = codes, scales, keys[..., 512:].bfloat16()
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=-1)


def unpack(records):
    """In float32."""
    fields = records.view(torch.uint8).split([512, 16, 128], dim=-1)
    dtypes = FP8, torch.float32, torch.bfloat16
    codes, scales, rotary = (
        x.contiguous().view(dtype).float() for x, dtype in zip(fields, dtypes, strict=True)
    )
    return torch.cat([codes * scales.repeat_interleave(128, dim=-1), rotary], dim=-1)


def store(keys, dtype, packed):
    return pack(keys) if packed else keys.to(dtype)


def make_sparse(target, tokens, heads, k, dtype=torch.bfloat16, packed=False, holes=0.1, seed=0):
    """q, kv and indices. `tokens` are q's leading axes; the keys' size ramps along each list."""
    generator, device = torch.Generator().manual_seed(seed), target.torch_device
    q = torch.randn(*tokens, heads, 576, generator=generator)
    count = math.prod(tokens) * k
    slots = torch.randperm(count + 8, generator=generator)[:count] + 1
    keys = torch.full((count + 9, 576), math.nan)
    keys[slots] = make_keys(count, generator)
    skipped = torch.rand(count, generator=generator) < holes
    keys[slots[skipped]] = math.nan
    wrong = torch.tensor([-1, len(keys), -(2**31), 2**31 - 1, -7])
    slots[skipped] = wrong[slots[skipped] % len(wrong)]
    indices = slots.int().view(*tokens, k)
    return q.to(device, dtype), store(keys, dtype, packed).to(device), indices.to(device)


def _exact(x):
    if isinstance(x, tuple):
        return tuple(map(_exact, x))
    return x if x.element_size() == 1 else x.double()


def assert_right(results, q, kv, indices, **options):
    out, lse, top = results
    wanted = {"return_lse": True, "return_max_score": True}
    exact = reference.sparse_mla(_exact(q), _exact(kv), indices, **wanted, **options)
    limit = None
    if not isinstance(kv, tuple) and kv.shape[-1] == 656:
        # The kernels round dequantised keys to 16 bits, and the scores are those keys'.
        rounded = unpack(kv).to(out.dtype).double()
        scores = reference.sparse_mla(_exact(q), rounded, indices, **wanted, **options)[1:]
        exact, limit = (exact[0], *scores), FP8_CACHE_LIMIT
    assert_close(out, lse, *exact[:2], limit, LSE_LIMIT)
    torch.testing.assert_close(top.double(), exact[2], **LSE_LIMIT)


def check(q, kv, indices, out=None, through=dlpack.sparse_mla, **options):
    """Run with NaN in the output and the workspace, and hold it to the float64 reference."""
    given = {} if out is None else {"out": out.fill_(math.nan)}
    results = through(q, kv, indices, return_lse=True, return_max_score=True, **given, **options)
    assert out is None or results[0] is out
    assert_right(results, q, kv, indices, **options)
    return results
