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
from cute_core.runtime.unrolled import tuple_of, unrolled
from cute_core.runtime.wrappers import wrapper_name

from . import torch_internals
from .launching import Runner, runner_maker
from .routes import is_plain
from .torch_internals import in_forward_mode

Tensors = tuple[Any, ...]

_MAX_PLANS = 1024
_BAD_INPUT = AttributeError, TypeError, ValueError, RuntimeError


class _Known(NamedTuple):
    runner: Runner
    matches: Callable[..., bool] = lambda *tensors: False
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
            tests.append(f"x{i} is {spellings[id(x)]}")
        else:
            tests.append(f"x{i} is not None and not x{i}.is_nested")
            spellings[id(x)] = f"x{i}"
            own.append(x)
    guards = torch_internals.TensorGuards(
        *own,
        dynamic_dims_sizes=[list(x.shape) for x in own],
        dynamic_dims_strides=[list(x.stride()) for x in own],
    )
    tests.append(f"check({', '.join(spellings[id(x)] for x in own)})")
    is_direct = is_plain(own) and not any(x.requires_grad for x in own)
    parameters = ", ".join(f"x{i}" for i in range(len(tensors)))
    matches = unrolled(parameters, " and ".join(tests), check=guards.check)
    return _Known(runner, matches, is_direct, on_gpu=own[0].is_cuda)


def _signature(tensors: Tensors, options: Any) -> tuple[Any, tuple[int, ...]]:
    """All that a plan depends on but sizes and strides, and then those."""
    kind, sizes = [options], []
    for x in tensors:  # flat, as nested tuples are slower
        if x is None:
            kind.append(None)
        else:
            sizes += (shape := x.shape)
            sizes += x.stride()
            kind += len(shape), x.dtype, x.device
    return tuple(kind), tuple(sizes)


class Plans:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        tensors, options = (
            tuple_of(f"x[{name!r}]" for name in names)
            for names in (planner.operation.tensors, planner.operation.options)
        )
        self._as_tuples = unrolled("x", f"({tensors}, {options})")
        self._makers: dict[Any, Any] = {}  # by a signature less its sizes
        self._by_signature: dict[Any, _Known] = {}
        self._latest: dict[Any, _Known] = {}  # by options
        on_forget(self._clear)

    def repeat(self, tensors: Tensors, options: Any, variant: Bound) -> dict[str, Tensor] | None:
        """`run`, if the call is like the last with its options and needs no op; else None.

        It takes tuples in the declared order, which are quicker than dicts.
        """
        if variant is not PLAIN:
            tensors, options = tensors + variant.tensors, (options, variant.without_tensors)
        try:
            runner, matches, is_direct, on_gpu = self._latest[options]
            if not (is_direct and matches(*tensors)) or in_forward_mode():
                return None
        except (KeyError, *_BAD_INPUT):
            return None
        return runner(tensors) if on_gpu or runs_host_tensors() else None

    def run(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """`arguments` has every declared name, and the variant."""
        tensors, options = self._as_tuples(arguments)
        if (variant := arguments["variant"]) is not PLAIN:
            tensors, options = tensors + variant.tensors, (options, variant.without_tensors)
        return self._runner(tensors, options, arguments)(tensors)

    def _runner(self, tensors: Tensors, key: Any, arguments: Mapping[str, Any]) -> Runner:
        try:
            if (known := self._latest.get(key)) and known.matches(*tensors):
                return known.runner
            kind, sizes = signature = _signature(tensors, key)
            if (known := self._by_signature.get(signature)) and known.matches(*tensors):
                self._latest[key] = known
                return known.runner
            is_usable = not any(wrapper_name(x) for x in tensors if x is not None)
        except _BAD_INPUT:
            is_usable = False
        if not is_usable:  # planning says what is wrong
            return runner_maker(self._planner, arguments)(_signature(tensors, key)[1])
        if known:
            # The guards also test what plans ignore, like inference mode. They are made at a
            # signature's second use, as a growing cache gives many that have only one.
            self._latest[key] = self._by_signature[signature] = _guarded(known.runner, tensors)
            return known.runner
        if len(self._by_signature) >= _MAX_PLANS:
            self._clear()
        if kind not in self._makers:
            self._makers[kind] = runner_maker(self._planner, arguments)
        known = self._by_signature[signature] = _Known(self._makers[kind](sizes))
        return known.runner

    def _clear(self) -> None:
        for kept in (self._makers, self._by_signature, self._latest):
            kept.clear()
