"""Reads a launch off the host function in the DSL's IR dump (`CUTE_DSL_KEEP=ir`).

The simulator does not run host functions. This works out, for given arguments, the grid and
kernel arguments that the dumped function would launch with, so they can be compared or used.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .errors import Unsupported
from .specials import Dim3
from .tensormap import TensorMap


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # all that follows the name
    regions: list[list[Operation]] = field(default_factory=list)

    @property
    def result_type(self) -> str:
        return re.split(r" -> | to | : ", self.text)[-1].strip()


@dataclass
class Unknown:
    """A value that was not worked out. That is harmless unless the launch needs it."""

    operation: Operation


@dataclass
class HostLaunch:
    grid: Dim3
    block: Dim3
    shared_bytes: int | Unknown
    cluster: Dim3 = (1, 1, 1)
    arguments: list[Any] = field(default_factory=list)
    types: list[str] = field(default_factory=list)


Rule = Callable[..., Any]  # of the operation, then its operands' values

_VALUE = re.compile(r"%[\w-]+(?:#\d+)?")
_OPERATION = re.compile(r"(?:(%[^=]*?) = )?([a-z_][\w.]*)(.*)")
# CUtensorMapDataType to bytes, and CUtensorMapSwizzle to bytes.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
_SWIZZLES = (0, 32, 64, 128)


def split_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "<([{") - (character in ">)]}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _parse_block(lines: Iterator[str]) -> tuple[list[Operation], str]:
    """Operations up to a closing brace, and the line of that brace."""
    block: list[Operation] = []
    for line in lines:
        if line.startswith("}"):
            return block, line
        found = _OPERATION.fullmatch(line)
        if found is None:
            raise Unsupported(f"cannot read the IR line `{line}`")
        results = _VALUE.findall(found[1] or "")
        if several := re.fullmatch(r"(%\w+):(\d+)", found[1] or ""):
            results = [f"{several[1]}#{index}" for index in range(int(several[2]))]
        block.append(Operation(found[2], results, _VALUE.findall(found[3]), found[3]))
        while line.endswith("{"):
            region, line = _parse_block(lines)
            block[-1].regions.append(region)
    raise Unsupported("the host function does not end")


def _wrapped(operation: Operation, value: int) -> int:
    bits = int(operation.result_type[1:])
    return value & 1 if bits == 1 else (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _integer_rule(function: Callable[..., int]) -> Rule:
    return lambda operation, *values: _wrapped(operation, function(*values))


def _constant(operation: Operation) -> int | float | Unknown:
    text = operation.text.split()[0]
    if text in ("true", "false"):
        return int(text == "true")
    if operation.result_type == "f32":
        return float(np.float32(text))
    return int(text) if re.fullmatch(r"i\d+", operation.result_type) else Unknown(operation)


def _compare(operation: Operation, a: int, b: int) -> int | Unknown:
    test = operation.text.split(",")[0].strip().removeprefix("s")
    return int(getattr(operator, test)(a, b)) if hasattr(operator, test) else Unknown(operation)


def _encode_map(operation: Operation, *values: Any) -> list[Any]:
    fields = dict(zip(re.findall(r"(\w+) = %", operation.text), values, strict=True))
    rank = fields["rank"]

    def array(name: str, count: int) -> tuple[int, ...]:
        cells, start = fields[name]
        return tuple(cells[start + index] for index in range(count))

    if fields["interleave"] or fields["oob_fill"] or set(array("element_strides", rank)) != {1}:
        raise Unsupported("a tensor map that interleaves, skips elements or fills with NaN")
    layout = TensorMap(
        fields["global_address"],
        _ELEMENT_BYTES[fields["data_type"]],
        array("global_dim", rank),
        array("global_strides", rank - 1),
        array("box_dim", rank),
        _SWIZZLES[fields["swizzle"]],
    )
    return [0, layout]


def _element_pointer(operation: Operation, pointer: tuple[dict[int, int], int]) -> Any:
    return pointer[0], pointer[1] + int(re.findall(r"\[(\d+)\]", operation.text)[0])


_INTEGER_FUNCTIONS: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "floordivsi": operator.floordiv,
    "maxsi": max,
    "minsi": min,
    "trunci": int,
    "extsi": int,
}
_RULES: dict[str, Rule] = {
    **{f"arith.{name}": _integer_rule(function) for name, function in _INTEGER_FUNCTIONS.items()},
    "arith.constant": _constant,
    "arith.cmpi": _compare,
    "arith.extui": lambda op, a: a % (1 << int(re.findall(r": i(\d+) to", op.text)[0])),
    "arith.select": lambda op, choice, a, b: a if choice else b,
    "arith.mulf": lambda op, a, b: float(np.float32(a) * np.float32(b)),
    "cuda.cast": lambda op, value: value,
    "cuda.tensor_map_encode_tiled": _encode_map,
    # The arrays that a tensor map is encoded from, as (cells, index).
    "llvm.alloca": lambda op, count: ({}, 0),
    "llvm.getelementptr": _element_pointer,
    "llvm.store": lambda op, value, pointer: pointer[0].update({pointer[1]: value}),
}


class HostFunction:
    def __init__(self, ir: str, rules: Mapping[str, Rule] | None = None) -> None:
        """`rules` adds operations; one that has no rule gives an `Unknown`."""
        aliases = dict(re.findall(r"^(![\w.]+) = (.*)$", ir, re.M))
        text = ir[ir.index("func.func") :]
        text = re.sub(r"![\w.]+", lambda name: aliases.get(name[0], name[0]), text)
        lines = (line.strip() for line in text.splitlines())
        signature = re.findall(r"\((.*)\) -> ", next(lines))[0]
        self.parameters = dict(part.split(": ", 1) for part in split_list(signature))
        self._body, _ = _parse_block(lines)
        self._rules = {**_RULES, **(rules or {})}

    def launch(self, arguments: Sequence[Any]) -> HostLaunch:
        """The one launch that the function makes. `arguments` are all but the stream."""
        names = [name for name, kind in self.parameters.items() if kind != "!cuda.stream"]
        values = dict(zip(names, arguments, strict=True))
        launches: list[HostLaunch] = []
        self._run(self._body, values, launches)
        if len(launches) != 1:
            raise Unsupported(f"the host function makes {len(launches)} launches")
        return launches[0]

    def _run(self, block: list[Operation], values: dict[str, Any], out: list[HostLaunch]) -> Any:
        for operation in block:
            given: Any = [values.get(name) for name in operation.operands]
            unknown = next((value for value in given if isinstance(value, Unknown)), None)
            results: Any = unknown or Unknown(operation)
            if operation.name == "scf.yield":
                return given
            if operation.name == "cuda.launch_cfg.create":
                results = HostLaunch(tuple(given[4:7]), tuple(given[:3]), given[3])
            elif operation.name == "cuda.launch_cfg.cluster_dim":
                given[0].cluster = tuple(given[1:])
            elif operation.name == "cuda.launch_ex":
                given[0].arguments = given[1:]
                given[0].types = split_list(re.findall(r">, \((.*)\) -> ", operation.text)[0])
                out.append(given[0])
            elif operation.name == "scf.if" and not unknown:
                taken = operation.regions[0 if given[0] else 1 :]
                results = self._run(taken[0], values, out) if taken else []
            elif operation.name == "scf.for" and not unknown:
                results = given[5::2]
                # Operands: counter, start, stop, step, then (carried name, first value) pairs.
                for counter in range(*given[1:4]):
                    values[operation.operands[0]] = counter
                    values.update(zip(operation.operands[4::2], results, strict=True))
                    results = self._run(operation.regions[0], values, out)
            elif operation.name in self._rules and not unknown:
                results = self._rules[operation.name](operation, *given)
            if not isinstance(results, list):
                results = [results] * len(operation.results)
            values.update(zip(operation.results, results, strict=True))
        return []
