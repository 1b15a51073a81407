"""The body of `combine.Combine`. A task is eight channels of a row, for one or several lanes."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ...fast_math import WARP_SIZE, clamp, floor_log2, log2, select
from ...ptx import Value, asm, load_global, pack_all, store_global, unpack
from ...record import Record, Static, leaves, rebuild
from ..lse import Lse
from ..variants import emit
from .params import CHANNELS, TASK_BYTES, THREADS, CombineParams, CombineTask
from .spec import Combine

_IN_FLIGHT = 4  # states that a lane loads before it uses the first


def _factor(lse: Lse, top: Value) -> Value:
    return lse.weight(select(top == -math.inf, 0.0, top))


class Sum(Record):
    """`values` and `weight` are sums over states, each times `exp(its LSE - top)`."""

    top: float
    weight: float
    values: tuple[float, ...]

    def under(self, top: Value) -> "Sum":
        factor = _factor(Lse(self.top), top)
        return Sum(top, self.weight * factor, tuple(value * factor for value in self.values))

    def plus(self, lse: Lse, values: Sequence[Value]) -> "Sum":
        """With one more state; one without keys may hold anything."""
        factor, pairs = _factor(lse, self.top), zip(self.values, values, strict=True)
        empty = lse.value == -math.inf
        sums = (select(empty, old, cute.math.fma(x, factor, old)) for old, x in pairs)
        return Sum(self.top, self.weight + factor, tuple(sums))


class Merger(Record):
    spec: Static[Combine]
    params: CombineParams
    task: CombineTask
    live: bool

    @cute.jit
    def run(self, share: Value, shares: Value) -> None:
        """With many states, `2**shift` lanes share a task. Adjacent lanes read adjacent bytes."""
        shift = clamp(floor_log2(self.task.states - 1) - 1, 0, floor_log2(WARP_SIZE))
        lane, warps, step = cute.arch.lane_idx(), THREADS // WARP_SIZE, WARP_SIZE >> shift
        tasks = select(self.live, self.task.rows * self.params.groups.value, 1)
        first = (cute.arch.warp_idx() * shares + share) * step  # spreads few tasks over many SMs
        while first < tasks:
            task, part = first + (lane & (step - 1)), (lane << shift) >> floor_log2(WARP_SIZE)
            row, group = self.params.groups.divide(task)
            place = (*self.params.heads.divide(self.task.row + row), group)
            wanted, state = (task < tasks) & self.live, Int32(0)
            total = Sum(Float32(-math.inf), Float32(0.0), (Float32(0.0),) * CHANNELS)
            while state < self.task.states:
                total = self.add_states(total, state + part * _IN_FLIGHT, place, wanted)
                state += _IN_FLIGHT << shift
            if shift > 0:
                total = _across_lanes(total, shift)
            self.store(total, place, wanted & (part == 0))
            first += shares * warps * step

    def addresses(self, name: str, first: Value, place: tuple) -> list[Value]:
        """Of a row's `out` or `lse`, in the states from `first` on."""
        rows, own = getattr(self.params.rest, name), getattr(self.params.first, name)
        start = rows.address(first - 1, place[0], place[1] + self.task.rest_origin)
        zeroth = own.address(0, place[0], place[1] + self.task.first_origin)
        later = [start + rows.batch_stride * i for i in range(1, _IN_FLIGHT)]
        return [select(first == 0, zeroth, start), *later]

    def add_states(self, total: Sum, first: Value, place: tuple, wanted: Value) -> Sum:
        dtype, count = self.spec.part_dtype, select(wanted, self.task.states - first, 0)
        size, zero = (4 * CHANNELS, Float32(0)) if dtype == "float32" else (2 * CHANNELS, Int32(0))
        skipped, parts = Int64(place[2] * size), range(0, size, 16)
        states = [
            sum((load_global(start + skipped + j, [zero] * 4, i < count) for j in parts), ())
            for i, start in enumerate(self.addresses("out", first, place))
        ]
        lses = list(enumerate(self.addresses("lse", first, place)))
        paired = self.params.rest.lse_words == 2
        tops = [load_global(start, [Float32(-math.inf)], i < count)[0] for i, start in lses]
        residuals = [load_global(at + 4, [Float32(0.0)], (i < count) & paired)[0] for i, at in lses]
        cute.arch.sync_warp()  # or the assembler waits for the LSE before it loads the rest
        # Other libraries mark a state without keys by +inf. In our own, that is a sink's.
        infinite = select(paired, Float32(math.inf), -math.inf)
        tops = [select(top == math.inf, infinite, top) for top in tops]
        if dtype != "float32":
            states = [sum((unpack(word, dtype) for word in words), ()) for words in states]
        total = total.under(reduce(cute.arch.fmax, tops, total.top))
        for top, residual, values in zip(tops, residuals, states, strict=True):
            total = total.plus(Lse(top, residual), values)
        return total

    def hooked(self, total: Sum, inverse: Value, lse: Value, place: tuple) -> tuple[list, Value]:
        """A variant's output and LSE. Its own weights are summed: their states have an LSE of 0."""
        variant: Any = self.params.variant
        request: Any = self.task.place
        row = place[0], self.task.head + place[1]
        if variant.program.replaces_softmax:
            inverse = select(inverse == inverse, 1.0, inverse)  # NaN stays
        factor, new = emit.statistics(
            variant, request, row, (select(lse == -math.inf, 0.0, inverse), lse)
        )
        values, channels = (
            [x * factor for x in total.values],
            (place[2] * CHANNELS, range(CHANNELS)),
        )
        used = request.origin + place[0] < request.seqlen_k
        return emit.output(variant, request, row, values, channels, factor), select(used, new, lse)

    def store(self, total: Sum, place: tuple, wanted: Value) -> None:
        (token, head, group), merged = place, self.params.merged
        where = self.task.batch, self.task.token + token, self.task.head + head
        inverse = select(total.weight == 0.0, 0.0, cute.arch.rcp_approx(total.weight))
        lse = Lse.of(total.top, log2(total.weight))
        if self.params.variant is None:
            words = [value * inverse for value in total.values]
        else:
            words, value = self.hooked(total, inverse, lse.value, place)
            lse = lse.replace(value=value)
        if self.spec.dtype != "float32":
            words = pack_all(words, self.spec.dtype)
        start = merged.out.address(*where) + Int64(group * len(words) * 4)
        for i in range(0, len(words), 4):
            store_global(start + 4 * i, words[i : i + 4], wanted)
        has_lse = wanted & (group == 0) & (merged.lse.start != 0)
        lse.store(merged.lse.address(*where), has_lse, merged.lse_words == 2)


