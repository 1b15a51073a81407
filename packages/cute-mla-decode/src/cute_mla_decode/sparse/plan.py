"""From a sparse problem to its launches, and to a function that waits only for addresses."""

import math
from functools import cache
from typing import Any

from cute_core import Sequences
from cute_core.attention.combine.params import Result
from cute_core.attention.combine.workspace import LSE, OUT, SLOTS, TASKS, Workspace
from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages, requests_with_keys
from cute_core.device.rows import Rows
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Call
from cute_core.runtime.spec import Launch, Pointer, Spec
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers.static_split import SPLIT_ROUNDS, StaticSplit, static_split

from ..config import MlaConfig
from ..dense.operation import Options
from ..dense.plan import ROW_CLASSES, Plan, combine_spec, kernel_spec, row_class
from ..dense.prepared import call_of
from ..sizes import KEY, LATENT, ROTARY_AT
from ..sparse_params import SparseParams
from .operation import NAMES, Problem, Tensors, check_dtype, check_kernel_limits

#: The inputs follow the combine kernel's slots.
_INPUTS = Tensors._fields.index("out")
_SLOTS = Tensors(*map(Pointer, range(SLOTS, SLOTS + _INPUTS)))._replace(out=OUT, lse=LSE)


@cache
def sparse_spec(arch: str, dtype: str, heads: int, packed: bool) -> MlaConfig:
    check_dtype(dtype)
    return kernel_spec(arch, dtype, row_class(heads), True).sparse_form(packed)


def sparse_kernel_specs(arch: str, *, dtype: str, packed: bool) -> list[Spec]:
    """Every kernel that `sparse_mla` can need for this query dtype, over one kind of cache.

    `packed` is the 656-byte FP8 cache; the other has the query's dtype.
    """
    specs = (sparse_spec(arch, dtype, heads, bool(packed)) for heads in ROW_CLASSES)
    return [*dict.fromkeys(specs), combine_spec(arch, dtype)]


def _unpacked(t: Tensors) -> Tensors:
    """With (batch, token, head) axes on every tensor that has rows. A cache's batch is its page."""

    def pages(x: TensorInfo) -> TensorInfo:
        size, stride = (x.shape[1], x.strides[1]) if len(x.shape) > 2 else (1, 0)
        return TensorInfo((x.shape[0], size, 1, x.shape[-1]), (x.strides[0], stride, 0, 1), x.dtype)

    lengths = t.topk_length
    if lengths and len(lengths.shape) < len(t.indices.shape) - 1:  # one for each request
        lengths = TensorInfo(t.indices.shape[:2], (*lengths.strides, 0), lengths.dtype)
    return t._replace(
        q=t.q.with_rank(4),
        q_rotary=(t.q_rotary or t.q).with_rank(4),
        kv=pages(t.kv),
        kv_rotary=pages(t.kv_rotary or t.kv),
        indices=t.indices.with_rank(3),
        topk_length=lengths and _with_axis(lengths.with_rank(2)),
        max_score=t.max_score and t.max_score.with_rank(3),
        out=t.out.with_rank(4),
        lse=t.lse and t.lse.with_rank(3),
    )


def _with_axis(x: TensorInfo) -> TensorInfo:
    return TensorInfo((*x.shape, 1), (*x.strides, 0), x.dtype)


def _workspace(spec: MlaConfig, schedule: StaticSplit) -> Workspace:
    """After the deal's slots, each worker may need one for `Tile.next_segment`."""
    scratch = schedule.workers if 0 < spec.segment_blocks < schedule.blocks else 0
    return Workspace(schedule.slots + scratch, spec.tile_m, LATENT)


def _params(spec: MlaConfig, problem: Problem, sm_count: int) -> SparseParams:
    t, options, batch = _unpacked(problem.tensors), problem.options, problem.batch
    (outer, tokens, heads, _), k, workers = t.q.shape, t.indices.shape[-1], sm_count // spec.ctas
    token_tiles, blocks = -(-heads // spec.tile_m), max(-(-k // spec.tile_n), 1)
    tiles = outer * tokens * token_tiles
    schedule = static_split(tiles, blocks, workers, spec.overhead, bool(options.batch_invariant))
    capacity = math.prod(t.kv.shape[:2])
    if t.page_table:
        capacity = min(t.page_table.shape[1] * t.kv.shape[1], UNBOUNDED - 1)
    return SparseParams(
        q_latent=Rows.of(_SLOTS.q, t.q),
        q_rotary=Rows.of(_SLOTS.q_rotary, t.q_rotary),
        latent=Rows.of(_SLOTS.kv, t.kv),
        rotary=Rows.of(_SLOTS.kv_rotary, t.kv_rotary),
        pages=Pages.of(_SLOTS.page_table, t.page_table, t.kv),
        final=Result(Rows.of(_SLOTS.out, t.out), Rows.of(_SLOTS.lse, t.lse)),
        partial=_workspace(spec, schedule).partial,
        tasks=TASKS,
        heads=Divisor.of(max(heads, 1)),
        scale=(KEY**-0.5 if options.scale is None else options.scale) * LOG2_E,
        out_scale=options.out_scale,
        q_descale=None,
        kv_descale=None,
        sink=Numbers.of(_SLOTS.sink, t.sink),
        mask=Mask.of(options.causal, None),
        scheduler=schedule,
        variant=None,
        queries=Sequences(batch if t.cu_seqlens_q else outer, tokens, _SLOTS.cu_seqlens_q),
        keys=Sequences(
            requests_with_keys(max(batch, outer), t.page_table), capacity, 0, _SLOTS.seqlens
        ),
        tokens=Divisor.of(max(tokens, 1)),
        token_tiles=Divisor.of(max(token_tiles, 1)),
        indices=Rows.of(_SLOTS.indices, t.indices),
        k=k,
        topk_length=Rows.of(_SLOTS.topk_length, t.topk_length),
        max_score=Rows.of(_SLOTS.max_score, t.max_score),
        streams=tiles <= workers,
    )


def example_params(spec: MlaConfig) -> SparseParams:
    x, indices = (TensorInfo.contiguous(shape, spec.dtype) for shape in ((1, 1, KEY), (1, 1)))
    return _params(spec, Problem(Tensors(x, None, x, None, indices, out=x), Options()), 2)


def plan(problem: Problem, device: Device) -> Plan:
    """For a problem that includes `out` and has passed `check_shapes`."""
    check_kernel_limits(problem)
    t: Any = _unpacked(problem.tensors)
    spec = sparse_spec(device.arch, t.q.dtype, t.q.shape[2], problem.packed)
    params = _params(spec, problem, device.sm_count)
    schedule, workspace = params.scheduler, _workspace(spec, params.scheduler)
    entries = SPLIT_ROUNDS * schedule.workers if schedule.splits else 0
    combiners, combine = workspace.combine(params.final, entries, 1, params.heads, LATENT)
    tensors = *workspace.tensors(t.out, t.lse), *t[:_INPUTS]
    attend = Launch(spec, schedule.workers * spec.ctas, params, tensors)
    merge = Launch(combine_spec(spec.arch, spec.dtype), combiners, combine, tensors)
    return Plan(attend, merge, workspace)


def prepare(problem: Problem, device: Device) -> Call:
    offsets = 2 * LATENT, ROTARY_AT if problem.packed else 2 * LATENT
    return call_of(plan(problem, device), device, problem.tensors, NAMES[:_INPUTS], offsets)
