"""What to run, and the checks that the driver would make of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .errors import BadLaunch
from .memory import MAX_SHARED_BYTES, PARAMETER_START, SHARED_START
from .parse import Variable
from .program import Program
from .specials import Dim3
from .tensormap import TensorMap

# A scalar takes the size of its PTX parameter, an array stands for its address, and bytes fill a
# structure.
Argument = int | float | bytes | np.ndarray | TensorMap


@dataclass(frozen=True)
class Launch:
    ptx: str
    arguments: Sequence[Argument]
    grid: Dim3 = (1, 1, 1)
    block: Dim3 = (32, 1, 1)
    cluster: Dim3 = (1, 1, 1)
    shared_bytes: int = 0  # dynamic
    # (first address, end) of host memory that the kernel may touch, besides array arguments.
    extents: Sequence[tuple[int, int]] = ()


def check_geometry(launch: Launch, program: Program) -> None:
    directives = program.kernel.directives
    threads = math.prod(launch.block)
    if not 1 <= threads <= min(1024, math.prod(directives.get("maxntid", (1024,)))):
        raise BadLaunch(f"the kernel cannot run with {threads} threads")
    for name, given in (("reqntid", launch.block), ("reqnctapercluster", launch.cluster)):
        if name in directives and (*directives[name], 1, 1)[:3] != tuple(given):
            raise BadLaunch(f"the kernel has .{name} {directives[name]}, the launch {given}")
    if min(launch.grid) < 1 or launch.grid[0] >= 1 << 31 or max(launch.grid[1:]) > 65535:
        raise BadLaunch(f"the grid {launch.grid} is empty or too large")
    if not 1 <= math.prod(launch.cluster) <= 16 or any(np.remainder(launch.grid, launch.cluster)):
        raise BadLaunch(f"the grid {launch.grid} cannot be cut into clusters of {launch.cluster}")
    shared = program.static_shared_end - SHARED_START + launch.shared_bytes
    if shared > MAX_SHARED_BYTES:
        raise BadLaunch(f"{shared} bytes of shared memory; a CTA may have {MAX_SHARED_BYTES}")


def pack_arguments(launch: Launch, program: Program) -> bytes:
    parameters = program.kernel.parameters
    if len(parameters) != len(launch.arguments):
        raise BadLaunch(f"{len(launch.arguments)} arguments for {len(parameters)} parameters")
    block = bytearray(program.parameters_end - PARAMETER_START)
    for number, (parameter, argument) in enumerate(zip(parameters, launch.arguments, strict=True)):
        packed = _pack(parameter, argument)
        if packed is None or len(packed) != parameter.size:
            raise BadLaunch(
                f"argument {number}, {argument!r}, does not fit a parameter of "
                f"{parameter.size} bytes of .{parameter.type}"
            )
        start = program.parameters[parameter.name] - PARAMETER_START
        block[start : start + len(packed)] = packed
    return bytes(block)


def _pack(parameter: Variable, argument: Argument) -> bytes | None:
    if isinstance(argument, TensorMap):
        argument.check()
        return argument.pack()
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data.to_bytes(8, "little")
    if isinstance(argument, float):
        fits = parameter.type in ("f32", "f64", "b32")
        return np.array(argument, f"<f{parameter.size}").tobytes() if fits else None
    limit = 1 << 8 * parameter.size
    fits = parameter.type[0] != "f" and parameter.size <= 8 and -limit // 2 <= argument < limit
    return (argument % limit).to_bytes(parameter.size, "little") if fits else None