@cute.jit
def _across_lanes(total: Sum, shift: Value) -> Sum:
    top, step = total.top, WARP_SIZE >> shift
    for bit in cutlass.range(shift, unroll=1):
        top = cute.arch.fmax(top, cute.arch.shuffle_sync_bfly(top, step << bit))
    total = total.under(top)
    sums = (total.weight, *total.values)
    for bit in cutlass.range(shift, unroll=1):
        sums = tuple([x + cute.arch.shuffle_sync_bfly(x, step << bit) for x in sums])
    return Sum(top, sums[0], sums[1:])


@cute.jit
def run(spec: Combine, params: CombineParams) -> None:
    """A round without memory accesses comes first, while the kernel before is still running.

    It brings the code from DRAM, which takes longer than a small merge does.
    """
    entry, part = params.spread.divide(cute.arch.block_idx()[0])
    listed, task, later = params.tasks != 0, params.task, params.task
    for turn in cutlass.range(select(listed, 0, 1), select(listed, 3, 2), unroll=1):
        if turn == 1:
            asm("griddepcontrol.wait;")
            task = _read_task(params, entry, params.task)
            later = _read_task(
                params, entry + ((params.entries + 1) >> 1), params.task.replace(states=0)
            )
        if task.states > 0:
            share = select(turn > 0, task.share * params.spread.value + part, 0)
            shares = select(listed, task.states, 1) * params.spread.value
            Merger(spec, params, task, turn > 0).run(share, shares)
        task = later


def _read_task(params: CombineParams, entry: Value, default: CombineTask) -> CombineTask:
    words, listed = [Int32(value) for _, value in leaves(default)], entry < params.entries
    start = params.tasks + Int64(entry) * TASK_BYTES
    parts = (load_global(start + 4 * i, words[i : i + 4], listed) for i in range(0, len(words), 4))
    return rebuild(default, sum(parts, ()))


def write_task(tasks: Value, entry: Value, task: CombineTask, when: Value) -> None:
    """For the kernel that makes the states."""
    values = [Int32(value) for _, value in leaves(task)]
    for i in range(0, len(values), 4):
        store_global(tasks + Int64(entry) * TASK_BYTES + 4 * i, values[i : i + 4], when)
