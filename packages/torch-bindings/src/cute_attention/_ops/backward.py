"""`torch.ops.cute_attention.attention_backward`: allocates the gradients, and launches."""

from typing import Any

import torch
from torch import Tensor

from cute_core.attention.variants.binding import Bound
from cute_core.attention.variants.program import parse
from cute_core.runtime.checks import ALIGN_BYTES
from cute_fmha_prefill.backward.operation import REQUIRED, Problem, Tensors
from cute_fmha_prefill.backward.plan import prepare
from cute_fmha_prefill.forward import operation as forward

from .._runtime.describe import VARIANT_TENSOR, infos_of
from .._runtime.launching import gpu_of, named, plan_of
from .._runtime.plans import Plan, Plans
from .._runtime.routes import VARIANT_SCHEMA, from_op, register, runs_kernel
from ..reference._attention import attend

#: The op's tensors, of which all but the first five are optional.
INPUTS = tuple(x for x in Tensors._fields if x not in ("grad_q", "grad_k", "grad_v", "grad_sink"))


def _make_plan(tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound) -> Plan:
    own, names = len(tensors), (*Tensors._fields, *[VARIANT_TENSOR] * len(variant.tensors))
    infos = infos_of(names, tensors + variant.tensors, REQUIRED)
    causal, window, scale, deterministic, device = options
    forward.check_options(causal, window, scale, False)
    described = variant._replace(tensors=tuple(infos[own:]))
    problem = Problem(Tensors(*infos[:own]), causal, window, scale, deterministic, described)
    return plan_of(prepare(problem, device), named(Tensors._fields, tensors, variant), {})


_plans = Plans(_make_plan)


def _usable(x: Tensor) -> Tensor:
    """Autograd hands over any view, such as the expanded gradient of a sum."""
    steps = x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1])
    fits = x.stride(-1) == 1 and all(step and step % ALIGN_BYTES == 0 for step in steps)
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _new_gradients(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None) -> list[Tensor]:
    """That of an absent sink is empty."""
    exact = torch.float64 if q.dtype == torch.float64 else torch.float32
    of_sink = q.new_empty(0 if sink is None else sink.shape, dtype=exact)
    return [*(x.new_empty(x.shape) for x in (q, k, v)), of_sink]


def _launch(t: Tensors, options: tuple[Any, ...], variant: Bound) -> None:
    grad_sink = None if t.sink is None else t.grad_sink
    tensors = tuple(t._replace(grad_out=_usable(t.grad_out), grad_sink=grad_sink))
    _plans.run(tensors, (*options, gpu_of(t.q)), variant)


def _differentiate_reference(t: Tensors, options: tuple[Any, ...], variant: Bound) -> None:
    """For CPU tensors under a tracer. An op runs below autograd, so this turns that on again."""
    given = {name: x for name, x in t._asdict().items() if name in forward.OPTIONAL}
    names = [name for name in ("q", "k", "v", "sink") if getattr(t, name) is not None]
    leaves = {name: getattr(t, name).detach().requires_grad_() for name in names}
    (causal, window, scale, _), autograd = options, torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        out, lse = attend(forward.Tensors(**given | leaves), causal, window, scale, False, variant)
        pairs = (out, t.grad_out), (lse, t.grad_lse)
        if used := [(x, grad) for x, grad in pairs if grad is not None and x.requires_grad]:
            torch.autograd.backward(*zip(*used, strict=True))
    for name, leaf in leaves.items():
        target = getattr(t, f"grad_{name}")
        target.zero_() if leaf.grad is None else target.copy_(leaf.grad)


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    given = dict(zip(INPUTS, arguments, strict=False))
    causal, left, right, scale, deterministic, *parts = arguments[len(INPUTS) :]
    (q, k, v), variant = arguments[:3], from_op(*parts)
    grad_q, grad_k, grad_v, grad_sink = gradients = _new_gradients(q, k, v, given["sink"])
    t = Tensors(**given, grad_q=grad_q, grad_k=grad_k, grad_v=grad_v, grad_sink=grad_sink)
    if parse(variant.program).replaces_softmax:
        t = t._replace(lse=None, grad_lse=None)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    compute = _launch if runs_kernel("q", q) else _differentiate_reference
    compute(t, (causal, (left, right), scale, deterministic), variant)
    return tuple(gradients)


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(_new_gradients(q, k, v, rest[INPUTS.index("sink") - 3]))


_TENSORS = "".join(f"Tensor{'' if name in REQUIRED else '?'} {name}, " for name in INPUTS)
_OPTIONS = (
    "bool causal, SymInt? window_left, SymInt? window_right, float? scale, bool deterministic"
)
register(
    "attention_backward",
    f"({_TENSORS}{_OPTIONS}, {VARIANT_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
)
