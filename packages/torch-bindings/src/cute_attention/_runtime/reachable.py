"""What a variant's hooks may read, judged by the names in their code."""

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from cute_core.attention.variants.tracing import HOOKS, Outline

#: Read without being named.
_IMPLIED = ("__call__", "__getattr__", "__getitem__", "_modules", "cell_contents")
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}


def reachable(outline: Outline) -> tuple[dict[int, Any], set[str]]:
    """Objects by their ids, and names of attributes and globals. It errs towards more."""
    names = {*HOOKS, *_IMPLIED}
    while True:  # a function's names may lead further from objects that were met before it
        count, pending = len(names), [outline]
        objects: dict[int, Any] = {}
        while pending:
            if id(x := pending.pop()) not in objects:
                objects[id(x)] = x
                pending += _referents(x, names)
        if len(names) == count:
            return objects, names


def _referents(x: Any, names: set[str]) -> Iterable[Any]:
    """A function adds to the `names`."""
    if isinstance(x, FunctionType):
        if (x.__module__ or "").partition(".")[0] in _LIBRARIES:
            return ()
        names |= (own := set(_mentioned(x.__code__)))
        found = [x.__globals__[name] for name in own & x.__globals__.keys()]
        module = sys.modules.get(x.__module__)  # which Dynamo takes an assigned global to be in
        return *found, module, x.__closure__, x.__defaults__, x.__kwdefaults__
    if isinstance(x, torch.Tensor):
        return ()
    attributes = getattr(x, "__dict__", {})
    found = [attributes[name] for name in names & attributes.keys()]
    if isinstance(x, type):
        return *found, *x.__bases__
    if isinstance(x, ModuleType):
        return () if x.__name__.partition(".")[0] in _LIBRARIES else found
    # Items, slots, a cell's contents, a method's function and so on.
    hidden = {id(attributes), *map(id, attributes.values())}
    return *found, *(y for y in gc.get_referents(x) if id(y) not in hidden)


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _mentioned(inner)
        elif isinstance(inner, str):  # for `getattr`
            yield inner
