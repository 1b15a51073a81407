"""Holds `attention`'s gradients to those of float64 autograd through the reference."""

import math
from functools import partial

import torch

from cute_attention import reference
from cute_core.attention.variants.binding import bind
from cute_core.attention.variants.program import parse
from cute_fmha_prefill import attention_backward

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
    if not results[0].requires_grad:  # the reference, if no query sees a key
        return {name: torch.zeros_like(x) for name, x in inputs.items()}
    given = [gradient.to(x.dtype) for gradient, x in zip(given, results, strict=True)]
    found = torch.autograd.grad(results, list(leaves.values()), given, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def run_kernels(q, k, v, given, sink=None, **options):
    """The backward kernels alone, after the reference, on outputs and a workspace full of NaN."""
    inputs = {"q": q, "k": k, "v": v} | ({} if sink is None else {"sink": sink.float()})
    has_lse = not parse(bind(options.get("variant"), None)[0].program).weighs
    results = reference.attention(q, k, v, sink=sink, return_lse=has_lse, **options)
    found = {name: x.new_full(x.shape, math.nan) for name, x in inputs.items()}
    tensors = dict(zip(("out", "lse"), results if has_lse else (results, None), strict=True))
    tensors |= dict(zip(("grad_out", "grad_lse"), given, strict=False))
    tensors |= {f"grad_{name}": x for name, x in found.items()}
    call = partial(attention_backward, q, k, v, sink=sink, **tensors, **options)
    call(workspace=q.new_full((call(workspace=None),), 0xFF, dtype=torch.uint8))
    return found


def check_gradients(q, k, v, given=None, sink=None, through=None, **options):
    """Of the kernels alone, or by autograd `through` a function like `attention`."""
    inputs = {"q": q, "k": k, "v": v} | ({} if sink is None else {"sink": sink})
    given = given or upstream(q, v)
    if through:
        found = gradients(through, inputs, given, **options)
    else:
        found = run_kernels(q, k, v, given, sink, **options)
    doubles = {name: x.float() if name == "sink" else x.double() for name, x in inputs.items()}
    for name, exact in gradients(reference.attention, doubles, given, **options).items():
        assert_gradient_close(name, found[name], exact, LIMITS[q.dtype])
    return found
