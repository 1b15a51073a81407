"""Keeps planned calls by signature.

All checking and planning depends on shapes, strides and options alone, so it is done once for each
such signature. A model's layers share one, and a repeated call only reads addresses.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from cute_core.attention.variants.binding import PLAIN, Bound
from cute_core.operation import Planner, on_forget
from cute_core.runtime.hook import runs_host_tensors
from cute_core.runtime.unrolled import dict_of, tuple_of, unrolled
from cute_core.runtime.wrappers import wrapper_name

from . import torch_internals
from .launching import Results, Runner, runner_maker
from .routes import is_plain
from .signatures import likeness_test, signature_of

#: Takes a call's tensors by name; absent ones may be left out.
Call = Callable[..., Results]

_MAX_PLANS = 1024
_BAD_INPUT = AttributeError, TypeError, ValueError, RuntimeError


class _Known(NamedTuple):
    runner: Runner
    matches: Callable[..., bool] = lambda variant, *tensors: False
    repeat: Call | None = None


def _key(options: tuple[Any, ...], variant: Bound) -> Hashable:
    return options, variant.without_tensors, len(variant.tensors)


class Plans:
    def __init__(self, planner: Planner, route: Callable[[Any], Any] | None = None) -> None:
        """`route` takes any call, as `run` does; only `repeater` needs it."""
        self._planner, self._route = planner, route
        self._tensors = tensors = planner.operation.tensors
        self._results = [name for name, x in tensors.items() if x.role == "result"]
        tuples = (
            tuple_of(f"x[{name!r}]" for name in names)
            for names in (tensors, planner.operation.options)
        )
        self._as_tuples = unrolled("x", tuple_of(tuples))
        self._makers: dict[Any, Any] = {}  # by a signature less its sizes
        self._by_signature: dict[Any, _Known] = {}
        self._latest: dict[Any, _Known] = {}  # by options
        on_forget(self._clear)

    def repeater(self, options: tuple[Any, ...], variant: Bound) -> Call | None:
        """The quickest way for a call like the last with these options, in the declared order.

        It hands any other call to `route`.
        """
        try:
            if variant is PLAIN:
                return self._latest[options].repeat
            repeat = self._latest[_key(options, variant)].repeat
        except (KeyError, *_BAD_INPUT):
            return None
        return repeat and partial(repeat, variant)

    def run(self, arguments: Mapping[str, Any]) -> Results:
        """`arguments` has every declared name, and the variant."""
        tensors, options = self._as_tuples(arguments)
        runner = self._runner(arguments, tensors, options)
        tensors += arguments["variant"].tensors
        results = {name: x for name in self._results if (x := arguments[name]) is not None}
        return runner([x.data_ptr() for x in tensors if x is not None], results)

    def _runner(self, arguments: Mapping[str, Any], own: tuple[Any, ...], options: Any) -> Runner:
        variant = arguments["variant"]
        tensors = own + variant.tensors
        key = options if variant is PLAIN else _key(options, variant)
        try:
            if (known := self._latest.get(key)) and known.matches(variant, *own):
                return known.runner
            kind, sizes = signature = signature_of(tensors, key)
            if (known := self._by_signature.get(signature)) and known.matches(variant, *own):
                self._latest[key] = known
                return known.runner
            is_usable = not any(wrapper_name(x) for x in tensors if x is not None)
        except _BAD_INPUT:
            is_usable = False
        if not is_usable:  # planning says what is wrong
            return runner_maker(self._planner, arguments)(signature_of(tensors, key)[1])
        if known:
            # The guards also test what plans ignore, like inference mode. They are made at a
            # signature's second use, as a growing cache gives many that have only one.
            if torch_internals.TensorGuards is not None:
                guarded = self._guarded(known.runner, arguments)
                self._latest[key] = self._by_signature[signature] = guarded
            return known.runner
        if len(self._by_signature) >= _MAX_PLANS:
            self._clear()
        if kind not in self._makers:
            self._makers[kind] = runner_maker(self._planner, arguments)
        known = self._by_signature[signature] = _Known(self._makers[kind](sizes))
        return known.runner

    def _guarded(self, runner: Runner, arguments: Mapping[str, Any]) -> _Known:
        """For tensors like these. Its `repeat` is one expression, such as

        runner([q.data_ptr(), ...], {"out": out}) if check(q, ...) else route({"q": q, ...})
        """
        tensors = {name: arguments[name] for name in self._tensors}
        tensors |= {f"variant.tensors[{i}]": x for i, x in enumerate(arguments["variant"].tensors)}
        given = {variable: x for variable, x in tensors.items() if x is not None}
        parameters = ", ".join(["variant=PLAIN", *(f"{name}=None" for name in self._tensors)])
        is_alike, scope = likeness_test(tensors)
        matches = unrolled(parameters, is_alike, PLAIN=PLAIN, **scope)
        if not is_plain(given.values()) or any(x.requires_grad for x in given.values()):
            return _Known(runner, matches)  # autograd or a tracer must see such calls

        is_alike += " and not (count_dispatch_modes() or in_forward_mode())"
        if not next(iter(given.values())).is_cuda:
            is_alike += " and runs_host_tensors()"
        addresses = ", ".join(f"{variable}.data_ptr()" for variable in given)
        results = dict_of(name for name in self._results if name in given)
        repeat = unrolled(
            parameters,
            f"runner([{addresses}], {results}) if {is_alike}"
            f" else route(options | {dict_of([*self._tensors, 'variant'])})",
            PLAIN=PLAIN,
            runner=runner,
            route=self._route,
            options={name: arguments[name] for name in self._planner.operation.options},
            count_dispatch_modes=torch_internals.count_dispatch_modes,
            in_forward_mode=torch_internals.in_forward_mode,
            runs_host_tensors=runs_host_tensors,
            **scope,
        )
        return _Known(runner, matches, repeat)

    def _clear(self) -> None:
        for kept in (self._makers, self._by_signature, self._latest):
            kept.clear()
