"""Keeps planned calls by signature.

All checking and planning depends on shapes, strides and options alone, so it is done once for each
such signature. A model's layers share one, and a repeated call only reads addresses.
"""

from collections.abc import Callable, Mapping
from operator import itemgetter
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

Tensors = Mapping[str, Any]

_MAX_PLANS = 1024
#: Planning says what is wrong.
_BAD_INPUT = AttributeError, KeyError, TypeError, ValueError, RuntimeError


class _Known(NamedTuple):
    runner: Runner
    matches: Callable[[Tensors], bool] = lambda tensors: False
    is_direct: bool = False  # such calls need neither autograd nor a tracer
    on_gpu: bool = False


def _guarded(runner: Runner, names: tuple[str, ...], tensors: Tensors) -> _Known:
    """With Dynamo's test of these tensors' signatures, which is quicker than Python's.

    It covers their types and dispatch keys, whether they require gradients, and the thread's modes
    and transforms too, so no wrapper passes for a plain tensor. It takes neither None nor the same
    tensor twice, and a nested tensor makes it abort the process.
    """
    if torch_internals.TensorGuards is None:
        return _Known(runner)
    own: list[Any] = []
    spellings, tests = {id(None): "None"}, []
    for name in dict.fromkeys((*names, *tensors)):
        x = tensors.get(name)
        read = f"tensors[{name!r}]" if name in tensors else f"tensors.get({name!r})"
        if id(x) in spellings:
            tests.append(f"{read} is {spellings[id(x)]}")
        else:
            spellings[id(x)] = f"x{len(own)}"
            tests.append(f"(x{len(own)} := {read}) is not None and not x{len(own)}.is_nested")
            own.append(x)
    guards = torch_internals.TensorGuards(
        *own,
        dynamic_dims_sizes=[list(x.shape) for x in own],
        dynamic_dims_strides=[list(x.stride()) for x in own],
    )
    tests.append(f"check({', '.join(spellings[id(x)] for x in own)})")
    matches = unrolled("tensors", " and ".join(tests), check=guards.check)
    is_direct = all(is_plain(x) and not x.requires_grad for x in own)
    return _Known(runner, matches, is_direct, on_gpu=own[0].is_cuda)


class Plans:
    """Its methods take every option by name, and tensors that include the variant's."""

    def __init__(self, planner: Planner) -> None:
        self._planner, operation = planner, planner.operation
        self._names = tuple(name for name in operation.tensors if name != "counter")
        self._values: Any = itemgetter(*operation.options) if operation.options else len
        self._by_signature: dict[Any, _Known] = {}
        self._latest: dict[Any, _Known] = {}  # by options
        on_forget(self._clear)

    def _clear(self) -> None:
        self._by_signature.clear()
        self._latest.clear()

    def repeat(
        self, tensors: Tensors, options: Mapping[str, Any], variant: Bound
    ) -> dict[str, Tensor] | None:
        """`run`, if the call is like the last with its options and needs no op; else None."""
        key = self._values(options)
        try:
            if variant is not PLAIN:
                key = key, variant.program, variant.floats, variant.ints
            runner, matches, is_direct, on_gpu = self._latest[key]
            if not (is_direct and matches(tensors)) or in_forward_mode():
                return None
        except _BAD_INPUT:
            return None
        return runner(tensors) if on_gpu or runs_host_tensors() else None

    def run(
        self, tensors: Tensors, options: Mapping[str, Any], variant: Bound = PLAIN
    ) -> dict[str, Tensor]:
        return self._find(tensors, options, variant)(tensors)

    def _find(self, tensors: Tensors, options: Mapping[str, Any], variant: Bound) -> Runner:
        key, signature = self._values(options), None
        if variant is not PLAIN:
            key = key, variant.program, variant.floats, variant.ints
        try:
            if (known := self._latest.get(key)) and known.matches(tensors):
                return known.runner
            parts = [key]
            for name, x in tensors.items():  # flat, as nested tuples are slower
                if x is not None:
                    parts += name, x.shape, x.stride(), x.dtype, x.device
            known = self._by_signature.get(signature := tuple(parts))
            # The guards also test what plans ignore, like inference mode. They are made at a
            # signature's second use, as a growing cache gives many that have only one.
            if known and not known.matches(tensors):
                is_usable = not any(map(wrapper_name, tensors.values()))  # else planning names it
                known = _guarded(known.runner, self._names, tensors) if is_usable else None
            if known:
                self._by_signature[signature] = self._latest[key] = known
                return known.runner
        except _BAD_INPUT:
            signature = None
        runner = make_runner(self._planner, tensors, options, variant)
        if len(self._by_signature) >= _MAX_PLANS:
            self._clear()
        if signature is not None:
            self._by_signature[signature] = _Known(runner)
        return runner
