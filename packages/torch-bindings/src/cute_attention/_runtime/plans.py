"""Keeps planned calls by signature.

All checking and planning depends on shapes, strides and options alone, so it is done once for each
such signature. A model's layers share one, and a repeated call only reads addresses.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.operation import Planner, on_forget
from cute_core.runtime.hook import runs_host_tensors
from cute_core.runtime.unrolled import unrolled
from cute_core.runtime.wrappers import wrapper_name

from . import torch_internals
from .launching import Runner, make_runner
from .routes import is_plain
from .torch_internals import in_forward_mode

Tensors = tuple[Any, ...]

_MAX_PLANS = 1024
_BAD_INPUT = AttributeError, TypeError, ValueError, RuntimeError  # planning says what is wrong


class _Known(NamedTuple):
    runner: Runner
    matches: Callable[[Tensors], bool] = lambda tensors: False
    is_direct: bool = False  # such calls need neither autograd nor a tracer
    on_gpu: bool = False


def _guarded(runner: Runner, tensors: Tensors) -> _Known:
    """With Dynamo's test of these tensors' signatures, which is quicker than Python's.

    It covers their types and dispatch keys, whether they require gradients, and the thread's modes
    and transforms too, so no wrapper passes for a plain tensor. It takes neither None nor the same
    tensor twice, and a nested tensor makes it abort the process.
    """
    if torch_internals.TensorGuards is None:
        return _Known(runner)
    own: list[Any] = []
    spellings, tests = {id(None): "None"}, []
    for i, x in enumerate(tensors):
        if id(x) in spellings:
            tests.append(f"x[{i}] is {spellings[id(x)]}")
        else:
            tests.append(f"x[{i}] is not None and not x[{i}].is_nested")
            spellings[id(x)] = f"x[{i}]"
            own.append(x)
    guards = torch_internals.TensorGuards(
        *own,
        dynamic_dims_sizes=[list(x.shape) for x in own],
        dynamic_dims_strides=[list(x.stride()) for x in own],
    )
    tests.append(f"check({', '.join(spellings[id(x)] for x in own)})")
    is_direct = is_plain(own) and not any(x.requires_grad for x in own)
    matches = unrolled("x", " and ".join(tests), check=guards.check)
    return _Known(runner, matches, is_direct, on_gpu=own[0].is_cuda)


class Plans:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._by_signature: dict[Any, _Known] = {}
        self._latest: dict[Any, _Known] = {}  # by options
        on_forget(self._by_signature.clear)
        on_forget(self._latest.clear)

    def repeat(self, tensors: Tensors, options: Any, variant: Bound) -> dict[str, Tensor] | None:
        """`run`, if the call is like the last with its options and needs no op; else None.

        It takes tuples in the declared order, which are quicker than dicts.
        """
        if variant is not PLAIN:
            tensors, options = tensors + variant.tensors, (options, variant.without_tensors)
        try:
            runner, matches, is_direct, on_gpu = self._latest[options]
            if not (is_direct and matches(tensors)) or in_forward_mode():
                return None
        except (KeyError, *_BAD_INPUT):
            return None
        return runner(tensors) if on_gpu or runs_host_tensors() else None

    def run(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], variant: Bound = PLAIN
    ) -> dict[str, Tensor]:
        operation = self._planner.operation
        every = (*map(tensors.get, operation.tensors), *variant.tensors)
        key: Any = tuple(map(options.__getitem__, operation.options))
        key = key if variant is PLAIN else (key, variant.without_tensors)
        try:
            signature, runner = self._find(every, key)
        except _BAD_INPUT:
            signature, runner = None, None
        if runner is None:
            named = dict(zip((*operation.tensors, *variant.named), every, strict=True))
            runner = make_runner(self._planner, named, options, variant)
            if len(self._by_signature) >= _MAX_PLANS:
                self._by_signature.clear()
                self._latest.clear()
            self._by_signature[signature] = _Known(runner)
        return runner(every)

    def _find(self, tensors: Tensors, options: Any) -> tuple[Any, Runner | None]:
        """The call's signature, and its runner if there is one."""
        if (known := self._latest.get(options)) and known.matches(tensors):
            return None, known.runner
        parts = [options]
        for x in tensors:  # flat, as nested tuples are slower
            parts += (None,) if x is None else (x.shape, x.stride(), x.dtype, x.device)
        if (known := self._by_signature.get(signature := tuple(parts))) is None:
            return signature, None
        # The guards also test what plans ignore, like inference mode. They are made at a
        # signature's second use, as a growing cache gives many that have only one.
        if not known.matches(tensors):
            if any(map(wrapper_name, tensors)):
                return None, None  # planning names it
            known = self._by_signature[signature] = _guarded(known.runner, tensors)
        self._latest[options] = known
        return signature, known.runner
