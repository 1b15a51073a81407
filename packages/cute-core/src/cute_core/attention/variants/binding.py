"""Parts the `variant` argument into a program and its arguments.

`torch.compile` interprets this module, so it keeps to simple Python.
"""

from collections.abc import Callable
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

from ..numbers import DTYPES as SINK_DTYPES
from .builtin import Alibi, RelativeBias, Sigmoid, Sink, SoftCap
from .program import parse
from .trace_cache import cached_trace
from .tracing import HOOKS, Outline, hooks_of, trace
from .values import ELEMENTS, FLOAT, INT, dtype_of, is_tensor, kind_of
from .variant import Variant

_BUILT_IN = (Alibi, RelativeBias, Sigmoid, Sink, SoftCap)


class Bound(NamedTuple):
    """A program and its arguments. An empty program is plain attention."""

    program: str = ""
    floats: tuple[float, ...] = ()
    ints: tuple[int, ...] = ()
    tensors: tuple[Any, ...] = ()

    @property
    def without_tensors(self) -> tuple[Any, ...]:
        return self.program, self.floats, self.ints

    @property
    def named(self) -> dict[str, Any]:
        """Its tensors, by the names that launches and errors know them by."""
        return {f"the variant's tensor {i}": x for i, x in enumerate(self.tensors)}


PLAIN = Bound()


def slots_of(kind: type) -> list[str]:
    if "__slots__" not in vars(kind):
        return []
    return [name for name, x in vars(kind).items() if isinstance(x, MemberDescriptorType)]


def own_names(variant: Variant) -> list[str]:
    if not hasattr(variant, "__slots__"):
        return sorted(variant.__dict__)
    slots = (name for base in type(variant).__mro__ for name in slots_of(base))
    return sorted([*variant.__dict__, *(name for name in slots if hasattr(variant, name))])


@lru_cache(maxsize=256)
def _built_in_program(outline: Outline) -> str:
    return trace(outline)


def program_of(outline: Outline) -> str:
    """`trace`, kept. Only a user's hooks need guards."""
    return _built_in_program(outline) if is_built_in(outline) else cached_trace(outline)


def is_built_in(outline: Outline) -> bool:
    """Whether the program depends on nothing but the outline."""
    for _, (kind, *attributes) in outline[1:]:
        if kind not in _BUILT_IN or len(attributes) != 1:
            return False
        ((_, attribute),) = attributes
        if attribute[0] not in (FLOAT, "table"):
            return False
    return True


class _Collector:
    def __init__(self, names: Callable[[Variant], list[str]], heads: int | None) -> None:
        self.names, self.heads = names, heads
        self.numbers: dict[str, list[Any]] = {FLOAT: [], INT: []}
        self.tensors: list[Any] = []

    def outline(self, value: Any, name: str) -> Outline:
        items: list[tuple[Any, Any]]
        if isinstance(value, Variant):
            if self.heads is not None:
                value.check(self.heads)
            name, items = type(value).__name__, [(x, getattr(value, x)) for x in self.names(value)]
        elif type(value) in (tuple, list, dict):
            items = list(value.items() if type(value) is dict else enumerate(value))
        else:
            return self._table(value, name) if is_tensor(value) else self._single(value, name)
        return type(value), *[(key, self.outline(item, f"{name}.{key}")) for key, item in items]

    def _single(self, value: Any, name: str) -> Outline:
        if (kind := kind_of(value)) not in (FLOAT, INT):
            return "code", value
        if kind == INT and not -(1 << 31) <= value < 1 << 31:
            raise ValueError(f"{name} must fit a 32-bit integer or be an int64 tensor, got {value}")
        self.numbers[kind].append(float(value) if kind == FLOAT else int(value))
        return kind, len(self.numbers[kind]) - 1

    def _table(self, tensor: Any, name: str) -> Outline:
        if (dtype := dtype_of(tensor)) not in ELEMENTS:
            raise TypeError(f"{name} must be one of {', '.join(ELEMENTS)}, got {dtype}")
        self.tensors.append(tensor)
        return "table", len(self.tensors) - 1, dtype, len(tensor.shape)


def bind(
    variant: Any,
    heads: int | None,
    sink: Any = None,
    names: Callable[[Variant], list[str]] = own_names,
    tracer: Callable[[Outline], str] = program_of,
) -> tuple[Bound, Any]:
    """The `variant` argument as a kernel takes it, and the sink, unless that became part of it."""
    if variant is None:
        return PLAIN, sink
    if type(variant) is Bound:  # from a front end that traces score and mask hooks by itself
        return variant, sink
    variants = list(variant) if isinstance(variant, (tuple, list)) else [variant]
    hooks: list[str] = []
    for one in variants:
        if not isinstance(one, Variant):
            raise TypeError(f"variant must be a Variant or a list of them, got {one!r}")
        if not (own := hooks_of(one)):
            raise TypeError(f"{type(one).__name__} must override one of {', '.join(HOOKS)}")
        hooks += own
    if (weighers := hooks.count("weight")) > 1:
        raise ValueError(f"variant must have one weight hook at most, got {weighers}")
    if weighers and (sink is not None or "statistics" in hooks):
        name = "a statistics hook" if sink is None else "sink"
        weigher = next(x for x in variants if "weight" in hooks_of(x))
        raise ValueError(f"{name} needs softmax, and {type(weigher).__name__} replaces it")
    if sink is not None and ("statistics" in hooks or "output" in hooks):
        # Those hooks wait until a split row is merged, and must know if it had keys.
        if not is_tensor(sink) or (heads is not None and tuple(sink.shape) != (heads,)):
            got = tuple(sink.shape) if is_tensor(sink) else type(sink).__name__
            raise ValueError(f"sink must be a tensor of shape (heads,) = {(heads,)}, got {got}")
        if (dtype := dtype_of(sink)) not in SINK_DTYPES:
            raise TypeError(f"sink must be one of {', '.join(SINK_DTYPES)}, got {dtype}")
        variants, sink = [Sink(sink), *variants], None

    found = _Collector(names, heads)
    program = tracer(found.outline(variants, "variant"))
    arguments = tuple(found.numbers[FLOAT]), tuple(found.numbers[INT]), tuple(found.tensors)
    return Bound(program, *arguments) if program else PLAIN, sink


class _AnySink(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = (1,)

    def __dlpack__(self) -> None: ...


def programs_of(variant: Any) -> list[str]:
    """Those that calls with this variant can need, with or without a sink."""
    programs = [bind(variant, None)[0].program]
    if not parse(programs[0]).replaces_softmax:
        programs += [bind(variant, None, _AnySink(dtype))[0].program for dtype in SINK_DTYPES]
    return list(dict.fromkeys(programs))
