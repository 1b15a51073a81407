"""Which calls of `attention` have gradients, and the formula that autograd uses for them."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cute_core.attention.variants.binding import Bound
from cute_fmha_prefill.backward import AttentionBackward, check_variant, choose_config
from cute_fmha_prefill.forward import Attention

from .._runtime.describe import describe, dtype_name
from .._runtime.launching import gpu_of
from .._runtime.routes import is_traced, requiring_gradient
from .._runtime.variants import replaces_softmax
from .backward import BACKWARD
from .op import Arguments, Op, Results

_DIFFERENTIABLE = tuple(name for name, x in Attention.tensors.items() if x.differentiable)
#: A backward pass cannot follow a call that has one of these.
_FORWARD_ONLY = (
    "out",
    *(
        name
        for name, x in Attention.tensors.items()
        if x.role == "input" and name not in AttentionBackward.tensors
    ),
)


def _refuse(what: str, name: str) -> NoReturn:
    raise NotImplementedError(
        f"attention has no backward pass {what}, and {name} requires a gradient: "
        "use torch.no_grad(), or detach it"
    )


def _check(tensors: Arguments, variant: Bound) -> None:
    """Raises if the kernels cannot give the gradients that some of these tensors require."""
    for name, x in variant.named.items():
        if x.requires_grad:
            _refuse("for a variant's tensors", name)
    needy = [name for name, x in tensors.items() if getattr(x, "requires_grad", False)]
    for name in _FORWARD_ONLY:
        if tensors.get(name) is not None:
            _refuse(f"with {name}", needy[0])
    if any(
        isinstance(tensors[n], Tensor) and tensors[n].dtype.itemsize == 1 for n in ("q", "k", "v")
    ):
        _refuse("in FP8", needy[0])


class AttentionOp(Op):
    def needs_gradient(self, labelled: Arguments) -> bool:
        return requiring_gradient(self.name, labelled) is not None

    def call_with_gradient(self, tensors: Arguments, options: Arguments, variant: Bound) -> Results:
        """It saves an LSE with residuals, unless the variant replaces softmax."""
        _check(tensors, variant)
        q, v = tensors["q"], tensors["v"]
        if not (is_compiling() or is_traced(q)):  # fail now, and not in the backward pass
            describe(Attention(**tensors, **options, variant=variant))
            dims = q.shape[-1], v.shape[-1]
            choose_config(gpu_of(q).arch, dtype_name(q.dtype), *dims, variant.program)
        saves_lse = options["return_lse"] or not replaces_softmax(variant.program)
        saving = {**options, "return_lse": saves_lse, "paired_lse": saves_lse}
        results = self.through_op(tensors, saving, variant)
        if options["return_lse"]:
            return {"out": results["out"], "lse": results["lse"][..., 0].contiguous()}
        return results

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        tensors, ctx.options, variant = self.schema.unflatten(*inputs)
        _check(tensors, variant)
        check_variant(variant.program)
        results = dict(zip(self.schema.returns, output, strict=True))
        saved = tensors | results | variant.named
        ctx.names, ctx.variant = (
            list(saved),
            variant._replace(tensors=(None,) * len(variant.tensors)),
        )
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        if not ctx.options["return_lse"]:
            ctx.mark_non_differentiable(results["lse"])

    def backward(
        self, ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None
    ) -> tuple[Any, ...]:
        saved, options = dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.options
        variant = ctx.variant._replace(tensors=tuple(saved[name] for name in ctx.variant.named))
        if options["return_lse"] and options["paired_lse"]:
            grad_lse = None if grad_lse is None else grad_lse[..., 0]
        elif not replaces_softmax(variant.program):  # only if the op was called directly
            paired = options | {"batch_invariant": False, "return_lse": True, "paired_lse": True}
            saved["lse"] = self.through_op(saved | {"out": None}, paired, variant)["lse"]
        saved["grad_out"] = torch.zeros_like(saved["out"]) if grad_out is None else grad_out
        saved["grad_lse"] = grad_lse if options["return_lse"] else None
        gradients = BACKWARD.through_op(saved, options, variant)

        def gradient(name: str, needed: Any) -> Any:
            if type(needed) is list:  # a list of tensors wants a list; so does an empty list
                return [None] * len(needed)
            is_wanted = needed and name in _DIFFERENTIABLE
            return gradients[f"grad_{name}"].to(saved[name].dtype) if is_wanted else None

        return tuple(map(gradient, self.schema.names, ctx.needs_input_grad))
