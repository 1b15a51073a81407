"""The body of `combine.Combine`. A task is four channels of a row, for one or several lanes."""

import math
from collections.abc import Sequence
from functools import reduce

import cutlass
from cutlass import Float32, Int32, Int64, cute

from .combine import CHANNELS, JOB_BYTES, THREADS, Combine, CombineParams, Job
from .fast_math import LOG2_E, WARP_SIZE, clamp, exp2, floor_log2, log2, select
from .ptx import Value, asm, load_global, pack_all, store_global, unpack
from .record import Record, Static, leaves

_IN_FLIGHT = 4  # states that a lane loads before it uses the first
_MOST_LANES_LOG2 = 4  # two lanes side by side still read a whole sector


class Sum(Record):
    """`values` and `weight` are sums over states, each times `exp(its LSE - top)`."""

    top: float
    weight: float
    values: tuple[float, ...]


def _added(sums: Sequence[Sum]) -> Sum:
    top = reduce(cute.arch.fmax, (one.top for one in sums))
    base = select(top == -math.inf, 0.0, top)
    weight, values = Float32(0.0), (Float32(0.0),) * CHANNELS
    for one in sums:
        factor = exp2((one.top - base) * LOG2_E)
        weight += factor * one.weight
        # A state without keys may hold anything.
        kept = (select(one.top == -math.inf, 0.0, value) for value in one.values)
        values = tuple(total + factor * x for total, x in zip(values, kept, strict=True))
    return Sum(top, weight, values)


class Merger(Record):
    spec: Static[Combine]
    params: CombineParams
    job: Job

    @cute.jit
    def run(self, share: Value, shares: Value) -> None:
        """With many states, `2**shift` adjacent lanes share a task."""
        shift = clamp(floor_log2(self.job.states - 1) - 1, 0, _MOST_LANES_LOG2)
        lane, warp = cute.arch.lane_idx(), cute.arch.warp_idx()
        tasks, warps = self.job.rows * self.params.groups.value, THREADS // WARP_SIZE
        step = WARP_SIZE >> shift
        for first in cutlass.range(
            (share * warps + warp) * step, tasks, shares * warps * step, unroll=1
        ):
            task, part = first + (lane >> shift), lane & ((1 << shift) - 1)
            row, group = self.params.groups.divide(task)
            token, head = self.params.heads.divide(self.job.row + row)
            total = Sum(Float32(-math.inf), Float32(0.0), (Float32(0.0),) * CHANNELS)
            for state in cutlass.range(0, self.job.states, _IN_FLIGHT << shift, unroll=1):
                states = [state + (i << shift) + part for i in range(_IN_FLIGHT)]
                total = self.add_states(total, states, (token, head, group), task < tasks)
            for bit in cutlass.range(shift, unroll=1):
                total = _added([total, _from_lane(total, 1 << bit)])
            self.store(total, (token, head, group), (task < tasks) & (part == 0))

    def add_states(self, total: Sum, states: list[Value], place: tuple, wanted: Value) -> Sum:
        (token, head, group), params, job = place, self.params, self.job
        dtype, loaded = self.spec.part_dtype, []
        words = CHANNELS if dtype == "float32" else CHANNELS // 2
        for i, state in enumerate(states):
            out, lse = (
                rows.address(state - 1, token, head + job.rest_origin)
                for rows in (params.rest.out, params.rest.lse)
            )
            if i == 0:
                where = 0, token, head + job.first_origin
                out = select(state == 0, params.first.out.address(*where), out)
                lse = select(state == 0, params.first.lse.address(*where), lse)
            exists = wanted & (state < job.states)
            (top,) = load_global(lse, [Float32(-math.inf)], exists)
            zeros = [(Float32 if dtype == "float32" else Int32)(0)] * words
            loaded.append((top, load_global(out + Int64(group * words * 4), zeros, exists)))
        if dtype != "float32":
            loaded = [(top, sum((unpack(w, dtype) for w in raw), ())) for top, raw in loaded]
        return _added([total, *(Sum(top, Float32(1.0), values) for top, values in loaded)])

    def store(self, total: Sum, place: tuple, wanted: Value) -> None:
        (token, head, group), merged = place, self.params.merged
        where = self.job.batch, self.job.token + token, head
        inverse = select(total.weight == 0.0, 0.0, cute.arch.rcp_approx(total.weight))
        words = [value * inverse for value in total.values]
        if self.spec.dtype != "float32":
            words = pack_all(words, self.spec.dtype)
        store_global(merged.out.address(*where) + Int64(group * len(words) * 4), words, wanted)
        lse = total.top + log2(total.weight) * (1 / LOG2_E)
        has_lse = wanted & (group == 0) & (merged.lse.start != 0)
        store_global(merged.lse.address(*where), [lse], has_lse)


def _from_lane(own: Sum, distance: Value) -> Sum:
    top, weight, *values = (cute.arch.shuffle_sync_bfly(x, distance) for _, x in leaves(own))
    return Sum(top, weight, tuple(values))


def run(spec: Combine, params: CombineParams) -> None:
    entry, part = params.spread.divide(cute.arch.block_idx()[0])
    listed, address = params.jobs != 0, params.jobs + Int64(entry) * JOB_BYTES
    own = [value for _, value in leaves(params.job)]
    asm("griddepcontrol.wait;")
    job = Job(*load_global(address, own[:4], listed), *load_global(address + 16, own[4:], listed))
    shares = select(listed, job.states, 1) * params.spread.value
    _merge(Merger(spec, params, job), job.share * params.spread.value + part, shares)


@cute.jit
def _merge(merger: Merger, share: Value, shares: Value) -> None:
    if merger.job.states > 0:
        merger.run(share, shares)


def write_job(jobs: Value, entry: Value, job: Job, when: Value) -> None:
    """For the kernel that makes the states."""
    values = [Int32(value) for _, value in leaves(job)]
    for half in (0, 1):
        address = jobs + Int64(entry) * JOB_BYTES + 16 * half
        store_global(address, values[4 * half : 4 * half + 4], when)


def clear_job(jobs: Value, entry: Value, when: Value) -> None:
    store_global(jobs + Int64(entry) * JOB_BYTES, [Int32(0)], when)
