"""Holds `attention`'s gradients to those of float64 autograd through the reference."""

import math

import torch

import cute_attention
from cute_attention import reference

#: Relative L2 error. A row may have three times as much, of its own size or of the usual row's:
#: where one key has nearly all the weight, a query's exact gradient is nearly zero.
LIMITS = {torch.bfloat16: 1e-2, torch.float16: 2e-3}


def assert_gradient_close(name, gradient, exact, limit):
    assert gradient.shape == exact.shape, name
    assert gradient.isfinite().all(), name
    error, sizes = gradient.double() - exact, exact.norm(dim=-1)
    assert error.norm() <= limit * exact.norm(), f"{name}: {error.norm() / exact.norm():.1e}"
    usual = sizes[sizes > 0].square().mean().sqrt().nan_to_num()
    assert (error.norm(dim=-1) <= 3 * limit * sizes.maximum(usual)).all(), name


def upstream(q, v, through_lse=False):
    """Gradients of the output and, if wanted, of the LSE."""
    generator = torch.Generator().manual_seed(5)
    of_out = torch.randn(*q.shape[:-1], v.shape[-1], generator=generator).to(q)
    of_lse = 4 * torch.randn(q.shape[:-1], generator=generator).to(q.device)
    return [of_out, of_lse][: 1 + through_lse]


def gradients(function, inputs, given, **options):
    """By the names of the `inputs`."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    results = function(**leaves, return_lse=len(given) > 1, **options)
    results = results if len(given) > 1 else [results]
    given = [gradient.to(x.dtype) for gradient, x in zip(given, results, strict=True)]
    found = torch.autograd.grad(results, list(leaves.values()), given, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def check_gradients(q, k, v, given=None, sink=None, function=cute_attention.attention, **options):
    inputs = {"q": q, "k": k, "v": v} | ({} if sink is None else {"sink": sink})
    given = given or upstream(q, v)
    # PyTorch then fills what it allocates with NaN. That also orders the sums.
    ordered = torch.are_deterministic_algorithms_enabled()
    for x in () if ordered else (q, k, v):
        torch.full_like(x, math.nan)  # the allocator will hand these blocks out again
    found = gradients(function, inputs, given, **options)
    doubles = {name: x.double() for name, x in inputs.items()}
    for name, exact in gradients(reference.attention, doubles, given, **options).items():
        assert found[name].dtype == inputs[name].dtype
        assert_gradient_close(name, found[name], exact, LIMITS[q.dtype])
    return found
