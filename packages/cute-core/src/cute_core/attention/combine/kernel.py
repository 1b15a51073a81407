"""The combine kernel: merges the partial results of split-KV by their LSE.

A *vector* is eight channels of one row. One lane merges it, or several if there are many partial
results. `CombineTask.partials` is the number of those.
"""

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

_IN_FLIGHT = 4  # partial results that a lane loads before it uses the first


def _factor(lse: Lse, max_lse: Value) -> Value:
    return lse.exp_minus(select(max_lse == -math.inf, 0.0, max_lse))


class RunningSum(Record):
    """Sums over partial results, each weighted by `exp(its LSE - max_lse)`."""

    max_lse: float
    denominator: float
    values: tuple[float, ...]

    def rescaled_to(self, max_lse: Value) -> "RunningSum":
        """The same sums, relative to a larger `max_lse`."""
        factor = _factor(Lse(self.max_lse), max_lse)
        return RunningSum(
            max_lse, self.denominator * factor, tuple(value * factor for value in self.values)
        )

    def plus(self, lse: Lse, values: Sequence[Value]) -> "RunningSum":
        """Add one partial result. One that saw no key may hold anything, and is left out."""
        factor = _factor(lse, self.max_lse)
        pairs = zip(self.values, values, strict=True)
        empty = lse.value == -math.inf
        sums = (select(empty, old, cute.math.fma(x, factor, old)) for old, x in pairs)
        return RunningSum(self.max_lse, self.denominator + factor, tuple(sums))


class Merger(Record):
    part_dtype: Static[str]
    dtype: Static[str]
    params: CombineParams
    task: CombineTask
    live: bool  # False in the warm-up, which touches no memory

    @cute.jit
    def run(self, cta: Value, ctas: Value) -> None:
        """Merge this CTA's part of the task, as number `cta` of `ctas`.

        With many partial results, `2**shift` lanes share a vector. Adjacent lanes read adjacent
        bytes.
        """
        shift = clamp(floor_log2(self.task.partials - 1) - 1, 0, floor_log2(WARP_SIZE))
        lane = cute.arch.lane_idx()
        warps = THREADS // WARP_SIZE
        step = WARP_SIZE >> shift
        vectors = select(self.live, self.task.rows * self.params.groups.value, 1)
        # CTAs before warps, to spread a small merge over many SMs.
        first = (cute.arch.warp_idx() * ctas + cta) * step
        while first < vectors:
            vector = first + (lane & (step - 1))
            part = (lane << shift) >> floor_log2(WARP_SIZE)
            row, group = self.params.groups.divide(vector)
            place = (*self.params.heads.divide(self.task.row + row), group)
            wanted = (vector < vectors) & self.live
            partial = Int32(0)
            total = RunningSum(Float32(-math.inf), Float32(0.0), (Float32(0.0),) * CHANNELS)
            while partial < self.task.partials:
                total = self.add_partials(total, partial + part * _IN_FLIGHT, place, wanted)
                partial += _IN_FLIGHT << shift
            if shift > 0:
                total = _across_lanes(total, shift)
            self.store(total, place, wanted & (part == 0))
            first += ctas * warps * step

    def addresses(self, name: str, first: Value, place: tuple) -> list[Value]:
        """The addresses of a row's `out` or `lse`, in the partial results from `first` on."""
        rows = getattr(self.params.rest, name)
        own = getattr(self.params.first, name)
        start = rows.address(first - 1, place[0], place[1] + self.task.rest_origin)
        zeroth = own.address(0, place[0], place[1] + self.task.first_origin)
        later = [start + rows.batch_stride * i for i in range(1, _IN_FLIGHT)]
        return [select(first == 0, zeroth, start), *later]

    def add_partials(
        self, total: RunningSum, first: Value, place: tuple, wanted: Value
    ) -> RunningSum:
        dtype = self.part_dtype
        count = select(wanted, self.task.partials - first, 0)
        size, zero = (4 * CHANNELS, Float32(0)) if dtype == "float32" else (2 * CHANNELS, Int32(0))
        skipped = Int64(place[2] * size)
        parts = range(0, size, 16)
        outputs = [
            sum((load_global(start + skipped + j, [zero] * 4, i < count) for j in parts), ())
            for i, start in enumerate(self.addresses("out", first, place))
        ]
        lse_addresses = list(enumerate(self.addresses("lse", first, place)))
        has_residual = self.params.rest.lse_words == 2
        lse_values = [
            load_global(start, [Float32(-math.inf)], i < count)[0] for i, start in lse_addresses
        ]
        residuals = [
            load_global(at + 4, [Float32(0.0)], (i < count) & has_residual)[0]
            for i, at in lse_addresses
        ]
        cute.arch.sync_warp()  # or the assembler waits for the LSE before it loads the rest
        # Other libraries mark a partial result without keys by +inf. In ours, +inf is a sink.
        infinite = select(has_residual, Float32(math.inf), -math.inf)
        lse_values = [select(x == math.inf, infinite, x) for x in lse_values]
        if dtype != "float32":
            outputs = [sum((unpack(word, dtype) for word in words), ()) for words in outputs]
        total = total.rescaled_to(reduce(cute.arch.fmax, lse_values, total.max_lse))
        for value, residual, values in zip(lse_values, residuals, outputs, strict=True):
            total = total.plus(Lse(value, residual), values)
        return total

    def apply_hooks(
        self, total: RunningSum, inverse: Value, lse: Value, place: tuple
    ) -> tuple[list, Value]:
        """The output and LSE after the variant's hooks.

        If the variant replaces softmax, every partial result has an LSE of 0, and they are summed.
        """
        variant: Any = self.params.variant
        request: Any = self.task.place
        row = place[0], self.task.head + place[1]
        if variant.program.replaces_softmax:
            inverse = select(inverse == inverse, 1.0, inverse)  # NaN stays
        factor, new = emit.statistics(
            variant, request, row, (select(lse == -math.inf, 0.0, inverse), lse)
        )
        values = [x * factor for x in total.values]
        channels = (place[2] * CHANNELS, range(CHANNELS))
        used = request.origin + place[0] < request.seqlen_k
        return emit.output(variant, request, row, values, channels, factor), select(used, new, lse)

    def store(self, total: RunningSum, place: tuple, wanted: Value) -> None:
        token, head, group = place
        merged = self.params.merged
        where = self.task.batch, self.task.token + token, self.task.head + head
        inverse = select(total.denominator == 0.0, 0.0, cute.arch.rcp_approx(total.denominator))
        lse = Lse.of(total.max_lse, log2(total.denominator))
        if self.params.variant is None:
            words = [value * inverse for value in total.values]
        else:
            words, value = self.apply_hooks(total, inverse, lse.value, place)
            lse = lse.replace(value=value)
        if self.dtype != "float32":
            words = pack_all(words, self.dtype)
        start = merged.out.address(*where) + Int64(group * len(words) * 4)
        for i in range(0, len(words), 4):
            store_global(start + 4 * i, words[i : i + 4], wanted)
        has_lse = wanted & (group == 0) & (merged.lse.start != 0)
        lse.store(merged.lse.address(*where), has_lse, merged.lse_words == 2)


