"""The public `merge_states`, its registered ops and its launch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_core import UnsupportedDeviceError
from cute_core.attention.combine.params import CHANNELS, DTYPES
from cute_core.attention.combine.spec import plan_merge
from cute_core.attention.variants.binding import PLAIN
from cute_core.device.warp_layout import LIMITS
from cute_core.runtime import checks
from cute_core.runtime.checks import expect
from cute_core.runtime.launch import Call, Source, Step

from .._runtime.describe import infos_of
from .._runtime.launching import gpu_of, named, plan_of
from .._runtime.plans import Plan, Plans
from .._runtime.routes import needs_op, new_lse, refuse_gradients, register, runs_kernel
from .._runtime.states import as_list, check_states
from ..reference._merge import merge_stacks

_NAMES = ("outs", "lses", "outs", "lses", "out", "lse")
_MOST_ELEMENTS = 1 << 33


def merge_states(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Join attention results over disjoint keys into the result over them all.

    Args:
        outs: `(states, ..., dim)`, or a list of `(..., dim)`. bf16, fp16 or float32.
        lses: Their float32 LSE in natural logs, alike but without the last axis. Where one is
            infinite, the state has no keys, and its output may hold anything.
        return_lse: Also return the merged LSE.
        out: Written in place and returned; it may be one of the states. It has their dtype, or
            any of the three if that is float32.
    """
    stacks = as_list("outs", outs), as_list("lses", lses)
    every = [*stacks[0], *stacks[1], out]
    if needs_op(["outs"] * len(stacks[0]) + ["lses"] * len(stacks[1]) + ["out"], every):
        refuse_gradients("merge_states", ["an input"] * len(every), every)
        if out is None:
            result, lse = torch.ops.cute_attention.merge_states(*stacks)
        else:
            result, lse = out, torch.ops.cute_attention.merge_states_out(*stacks, out)
    else:
        result, lse = _run(*stacks, out)
    return (result, lse) if return_lse else result


def _run(outs: list[Tensor], lses: list[Tensor], out: Tensor | None) -> tuple[Tensor, Tensor]:
    if not outs or not runs_kernel("outs", outs[0]):
        return merge_stacks(outs, lses, out)
    every = [*outs, *lses, out]
    refuse_gradients("merge_states", ["an input"] * len(every), every)
    check_states(outs, lses, out)
    first = outs[0][0]
    result = first.new_empty(first.shape) if out is None else out
    lse, (*outer, dim) = new_lse(first, True), first.shape
    shape = lse.numel() // max(outer[-1], 1) if outer else 1, outer[-1] if outer else 1
    merged = result.reshape(1, *shape, dim)
    pairs = zip(_first_and_rest(outs, (*shape, dim)), _first_and_rest(lses, shape), strict=True)
    tensors = (*(x for pair in pairs for x in pair), merged, lse.view(1, *shape))
    _plans.run(tensors, ())
    if merged.data_ptr() != result.data_ptr():  # its axes could not be joined
        result.copy_(merged.view(result.shape))
    torch.autograd.graph.increment_version(result)
    return result, lse


def _first_and_rest(stacks: list[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
    """The kernel takes two stacks, so only a list of three or more is copied."""
    if len(stacks) == 1:
        stacks = [stacks[0][:1], stacks[0][1:]]
    rest = stacks[1] if len(stacks) == 2 else torch.cat(stacks[1:])
    return [x.reshape(len(x), *shape) for x in (stacks[0], rest)]


def _make_plan(tensors: tuple[Any, ...], *_: object) -> Plan:
    infos: Any = tuple(infos_of(_NAMES, tensors, _NAMES))
    (first, lse, _, other_lse, out, _), device = infos, gpu_of(tensors[0])
    if device.arch not in LIMITS:
        raise UnsupportedDeviceError(f"merge_states has no kernel for {device.arch}")
    expect(first.dtype in DTYPES, "outs", f"be one of {DTYPES}", first.dtype, TypeError)
    allowed = DTYPES if first.dtype == "float32" else (first.dtype,)
    expect(out.dtype in allowed, "out", f"be one of {allowed}", out.dtype, TypeError)
    for x in (lse, other_lse):
        expect(x.dtype == "float32", "lses", "be float32", x.dtype, TypeError)
    dim, size = first.shape[-1], tensors[0].numel()
    expect(dim > 0 and dim % CHANNELS == 0, "outs", f"be a multiple of {CHANNELS} wide", dim)
    expect(size <= _MOST_ELEMENTS, "outs", f"have at most {_MOST_ELEMENTS} elements a state", size)
    for name, info in zip(_NAMES[::2], infos[::2], strict=True):
        checks.check_strides(name, info)
    names = "outs", "lses", "outs[1]", "lses[1]", "out", "lse"
    step = Step(plan_merge(device, infos), [Source(name) for name in (*names, "jobs")])
    return plan_of(Call(device, [step], names[::2]), named(names, tensors, PLAIN), {})


_plans = Plans(_make_plan)


def _fake(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    first = outs[0][0]
    return first.new_empty(first.shape), new_lse(first, True)


_STATES = "Tensor[] outs, Tensor[] lses"
register("merge_states", f"({_STATES}) -> (Tensor, Tensor)", partial(_run, out=None), _fake)
register(
    "merge_states_out",
    f"({_STATES}, Tensor(a!) out) -> Tensor",
    lambda *arguments: _run(*arguments)[1],
    lambda outs, lses, out: _fake(outs, lses)[1],
)
