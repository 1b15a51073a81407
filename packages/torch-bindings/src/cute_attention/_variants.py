"""Binds the `variant` argument, also while `torch.compile` interprets the caller."""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch

from cute_core import Variant
from cute_core.variants.arguments import check_lse
from cute_core.variants.binding import Bound, bind
from cute_core.variants.tracing import Outline, trace

F = TypeVar("F", bound=Callable[..., Any])


def _constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _program(outline: Outline) -> str:
    return trace(outline)


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _mentioned(inner) if isinstance(inner, CodeType) else ()


@_constant
def _possible_names(kind: type) -> str:
    names: set[str] = set()
    for base in kind.__mro__[:-1]:
        names.update(vars(base), getattr(base, "__annotations__", ()))
        for member in vars(base).values():
            if code := getattr(getattr(member, "fget", member), "__code__", None):
                names.update(_mentioned(code))
    return " ".join(sorted(names))


def _names(variant: Variant) -> list[str]:
    """The compiler cannot list an object's attributes, but can look for those its class names."""
    return [name for name in _possible_names(type(variant)).split() if name in variant.__dict__]


def bind_variant(variant: Any, q: Any, sink: Any, return_lse: bool) -> tuple[Bound, Any]:
    """The traced variant, and the sink unless that became part of it."""
    heads = q.shape[-2] if isinstance(q, torch.Tensor) and q.dim() > 1 else None
    if torch.compiler.is_compiling():
        return bind(variant, heads, sink, _names, _program)
    bound, sink = bind(variant, heads, sink)
    check_lse(bound, return_lse)
    return bound, sink
