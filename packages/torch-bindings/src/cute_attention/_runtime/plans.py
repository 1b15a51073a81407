"""Keeps launch plans by signature.

All checking and planning depends on shapes, strides and options alone, so it is done once for each
such signature. A model's layers share one, and a repeated call only reads addresses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.runtime.launch import runs_host_tensors
from cute_core.runtime.unrolled import unrolled
from cute_core.runtime.wrappers import wrapper_name

from .routes import is_plain

#: Takes the call's tensors, followed by the variant's.
Plan = Callable[[tuple[Any, ...]], Any]
Check = Callable[[tuple[Any, ...]], bool]

_MAX_PLANS = 1024
_BAD_INPUT = (AttributeError, TypeError, ValueError, RuntimeError)  # planning says what is wrong


def _check_like(tensors: tuple[Any, ...]) -> Check:
    """Dynamo's test for these tensors' signatures, which is quicker than reading them in Python.

    It covers their types and dispatch keys, whether they require gradients, and the thread's modes
    and transforms too, so no wrapper passes for a plain tensor. It takes neither None nor the same
    tensor twice, and a nested tensor makes it abort the process.
    """
    own, spellings, tests = [], {id(None): "None"}, []
    for i, x in enumerate(tensors):
        if id(x) in spellings:
            tests.append(f"tensors[{i}] is {spellings[id(x)]}")
        else:
            tests.append(f"tensors[{i}] is not None and not tensors[{i}].is_nested")
            spellings[id(x)] = f"tensors[{i}]"
            own.append(x)
    sizes: Any = [list(x.shape) for x in own]
    strides: Any = [list(x.stride()) for x in own]
    guards = torch._C._dynamo.guards.TensorGuards(
        *own, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    tests.append(f"check({', '.join(spellings[id(x)] for x in own)})")
    return unrolled("tensors", " and ".join(tests), check=guards.check)


def _entry(plan: Plan, tensors: tuple[Any, ...]) -> tuple[Plan, Check, bool]:
    """The last item says whether calls like this one need neither autograd nor a tracer."""
    is_direct = all(x is None or (is_plain(x) and not x.requires_grad) for x in tensors)
    return plan, _check_like(tensors), is_direct


class Plans:
    def __init__(self, make: Callable[[tuple[Any, ...], tuple[Any, ...], Bound], Plan]) -> None:
        self._make = make
        # By signature; the latest to have been used with some options is also under those.
        self._known: dict[tuple[Any, ...], tuple[Plan, Check, bool]] = {}

    def repeat(
        self, tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound = PLAIN
    ) -> Any:
        """`run`, if the call is like the last with its options and needs no op; else None."""
        if variant is not PLAIN:
            tensors, options = tensors + variant.tensors, (options, *variant[:3])
        try:
            plan, matches, is_direct = self._known[options]
            if not (is_direct and matches(tensors) and forward_ad._current_level < 0):
                return None
        except (KeyError, *_BAD_INPUT):
            return None
        return plan(tensors) if tensors[0].is_cuda or runs_host_tensors() else None

    def run(
        self, tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound = PLAIN
    ) -> Any:
        return self._get(tensors, options, variant)(tensors + variant.tensors)

    def _get(self, tensors: tuple[Any, ...], options: tuple[Any, ...], variant: Bound) -> Plan:
        key: tuple[Any, ...] | None = None
        every, known = tensors + variant.tensors, self._known
        try:
            head = options if variant is PLAIN else (options, *variant[:3])
            if (entry := known.get(head)) and entry[1](every):
                return entry[0]
            parts: list[Any] = [head]
            for x in every:  # flat, as nested tuples are slower
                parts += (None,) if x is None else (x.shape, x.stride(), x.dtype, x.device)
            if entry := known.get(key := tuple(parts)):
                if not entry[1](every):  # it also tests what plans ignore, like inference mode
                    if any(map(wrapper_name, every)):
                        raise TypeError  # planning names it
                    entry = known[key] = _entry(entry[0], every)
                known[head] = entry
                return entry[0]
        except _BAD_INPUT:
            key = None
        plan = self._make(tensors, options, variant)
        if len(known) >= _MAX_PLANS:
            known.clear()
        if key is not None:
            known[key] = known[head] = _entry(plan, every)
        return plan
