"""Binds the `variant` argument, also while `torch.compile` interprets the caller."""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch

from cute_core import Variant
from cute_core.variants.arguments import check_lse
from cute_core.variants.binding import Bound, bind, slots_of
from cute_core.variants.program import parse
from cute_core.variants.tracing import Outline, trace

F = TypeVar("F", bound=Callable[..., Any])


def _constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _program(outline: Outline) -> str:
    return trace(outline)


@_constant
def weighs(program: str) -> bool:
    return parse(program).weighs


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _mentioned(inner)
        elif isinstance(inner, str) and inner.isidentifier():
            yield inner


@_constant
def _possible_names(kind: type) -> str:
    names: set[str] = set()
    for base in kind.__mro__[:-1]:
        names.update(vars(base), getattr(base, "__annotations__", ()))
        for member in vars(base).values():
            if code := getattr(getattr(member, "fget", member), "__code__", None):
                names.update(_mentioned(code))
    return " ".join(sorted(names))


@_constant
def _slots(kind: type) -> str:
    return " ".join(name for base in kind.__mro__ for name in slots_of(base))


def _names(variant: Variant) -> list[str]:
    """The compiler cannot list an object's attributes, but can look for those its class names."""
    slots, possible = (find(type(variant)).split() for find in (_slots, _possible_names))
    names = [x for x in possible if x in variant.__dict__ or (x in slots and hasattr(variant, x))]
    if any(callable(getattr(variant, name)) for name in names):
        id(variant)  # which ties the graph to this object: nothing else guards a function's closure
    return names


def bind_variant(variant: Any, q: Any, sink: Any, return_lse: bool) -> tuple[Bound, Any]:
    """The traced variant, and the sink unless that became part of it."""
    heads = q.shape[-2] if isinstance(q, torch.Tensor) and q.dim() > 1 else None
    if torch.compiler.is_compiling():
        return bind(variant, heads, sink, _names, _program)
    bound, sink = bind(variant, heads, sink)
    check_lse(bound, return_lse)
    return bound, sink
