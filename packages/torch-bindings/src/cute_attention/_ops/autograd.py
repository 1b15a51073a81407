"""Which calls of `attention` have gradients, and the formula that autograd uses for them."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from cute_core.attention.variants.binding import Bound
from cute_core.attention.variants.program import parse
from cute_fmha_prefill.backward.operation import check_variant
from cute_fmha_prefill.backward.plan import kernel_spec
from cute_fmha_prefill.forward.operation import OPTIONAL, Tensors

from .._runtime.describe import VARIANT_TENSOR, dtype_name
from .._runtime.launching import gpu_of
from .._runtime.routes import refuse_tangents
from .backward import INPUTS

_DIFFERENTIABLE = ("q", "k", "v", "sink")
#: The forward op's arguments that are tensors.
_TENSORS = ("q", "k", "v", *OPTIONAL)


def _refuse(what: str, name: str) -> None:
    raise NotImplementedError(
        f"attention has no backward pass {what}, and {name} requires a gradient: "
        "use torch.no_grad(), or detach it"
    )


def needs_gradient(tensors: tuple[Any, ...], variant: Bound) -> bool:
    """Raises if one is needed that the kernels cannot give. `tensors` are the first `Tensors`."""
    if forward_ad._current_level >= 0:
        refuse_tangents("attention", Tensors._fields, tensors)
        refuse_tangents("attention", [VARIANT_TENSOR] * len(variant.tensors), variant.tensors)
    if is_grad_enabled():
        for x in tensors + variant.tensors:
            if x is not None and getattr(x, "requires_grad", False):
                _check(Tensors(*tensors), variant)
                return True
    return False


def _check(t: Tensors, variant: Bound) -> None:
    names = [n for n in Tensors._fields if getattr(getattr(t, n), "requires_grad", False)]
    if any(x.requires_grad for x in variant.tensors):
        _refuse("for a variant's tensors", VARIANT_TENSOR)
    for name in ("out", "page_table", "q_descale", "k_descale", "v_descale"):
        if getattr(t, name) is not None:
            _refuse(f"with {name}", names[0])
    if any(isinstance(x, Tensor) and x.dtype.itemsize == 1 for x in t[:3]):
        _refuse("in FP8", names[0])


def check_kernel_exists(q: Tensor, v: Tensor, variant: Bound) -> None:
    """So that an eager call fails at once, and not in its backward pass."""
    kernel_spec(gpu_of(q).arch, dtype_name(q.dtype), q.shape[-1], v.shape[-1], variant.program)


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors = inputs[: len(_TENSORS)]
    *ctx.options, tables, ctx.has_lse, ctx.deterministic, ctx.paired = inputs[len(_TENSORS) :]
    variant = Bound(ctx.options[-3], tensors=tuple(tables))
    _check(Tensors(**dict(zip(_TENSORS, tensors, strict=True))), variant)
    check_variant(variant.program)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *tensors, *tables)
    if not ctx.has_lse:
        ctx.mark_non_differentiable(output[1])


def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *saved = ctx.saved_tensors
    *options, _batch_invariant, program, floats, ints = ctx.options
    tensors, variant = saved[: len(_TENSORS)], (program, floats, ints, saved[len(_TENSORS) :])
    if ctx.has_lse and ctx.paired:
        grad_lse = None if grad_lse is None else grad_lse[..., 0]
    elif not parse(program).replaces_softmax:  # only if the op was called directly
        forward = torch.ops.cute_attention.attention
        lse = forward(*tensors, *options, False, *variant, return_lse=True, paired_lse=True)[1]
    given = dict(zip(_TENSORS, tensors, strict=True)) | {"out": out, "lse": lse}
    given["grad_out"] = torch.zeros_like(out) if grad_out is None else grad_out
    given["grad_lse"] = grad_lse if ctx.has_lse else None
    results = torch.ops.cute_attention.attention_backward(
        *(given[name] for name in INPUTS), *options, ctx.deterministic, *variant
    )
    gradients = dict(zip(_DIFFERENTIABLE, results, strict=True))
    # A list of tensors wants a list in return; so does an empty list of numbers.
    returned: list[Any] = [
        [None] * len(x) if type(x) is list else None for x in ctx.needs_input_grad
    ]
    for i, name in enumerate(_TENSORS):
        if name in gradients and ctx.needs_input_grad[i]:
            returned[i] = gradients[name].to(given[name].dtype)
    return tuple(returned)
