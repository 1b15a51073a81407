"""Inputs that make attention's features matter, and the accuracy that results are held to."""

import math
from itertools import accumulate

import torch

import cute_attention
from cute_attention import reference

#: Relative L2 error against float64. A single row may have three times as much.
LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3}
LSE_LIMIT = {"atol": 1e-3, "rtol": 1e-6}


def int32(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def offsets(lengths, like, start=0):
    return int32(list(accumulate(lengths, initial=start)), like)


def make_qkv(target, queries, keys, heads=(2, 1), dims=(128, 128), dtype=torch.bfloat16, seed=0):
    """`queries` and `keys` are the leading axes: (batch, tokens), or (tokens,) if ragged.

    The keys' size rises and falls along a request, so rescaling happens in either direction.
    """
    generator = torch.Generator().manual_seed(seed)
    q = torch.randn(*queries, heads[0], dims[0], generator=generator)
    k = torch.randn(*keys, heads[1], dims[0], generator=generator)
    v = torch.randn(*keys, heads[1], dims[1], generator=generator)
    k *= 2.2 + 2 * torch.cos(torch.arange(keys[-1]) / 90)[:, None, None]
    return [x.to(target.torch_device, dtype) for x in (q, k, v)]


def assert_close(out, lse, expected, expected_lse, limit=None, lse_limit=LSE_LIMIT):
    limit = limit or LIMITS[out.dtype]
    assert out.shape == expected.shape
    assert out.isfinite().all()
    error = out.double() - expected
    assert error.norm() <= limit * expected.norm()
    assert (error.norm(dim=-1) <= 3 * limit * expected.norm(dim=-1)).all()
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, **lse_limit)


def check(q, k, v, **options):
    """Run the kernel into an output full of NaN, and hold it to the float64 reference."""
    out = options.pop("out", None)
    out = q.new_empty((*q.shape[:-1], v.shape[-1])) if out is None else out
    # The allocator will hand this block out again for the LSE.
    q.new_full(q.shape[:-1], math.nan, dtype=torch.float32)
    result, lse = cute_attention.attention(
        q, k, v, out=out.fill_(math.nan), return_lse=True, **options
    )
    assert result is out
    exact = reference.attention(q.double(), k.double(), v.double(), return_lse=True, **options)
    assert_close(out, lse, *exact)
    return out, lse
