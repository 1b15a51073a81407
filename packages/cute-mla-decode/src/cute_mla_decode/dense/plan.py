"""From a problem to two launches: the attention kernel, and the combine kernel after it."""

import math
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from cute_core import Sequences, UnsupportedDeviceError
from cute_core.attention.combine.params import Result
from cute_core.attention.combine.spec import Combine
from cute_core.attention.combine.workspace import LSE, OUT, SLOTS, TASKS, Workspace
from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import SHORTEST_RUN, Pages, requests_with_keys
from cute_core.attention.variants import Variants
from cute_core.attention.variants.arguments import Arguments, example
from cute_core.attention.variants.binding import programs_of
from cute_core.device.rows import Rows
from cute_core.device.tma import TokenTiles
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.gpus import Device
from cute_core.runtime.spec import Launch, Pointer, Spec
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers import Balanced, balanced

from ..config import MlaConfig
from ..kernel.sm90 import MlaSm90
from ..kernel.sm100 import MlaSm100
from ..params import Params
from ..sizes import DTYPES, KEY, LATENT, ROTARY, out_dtype
from .operation import Options, Problem, Tensors, check_dtype, check_kernel_limits

_CHOOSERS = {"sm_90a": MlaSm90.choose, "sm_100a": MlaSm100.choose}
ARCHITECTURES = tuple(_CHOOSERS)
#: A request's rows, tokens x heads, are rounded up to one of these to choose a kernel.
ROW_CLASSES = (16, 32, 64, 128)

#: The inputs follow the combine kernel's slots.
_INPUTS = Tensors._fields.index("out")
_SLOTS = Tensors(*map(Pointer, range(SLOTS, SLOTS + _INPUTS)))._replace(out=OUT, lse=LSE)
_VARIANT_SLOT = SLOTS + _INPUTS
_LARGEST_GANG = 8
_RAGGED_ROWS = 64
#: Multiplying a block of keys with this many query rows takes as long as loading it.
_ROWS_PER_LOAD = 170
#: With `batch_invariant`: the slots for each request, and the fewest keys in a piece.
_FIXED_SLOTS, _FIXED_KEYS = 16, 1024


@cache
def kernel_spec(arch: str, dtype: str, rows: int, gathers: bool, variant: str = "") -> MlaConfig:
    if arch not in _CHOOSERS:
        raise UnsupportedDeviceError(
            f"MLA has no kernel for {arch}, only sm_90a (H100, H200) and sm_100a (B200)"
        )
    check_dtype(dtype)
    return replace(_CHOOSERS[arch](dtype, rows, gathers), variant=variant)


def combine_spec(arch: str, dtype: str, variant: str = "") -> Combine:
    return Combine.after(arch, out_dtype(dtype), variant, _VARIANT_SLOT)


def kernel_specs(arch: str, *, dtype: str, variant: Variants | None = None) -> list[Spec]:
    """Every kernel that calls with this dtype and this variant can need."""
    programs = programs_of(variant)
    specs = (kernel_spec(arch, dtype, *x) for x in product(ROW_CLASSES, (False, True), programs))
    return list(dict.fromkeys([*specs, *(combine_spec(arch, dtype, x) for x in programs)]))


def row_class(rows: int) -> int:
    return next((size for size in ROW_CLASSES if size >= rows), ROW_CLASSES[-1])


