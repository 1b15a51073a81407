"""`fast_math` against the plain operations: time per operation in a long dependent chain."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from cutlass import Float32, Int32, cute

from benchmarks.bare import gpu_or_exit, microseconds
from cute_core import Address, Record
from cute_core import fast_math as fm
from cute_core.runtime.spec import Block, Pointer, Spec
from support.memory import array, global_thread

STEPS, THREADS = 4096, 1024


def log2_by_bisection(x: Any) -> Any:
    result = Int32(0)
    for bits in (16, 8, 4, 2, 1):
        result = fm.select(x >> (result + bits) > 0, result + bits, result)
    return result


def sum_lane_by_lane(x: Any, last: Any) -> Any:
    terms = (fm.select(last >= lane, cute.arch.shuffle_sync(x, lane), 0) for lane in range(32))
    return reduce(operator.add, terms)


Step = Callable[[Any, fm.Divisor], Any]
#: Name: the type, the fast step, and the plain one.
PAIRS: dict[str, tuple[Any, Step, Step]] = {
    "Divisor vs //": (Int32, lambda x, d: d.divide(x)[0], lambda x, d: x // d.value),
    "floor_log2 vs bisection": (
        Int32,
        lambda x, _: fm.floor_log2(x),
        lambda x, _: log2_by_bisection(x),
    ),
    "exp2 vs precise": (Float32, lambda x, _: fm.exp2(-x), lambda x, _: cute.math.exp2(-x)),
    "tanh vs precise": (Float32, lambda x, _: fm.tanh(x), lambda x, _: cute.math.tanh(x)),
    "warp_prefix_sum vs lane by lane": (
        Int32,
        lambda x, _: fm.warp_prefix_sum(x),
        lambda x, _: sum_lane_by_lane(x, cute.arch.lane_idx()),
    ),
    "warp_sum vs lane by lane": (
        Int32,
        lambda x, _: fm.warp_sum(x),
        lambda x, _: sum_lane_by_lane(x, 31),
    ),
}


class Params(Record):
    values: Address
    divisor: fm.Divisor


@dataclass(frozen=True)
class Chain(Spec):
    name: str
    fast: bool
    block = Block(THREADS)

    def example(self) -> Params:
        return Params(Pointer(0), fm.Divisor.of(7))

    def trace(self, params: Params) -> None:
        dtype, fast, plain = PAIRS[self.name]
        chain(array(dtype, params.values), fast if self.fast else plain, params.divisor)


@cute.jit
def chain(values: cute.Tensor, step: Step, divisor: fm.Divisor) -> None:
    start = values[global_thread()]
    x = start
    for _step in range(STEPS):
        x = step(x, divisor) + start
    values[global_thread() + cute.arch.grid_dim()[0] * THREADS] = x


def main() -> None:
    gpu = gpu_or_exit()
    grid = gpu.device.sm_count
    print("| Operation | Fast, ns | Plain, ns | Ratio |\n|---|---:|---:|---:|")
    for name, (dtype, *_) in PAIRS.items():
        values = gpu.array(np.ones(2 * grid * THREADS, np.int32 if dtype is Int32 else np.float32))
        specs = Chain(gpu.arch, name, True), Chain(gpu.arch, name, False)
        fast, plain = (
            1e3 * microseconds(gpu.prepare(spec, grid, spec.example(), values)) / STEPS
            for spec in specs
        )
        print(f"| {name} | {fast:.0f} | {plain:.0f} | {plain / fast:.1f} |")


if __name__ == "__main__":
    main()
