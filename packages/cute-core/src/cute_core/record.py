"""Frozen records that mean the same on Python numbers and inside a traced kernel.

A field annotated `int`, `float`, `bool`, `Unsigned`, `Long` or `Address` is a run-time value: a
Python number on the host, a DSL value in a kernel. A `Static[...]` field is part of the code.
Records, tuples and None nest. Being frozen, a record is returned and rebound, never mutated: the
DSL silently loses a field that a helper changes inside a run-time loop.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar, get_args, get_type_hints

T = TypeVar("T")
R = TypeVar("R", bound="Record")

Static: TypeAlias = Annotated[T, "static"]
Unsigned: TypeAlias = Annotated[int, "u32"]
Long: TypeAlias = Annotated[int, "i64"]
#: A `Pointer` or `TensorMap` in a launch, a 64-bit address in a kernel; 0 stands for absent.
#: Code that runs on Python ints takes a list in place of the memory.
Address: TypeAlias = Annotated[Any, "i64"]

_KINDS: dict[Any, str] = {float: "f32", bool: "bool"} | {k: k for k in ("static", "u32", "i64")}


def _kind(annotation: Any) -> str | None:
    if annotation in _KINDS:
        return _KINDS[annotation]
    return next(filter(None, map(_kind, reversed(get_args(annotation)))), None)


@cache
def _runtime_fields(cls: Any) -> tuple[tuple[str, str], ...]:
    hints = get_type_hints(cls, include_extras=True)
    kinds = ((field.name, _kind(hints[field.name]) or "i32") for field in dataclasses.fields(cls))
    return tuple((name, kind) for name, kind in kinds if kind != "static")


def leaves(value: Any, kind: str = "i32") -> list[tuple[str, Any]]:
    """The run-time values in a record, in field order, each after the name of its type."""
    found: list[tuple[str, Any]] = []
    _collect(value, kind, found)
    return found


def _collect(value: Any, kind: str, found: list[tuple[str, Any]]) -> None:
    if isinstance(value, Record):
        for name, field_kind in _runtime_fields(value.__class__):  # type: ignore[arg-type]
            _collect(getattr(value, name), field_kind, found)
    elif type(value) is tuple:
        for item in value:
            _collect(item, kind, found)
    elif value is not None:
        found.append((kind, value))


def rebuild(template: T, values: Iterable[Any]) -> T:
    """A copy of `template` whose leaves are `values`."""
    return _fill(template, iter(values))


def _fill(value: Any, values: Iterator[Any]) -> Any:
    if isinstance(value, Record):
        fields = _runtime_fields(value.__class__)  # type: ignore[arg-type]
        return value.replace(**{name: _fill(getattr(value, name), values) for name, _ in fields})
    if type(value) is tuple:
        return tuple(_fill(item, values) for item in value)
    return None if value is None else next(values)


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Record:
    """Base class; every subclass is a frozen dataclass that can cross any DSL boundary."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    def replace(self: R, **changes: Any) -> R:
        """A copy with some fields changed. Unlike the constructor, it checks nothing."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def __extract_mlir_values__(self) -> list[Any]:
        from .ptx import TYPES

        return [TYPES[kind](value).ir_value() for kind, value in leaves(self)]

    def __extract_mlir_attributes__(self) -> list[Any]:
        from cutlass._mlir import ir

        return [ir.DictAttr.get({}) for _ in leaves(self)]

    def __new_from_mlir_values__(self: R, values: list[Any]) -> R:
        from .ptx import TYPES

        kinds = (kind for kind, _ in leaves(self))
        return rebuild(self, (TYPES[k](v) for k, v in zip(kinds, values, strict=True)))
