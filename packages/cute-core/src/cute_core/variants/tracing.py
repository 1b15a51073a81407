"""Runs a variant's hooks on traced values.

That is done for every call, as nothing else notices all changes to the code that a hook can reach.
"""

import traceback
from pathlib import Path
from typing import Any, NamedTuple

from ..numbers import DTYPES as SINK_DTYPES
from .builtin import Alibi, RelativeBias, Sigmoid, Sink, SoftCap
from .program import parse
from .values import (
    BOOL,
    ELEMENTS,
    FLOAT,
    INT,
    Table,
    Tape,
    Traced,
    TraceError,
    dtype_of,
    is_tensor,
    kind_of,
    refuse,
)
from .variant import Variant

_ROW = ("request", "head", "query", "seqlen_q", "seqlen_k")
_PLACES: dict[str, tuple[str, ...]] = dict.fromkeys(("score", "mask", "weight"), (*_ROW, "key"))
_PLACES |= {"statistics": _ROW, "output": (*_ROW, "channel")}
_BUILT_IN = (Alibi, RelativeBias, Sigmoid, Sink, SoftCap)
_programs: dict[tuple[Any, ...], str] = {}  # of those, whose code does not change


class Bound(NamedTuple):
    """A program and its arguments. An empty program is plain attention."""

    program: str = ""
    floats: tuple[float, ...] = ()
    ints: tuple[int, ...] = ()
    tensors: tuple[Any, ...] = ()


PLAIN = Bound()


class _Place:
    """A hook's `at`."""

    def __init__(self, tape: Tape, hook: str) -> None:
        self._tape, self._hook = tape, hook

    def __getattr__(self, name: str) -> Traced:
        if name not in _PLACES[self._hook]:
            refuse(f"at.{name}", f"this hook has {', '.join(_PLACES[self._hook])}")
        return self._tape.write("input", INT, text=name)


class _Binder(Tape):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[str, list[Any]] = {FLOAT: [], INT: []}
        self.tensors: list[Any] = []

    def stand_in(self, value: Any, name: str) -> Any:
        """A copy whose numbers and tensors are arguments."""
        if isinstance(value, Variant):
            copy = object.__new__(type(value))
            for key, item in value.__dict__.items():
                object.__setattr__(copy, key, self.stand_in(item, f"{name}.{key}"))
            return copy
        if type(value) in (tuple, list):
            return type(value)([self.stand_in(item, name) for item in value])
        if type(value) is dict:
            return {key: self.stand_in(item, f"{name}[{key!r}]") for key, item in value.items()}
        if is_tensor(value):
            return self._table(value, name)
        if (kind := kind_of(value)) not in (FLOAT, INT):
            return value
        if kind == INT and not -(1 << 31) <= value < 1 << 31:
            raise ValueError(f"{name} must fit a 32-bit integer, got {value}")
        self.numbers[kind].append(float(value) if kind == FLOAT else int(value))
        return self.write("number", kind, text=len(self.numbers[kind]) - 1)

    def _table(self, tensor: Any, name: str) -> Table | Traced:
        if (dtype := dtype_of(tensor)) not in ELEMENTS:
            raise TypeError(f"{name} must be one of {', '.join(ELEMENTS)}, got {dtype}")
        if 0 in tensor.shape:
            raise ValueError(f"{name} must not be empty, got shape {tuple(tensor.shape)}")
        self.tensors.append(tensor)
        table = Table(self, len(self.tensors) - 1, dtype, len(tensor.shape))
        return table if table.ndim else table[()]

    def run(self, variant: Variant, hook: str, *value: Traced) -> Traced:
        try:
            result = getattr(variant, hook)(*value, _Place(self, hook))
            if result is None:
                refuse("a hook that returns None")
            if hook == "mask" and self.lift(result)._kind != BOOL:
                refuse("a mask that is not a bool", "compare it")
            return self.cast(result, BOOL if hook == "mask" else FLOAT)
        except TraceError as error:
            raise TraceError(f"{type(variant).__name__}.{hook}: {error}{_line(error)}") from error

    def program(self, variants: list[Variant]) -> str:
        results: dict[str, Traced] = {}
        for hook in _PLACES:
            for variant in _having(variants, hook):
                if hook == "mask":
                    seen = self.run(variant, hook)
                    results[hook] = results[hook] & seen if hook in results else seen
                else:
                    stage = "score" if hook == "weight" else hook
                    if stage not in results:
                        results[stage] = self.write("input", FLOAT, text=stage)
                    results[hook] = self.run(variant, hook, results[stage])
        for hook, result in results.items():
            self.write("result", result._kind, result, text=hook)
        return ";".join(self.lines) if results else ""


def _line(error: TraceError) -> str:
    """The user's own line, which names what our refusal cannot, such as `math.sin`."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x.line for x in frames if x.line and Path(x.filename).parent != Path(__file__).parent]
    return f"\n    {own[-1]}" if own else ""


def _having(variants: list[Variant], hook: str) -> list[Variant]:
    default = getattr(Variant, hook)
    return [x for x in variants if getattr(type(x), hook) is not default or hook in x.__dict__]


def bind(
    variant: Any, heads: int | None, sink: Any = None, *, remember: bool = True
) -> tuple[Bound, Any]:
    """The `variant` argument as a kernel takes it, and the sink, unless that became part of it."""
    if variant is None:
        return PLAIN, sink
    variants = list(variant) if isinstance(variant, (tuple, list)) else [variant]
    for one in variants:
        if not isinstance(one, Variant):
            raise TypeError(f"variant must be a Variant or a list of them, got {one!r}")
        if heads is not None:
            one.check(heads)
    weighers = _having(variants, "weight")
    if len(weighers) > 1:
        raise ValueError(f"variant must have one weight hook at most, got {len(weighers)}")
    if weighers and (sink is not None or _having(variants, "statistics")):
        name = "a statistics hook" if sink is None else "sink"
        raise ValueError(f"{name} needs softmax, and {type(weighers[0]).__name__} replaces it")
    if sink is not None and (_having(variants, "statistics") or _having(variants, "output")):
        # Those hooks wait until a split row is merged, and must know if it had keys.
        if not is_tensor(sink) or (heads is not None and tuple(sink.shape) != (heads,)):
            got = tuple(sink.shape) if is_tensor(sink) else type(sink).__name__
            raise ValueError(f"sink must be a tensor of shape (heads,) = {(heads,)}, got {got}")
        variants, sink = [Sink(sink), *variants], None

    tape = _Binder()
    copies = [tape.stand_in(one, type(one).__name__) for one in variants]
    if remember and all(type(one) in _BUILT_IN and len(one.__dict__) == 1 for one in variants):
        if (key := (*map(type, variants), *tape.lines)) not in _programs:
            _programs[key] = tape.program(copies)
        program = _programs[key]
    else:
        program = tape.program(copies)
    arguments = tuple(tape.numbers[FLOAT]), tuple(tape.numbers[INT]), tuple(tape.tensors)
    return Bound(program, *arguments) if program else PLAIN, sink


class _AnySink(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = (1,)

    def __dlpack__(self) -> None: ...


def programs_of(variant: Any) -> list[str]:
    """Those that calls with this variant can need, with or without a sink."""
    programs = [bind(variant, None)[0].program]
    if not parse(programs[0]).weighs:
        programs += [bind(variant, None, _AnySink(dtype))[0].program for dtype in SINK_DTYPES]
    return list(dict.fromkeys(programs))
