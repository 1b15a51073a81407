"""A traced variant, evaluated on tensors."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cute_core.attention.variants.binding import Bound
from cute_core.attention.variants.program import parse
from cute_core.attention.variants.values import BOOL, FLOAT, INT, LONG


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return (a / b).floor()
    # Dividing the lowest integer by -1 would trap.
    quotient = torch.where(b == -1, -a, a // torch.where((b == 0) | (b == -1), 1, b))
    return torch.where(b == 0, 0, quotient)


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A float as an integer. NaN gives 0."""
    limits, x = torch.iinfo(dtype), x.double().nan_to_num()
    is_above = x >= limits.max
    return (
        x.masked_fill(is_above, 0).clamp(min=limits.min).to(dtype).masked_fill(is_above, limits.max)
    )


#: The other operations have PyTorch's names.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "floordiv": _floor_divide,
    "pow": lambda a, b: torch.where(b == 0, 1, torch.where(a < 0, torch.nan, a.abs() ** b)),
}


class Hooks:
    """For one request. Inputs are tensors that broadcast against each other."""

    def __init__(self, bound: Bound, like: Tensor, **request: int) -> None:
        self._bound, self._program, self._request = bound, parse(bound.program), request
        self._device = like.device
        self._dtypes = {BOOL: torch.bool, INT: torch.int32, LONG: torch.int64, FLOAT: like.dtype}

    def has(self, hook: str) -> bool:
        return hook in self._program.results

    def run(self, hook: str, **inputs: Tensor) -> Tensor:
        @cache
        def value(index: int) -> Tensor:
            op, kind, text, indices = self._program.nodes[index]
            args = [value(i) for i in indices]
            if op == "table":
                return self._bound.tensors[int(text.split(":")[0])]
            result = (
                (self._request | inputs)[text]
                if op == "input"
                else self._compute(op, kind, text, args)
            )
            return torch.as_tensor(result, dtype=self._dtypes[kind], device=self._device)

        result = value(self._program.results[hook])
        value.cache_clear()  # a closure that calls itself would keep its tensors
        return result.expand(torch.broadcast_shapes(*(x.shape for x in inputs.values())))

    def _compute(self, op: str, kind: str, text: str, args: list[Tensor]) -> Any:
        if op == "constant":
            return float(text) if kind == FLOAT else int(text)
        if op == "number":
            return (self._bound.floats if kind == FLOAT else self._bound.ints)[int(text)]
        if op == "size":
            return args[0].shape[int(text)]
        if op == "load":
            return args[0][tuple(index.long() for index in args[1:])]
        if op == "cast":
            saturates = kind in (INT, LONG) and args[0].is_floating_point()
            return _saturated(args[0], self._dtypes[kind]) if saturates else args[0]
        return (_OPERATIONS.get(op) or getattr(torch, op))(*args)