def _gang(spec: MlaConfig, rows: int, workers: int) -> int:
    """How many tiles should read the same keys at once, for requests of so many rows."""
    tiles = max(-(-rows // spec.tile_m), 1)

    def time(gang: int) -> float:
        per_pass = max(spec.tile_m / (workers // gang), _ROWS_PER_LOAD / workers)
        return -(-tiles // gang) * per_pass

    return min(range(1, min(tiles, workers, _LARGEST_GANG) + 1), key=time)


def _scheduler(
    spec: MlaConfig,
    queries: Sequences,
    keys: Sequences,
    heads: int,
    rows: int,
    fixed: bool,
    sms: int,
) -> Balanced:
    workers = sms // spec.ctas
    gang = _gang(spec, rows, workers)
    return balanced(
        queries,
        keys,
        workers,
        tile_rows=spec.tile_m,
        block_keys=spec.tile_n,
        pack=heads,
        gang=gang,
        overhead=spec.overhead,
        fixed_pieces=1 << (_FIXED_SLOTS // gang // spec.ctas).bit_length() - 1 if fixed else 0,
        fixed_blocks=_FIXED_KEYS // spec.tile_n,
    )


def _workspace(spec: MlaConfig, line: Balanced) -> Workspace:
    """After the schedule's slots, each worker may need one for `Tile.next_segment`."""
    slots = line.slots + (line.workers if spec.segment_blocks else 0)
    return Workspace(slots, spec.tile_m, LATENT)


def largest_workspace(device: Device, batch: int, heads: int, batch_invariant: bool) -> int:
    """Enough for any call with up to `batch` requests, whatever its dtype, tokens and pages."""
    sizes = []
    classes = [row_class(heads)] if batch_invariant else ROW_CLASSES
    for dtype, size, gathers in product(DTYPES, classes, (False, True)):
        spec, requests = kernel_spec(device.arch, dtype, size, gathers), Sequences(batch, 0)
        rows = heads if batch_invariant else 1
        line = _scheduler(spec, requests, requests, 1, rows, batch_invariant, device.sm_count)
        sizes.append(_workspace(spec, line).bytes)
    return max(sizes)


def _unpacked(t: Tensors) -> Tensors:
    """With every part a (batch, token, head, channel) tensor of its own."""

    def cache_rows(x: TensorInfo) -> TensorInfo:
        outer = 2 if t.cu_seqlens_k is None else 1
        return TensorInfo((*x.shape[:outer], 1, x.shape[-1]), (*x.strides[:outer], 0, 1), x.dtype)

    def cut(x: TensorInfo, width: int) -> TensorInfo:
        return x._replace(shape=(*x.shape[:-1], width)).with_rank(4)

    return t._replace(
        q=cut(t.q, LATENT),
        q_rotary=cut(t.q_rotary or t.q, ROTARY),
        kv_cache=cut(cache_rows(t.kv_cache), LATENT),
        kv_rotary=cut(cache_rows(t.kv_rotary or t.kv_cache), ROTARY),
        out=t.out.with_rank(4),
        lse=t.lse and t.lse.with_rank(3),
    )


def _cache_part(spec: MlaConfig, start: Pointer, x: TensorInfo, run: int) -> Rows | TokenTiles:
    return Rows.of(start, x) if spec.gathers else TokenTiles.of(start, x, run)


def _params(spec: MlaConfig, problem: Problem, rows: int, sm_count: int) -> Params:
    """`problem` is unpacked, and its requests usually have `rows` rows."""
    t, options, batch = problem.tensors, problem.options, problem.batch
    (_, tokens, heads, _), page = t.q.shape, t.kv_cache.shape[1]
    width, heads = t.page_table.shape[1] if t.page_table else 1, max(heads, 1)
    run = math.gcd(page if t.page_table else 0, spec.tile_n // spec.ctas)
    queries = Sequences(batch, tokens, _SLOTS.cu_seqlens_q)
    keyed = requests_with_keys(batch, t.page_table)
    keys = Sequences(keyed, min(width * page, UNBOUNDED - 1), _SLOTS.cu_seqlens_k, _SLOTS.seqlens)
    line = _scheduler(spec, queries, keys, heads, rows, options.batch_invariant, sm_count)
    return Params(
        q_latent=Rows.of(_SLOTS.q, t.q),
        q_rotary=Rows.of(_SLOTS.q_rotary, t.q_rotary),
        latent=_cache_part(spec, _SLOTS.kv_cache, t.kv_cache, run),
        rotary=_cache_part(spec, _SLOTS.kv_rotary, t.kv_rotary, run),
        pages=Pages.of(_SLOTS.page_table, t.page_table, t.kv_cache),
        final=Result(Rows.of(_SLOTS.out, t.out), Rows.of(_SLOTS.lse, t.lse)),
        partial=_workspace(spec, line).partial,
        tasks=TASKS,
        heads=Divisor.of(heads),
        scale=(KEY**-0.5 if options.scale is None else options.scale) * LOG2_E,
        out_scale=options.out_scale,
        q_descale=Numbers.of(_SLOTS.q_descale, t.q_descale),
        kv_descale=Numbers.of(_SLOTS.kv_descale, t.kv_descale),
        sink=Numbers.of(_SLOTS.sink, t.sink),
        mask=Mask.of(options.causal, None),
        scheduler=line,
        variant=Arguments.of(problem.variant, _VARIANT_SLOT),
    )


def example_params(spec: MlaConfig) -> Params:
    x = TensorInfo.contiguous((1, 1, 1, KEY), spec.dtype)
    tensors = _unpacked(Tensors(x, None, x, None, out=x))
    return _params(spec, Problem(tensors, Options(), example(spec.variant)), 1, 2)


class Plan(NamedTuple):
    attend: Launch
    combine: Launch
    workspace: Workspace


def plan(problem: Problem, device: Device) -> Plan:
    """For a problem that includes `out` and has passed `check_shapes`."""
    check_kernel_limits(problem)
    t: Any = _unpacked(problem.tensors)
    batch, (_, tokens, heads, _) = problem.batch, t.q.shape
    usual = most = tokens
    if problem.options.batch_invariant:  # nothing but the heads may decide
        usual = most = 1
    elif t.cu_seqlens_q:
        # Its requests' sizes vary from call to call, and the kernel should not.
        usual, most = round(tokens / max(batch, 1)), max(_RAGGED_ROWS // max(heads, 1), 1)
    gathers = t.page_table is not None and t.kv_cache.shape[1] % SHORTEST_RUN != 0
    size, program = row_class(max(most, 1) * heads), problem.variant.program
    spec = kernel_spec(device.arch, t.q.dtype, size, gathers, program)
    params = _params(spec, problem._replace(tensors=t), max(usual, 1) * heads, device.sm_count)
    line, workspace = params.scheduler, _workspace(spec, params.scheduler)
    combiners, combine = workspace.combine(
        params.final, line.slots, line.gang.value, params.heads, LATENT
    )
    tensors = *workspace.tensors(t.out, t.lse), *t[:_INPUTS], *problem.variant.tensors
    attend = Launch(spec, 0 if 0 in t.out.shape else line.workers * spec.ctas, params, tensors)
    merge = combine_spec(spec.arch, spec.dtype, program)
    return Plan(
        attend, Launch(merge, combiners, combine.with_variant(params.variant), tensors), workspace
    )
