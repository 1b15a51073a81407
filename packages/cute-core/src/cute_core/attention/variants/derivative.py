"""Differentiates a program's score and weight hooks by the score, node by node."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from .program import parse
from .values import FLOAT, Tape, Traced, where

_LN_2 = math.log(2)

#: Given an operation's result and its arguments, its derivative by each of them.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1.0 / b, -y / b),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0)),),
    "pow": lambda y, a, b: (
        where(b == 0.0, 0.0, b * a ** (b - 1.0)),
        where(y == 0.0, 0.0, y * a.log()),
    ),
    "logaddexp": lambda y, a, b: ((a - y).exp(), (b - y).exp()),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * _LN_2,),
    "log": lambda y, x: (1.0 / x,),
    "log2": lambda y, x: (1 / _LN_2 / x,),
    "tanh": lambda y, x: (1.0 - y * y,),
    "sigmoid": lambda y, x: (y - y * y,),
    "sqrt": lambda y, x: (0.5 * x.rsqrt(),),
    "rsqrt": lambda y, x: (-0.5 * y * y * y,),
}
#: When an operation gives the first of its last two arguments. The other may be NaN.
_CHOICES: dict[str, Callable[..., Traced]] = {
    "where": lambda condition, a, b: condition,
    "minimum": lambda a, b: a < b,
    "maximum": lambda a, b: a > b,
}
_STEPS = ("floor", "floordiv", "cast", "load")


def _times(a: Any, b: Any) -> Any:
    if type(a) is float and a == 1.0:
        return b
    return a if type(b) is float and b == 1.0 else a * b


def _slope(op: str, result: Traced, args: list[Traced], slopes: list[Any]) -> Any:
    """None stands for a value that does not depend on the score."""
    if op in _CHOICES:
        return where(_CHOICES[op](*args), *(0.0 if x is None else x for x in slopes[-2:]))
    pairs = zip(slopes, _PARTIALS[op](result, *args), strict=True)
    first, *others = (_times(slope, partial) for slope, partial in pairs if slope is not None)
    return sum(others, first)


@lru_cache(maxsize=256)
def with_slope(text: str) -> str:
    """The same program with one more result: the `slope` of its weight, or else of its score."""
    program, tape = parse(text), Tape()
    values: list[Traced] = []
    slopes: list[Any] = []
    for op, kind, name, indices in (node for node in program.nodes if node.op != "result"):
        args, inner = [values[i] for i in indices], [slopes[i] for i in indices]
        values.append(tape.write(op, kind, *args, text=name))
        if kind == FLOAT and op not in _STEPS and any(x is not None for x in inner):
            slopes.append(_slope(op, values[-1], args, inner))
        else:
            slopes.append(1.0 if (op, name) == ("input", "score") else None)
    slope = 1.0
    if (last := program.results.get("weight", program.results.get("score"))) is not None:
        slope = 0.0 if slopes[last] is None else slopes[last]
    results = {hook: values[index] for hook, index in program.results.items()}
    results["slope"] = tape.cast(slope, FLOAT)
    for name, result in results.items():
        tape.write("result", result._kind, result, text=name)
    return ";".join(tape.lines) if text else ""