@cute.jit
def _across_lanes(total: RunningSum, shift: Value) -> RunningSum:
    max_lse = total.max_lse
    step = WARP_SIZE >> shift
    for bit in cutlass.range(shift, unroll=1):
        max_lse = cute.arch.fmax(max_lse, cute.arch.shuffle_sync_bfly(max_lse, step << bit))
    total = total.rescaled_to(max_lse)
    sums = (total.denominator, *total.values)
    for bit in cutlass.range(shift, unroll=1):
        sums = tuple([x + cute.arch.shuffle_sync_bfly(x, step << bit) for x in sums])
    return RunningSum(max_lse, sums[0], sums[1:])


@cute.jit
def run(part_dtype: str, dtype: str, params: CombineParams) -> None:
    """The kernel's body. Round 0 warms up the instruction cache; rounds 1 and 2 merge.

    The warm-up touches no memory, and runs while the attention kernel is still running. It brings
    the code from DRAM, which takes longer than a small merge does.
    """
    entry, part = params.spread.divide(cute.arch.block_idx()[0])
    listed = params.tasks != 0
    task = params.task
    later = params.task
    for round_idx in cutlass.range(select(listed, 0, 1), select(listed, 3, 2), unroll=1):
        if round_idx == 1:
            asm("griddepcontrol.wait;")
            task = _read_task(params, entry, params.task)
            later = _read_task(
                params, entry + ((params.entries + 1) >> 1), params.task.replace(partials=0)
            )
        if task.partials > 0:
            cta = select(round_idx > 0, task.partial_index * params.spread.value + part, 0)
            ctas = select(listed, task.partials, 1) * params.spread.value
            Merger(part_dtype, dtype, params, task, round_idx > 0).run(cta, ctas)
        task = later


def _read_task(params: CombineParams, entry: Value, default: CombineTask) -> CombineTask:
    words = [Int32(value) for _, value in leaves(default)]
    listed = entry < params.entries
    start = params.tasks + Int64(entry) * TASK_BYTES
    parts = (load_global(start + 4 * i, words[i : i + 4], listed) for i in range(0, len(words), 4))
    return rebuild(default, sum(parts, ()))


def write_task(tasks: Value, entry: Value, task: CombineTask, when: Value) -> None:
    """Put a task into the combine kernel's list. The attention kernel calls this."""
    values = [Int32(value) for _, value in leaves(task)]
    for i in range(0, len(values), 4):
        store_global(tasks + Int64(entry) * TASK_BYTES + 4 * i, values[i : i + 4], when)
