"""From a problem to its launches: the kernel, the packing of heads and the order of tiles."""

import math
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from cute_core import Sequences, UnsupportedDeviceError
from cute_core import workspace as slots
from cute_core.combine import Combine, State
from cute_core.device import Device
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.mask import UNBOUNDED, Mask
from cute_core.numbers import Numbers
from cute_core.pages import SHORTEST_RUN, Pages
from cute_core.rows import Rows
from cute_core.spec import Launch, Pointer, Spec
from cute_core.tensors import TensorInfo
from cute_core.tma import ELEMENT_BYTES, TokenTiles
from cute_core.workspace import Workspace
from cute_schedulers import Atomic, LaunchControl, Order, Scheduler, balanced, longest_first, ragged

from .keys import Keys
from .params import Params, Serving
from .problem import (
    Problem,
    Tensors,
    check_dtype,
    check_head_dim,
    check_kernel_limits,
)
from .serving import Line, Queue
from .sm90 import PrefillSm90
from .sm100 import PrefillSm100
from .spec import PrefillSpec

_CHOOSERS = {"sm_90a": PrefillSm90.choose, "sm_100a": PrefillSm100.choose}
ARCHITECTURES = tuple(_CHOOSERS)
#: Kernels exist for these head dims; a smaller one runs in the next, its channels padded by TMA.
HEAD_DIMS = (64, 96, 128, 192, 256)

#: A kernel that serves has the combine kernel's slots before the call's own.
_SLOTS = {
    serves: Tensors(*(Pointer(serves * slots.SLOTS + i) for i in range(len(Tensors._fields))))
    for serves in (False, True)
}
#: The part of L2 that the keys and values of the heads in flight may fill. L2 has two halves,
#: and each keeps its own copy of what its SMs read.
_L2_SHARE = 0.32
#: Up to this many tiles per CTA, dealing them out longest first is as even as a counter makes it.
_DEALT_ROUNDS = 2
#: Splitting is not worth a second launch for so few keys a request.
_FEW_KEYS = 512
#: A ragged batch with this many keys for each query is taken to hold decode steps.
_KEYS_PER_QUERY = 8
#: What starting a piece costs, in key blocks.
_OVERHEAD = 1
#: With `batch_invariant`: the slots for each request, and the fewest key blocks in a piece.
_FIXED_SLOTS, _FIXED_BLOCKS = 32, 8


@cache
def kernel_spec(
    arch: str, dtype: str, head_dim: int, value_dim: int, ragged: bool, masked: bool = True
) -> PrefillSpec:
    """The kernel for a call. Any would be right with or without a mask; some are faster without."""
    if arch not in _CHOOSERS:
        raise UnsupportedDeviceError(
            f"attention has no kernel for {arch}; it runs on sm_90a (H100, H200) and sm_100a (B200)"
        )
    check_dtype("q", dtype)
    check_head_dim("q", head_dim)
    check_head_dim("v", value_dim)
    qk_dim, v_dim = (min(d for d in HEAD_DIMS if d >= dim) for dim in (head_dim, value_dim))
    return _CHOOSERS[arch](dtype, qk_dim, v_dim, ragged, masked)


@cache
def serving_spec(
    arch: str, dtype: str, head_dim: int, value_dim: int, gathers: bool
) -> PrefillSpec:
    """The kernel for a call that is paged or may be split."""
    return replace(
        kernel_spec(arch, dtype, head_dim, value_dim, True), serves=True, gathers=gathers
    )


def kernel_specs(
    arch: str, *, dtype: str, head_dim: int, value_dim: int | None = None
) -> list[Spec]:
    """Every kernel that calls with this dtype and these head dims can need."""
    shape = arch, dtype, head_dim, head_dim if value_dim is None else value_dim
    plain = (kernel_spec(*shape, *choice) for choice in product((False, True), repeat=2))
    serving = (serving_spec(*shape, gathers) for gathers in (False, True))
    return [*dict.fromkeys(plain), *serving, Combine(arch, "float32", dtype)]


def heads_per_tile(spec: PrefillSpec, group: int, tokens: int, requests: int) -> int:
    """How many of a key head's `group` query heads share a tile.

    All of them, unless a divisor of `group` needs fewer tiles: 12 heads leave 8 of 128 rows idle,
    so a long prompt packs 4, and a decode step all 12.
    """

    def tiles(pack: int) -> int:
        per_tile = spec.slab_rows // pack * spec.parts
        blocks = tokens // per_tile + requests if spec.ragged else -(-tokens // per_tile)
        return group // pack * blocks

    divisors = (pack for pack in range(min(group, spec.slab_rows), 0, -1) if group % pack == 0)
    return min(divisors, key=tiles, default=1)


def _order(
    spec: PrefillSpec,
    queries: Sequences,
    keys: Sequences,
    heads: int,
    tokens: int,
    mask: Mask,
    key_bytes: int,
    l2_bytes: int,
) -> Order:
    if spec.ragged:
        l2: dict[str, Any] = {"keys": keys, "key_bytes": key_bytes, "l2_bytes": l2_bytes}
        return ragged(queries, heads, tokens, longest_first=True, padding=True, **l2)
    blocks = -(-queries.tokens // tokens)
    # Unmasked tiles are equally long, so one head at a time is best for L2.
    l2_bytes = 0 if mask.right == UNBOUNDED else l2_bytes
    head_bytes = keys.tokens * key_bytes
    return longest_first(blocks, heads, queries.batch, head_bytes=head_bytes, l2_bytes=l2_bytes)


def _line(
    spec: PrefillSpec,
    queries: Sequences,
    keys: Keys,
    heads: int,
    tokens: int,
    fixed: bool,
    sm_count: int,
) -> Line:
    line = balanced(
        queries,
        keys.requests,
        sm_count // spec.ctas,
        tile_rows=1,
        block_keys=spec.block_keys,
        pack=max(heads, 1),
        overhead=_OVERHEAD,
        fixed_pieces=_FIXED_SLOTS * fixed,
        fixed_blocks=_FIXED_BLOCKS,
    )
    return Line(**vars(line), spans=keys, tile_tokens=Divisor.of(tokens), most=tokens)


def _workspace(spec: PrefillSpec, count: int) -> Workspace:
    return Workspace(count, spec.parts * spec.slab_rows, spec.v_dim)


def largest_workspace(spec: PrefillSpec, device: Device, batch: int, batch_invariant: bool) -> int:
    count = batch * _FIXED_SLOTS if batch_invariant else 2 * (device.sm_count // spec.ctas)
    return _workspace(spec, count).bytes


def _pack(spec: PrefillSpec, problem: Problem) -> int:
    t = problem.tensors
    (tokens, heads), key_heads = t.q.shape[-3:-1], t.k.shape[-2]
    if problem.batch_invariant:  # nothing but the heads may decide
        return heads_per_tile(spec, heads // key_heads, 1, 1)
    if t.cu_seqlens_q is None:
        return heads_per_tile(replace(spec, ragged=False), heads // key_heads, tokens, 1)
    return heads_per_tile(spec, heads // key_heads, tokens, problem.batch)


def _params(spec: PrefillSpec, problem: Problem, sm_count: int, l2_bytes: int) -> Params:
    t, at = problem.tensors, _SLOTS[spec.serves]
    q, k, v, out = (x.with_rank(4) for x in t[:4])
    (_, tokens, heads, dim), key_heads, value_dim = q.shape, k.shape[2], v.shape[3]
    pack, key_rows = _pack(spec, problem), spec.block_keys // spec.ctas
    packs, slab_tokens = max(heads // key_heads // pack, 1), spec.slab_rows // pack
    tile_tokens, mask = slab_tokens * spec.parts, Mask.of(problem.causal, problem.window)
    queries = Sequences(problem.batch, tokens, at.cu_seqlens_q, at.seqused_q)
    room = min(k.shape[1] * (t.page_table.shape[1] if t.page_table else 1), UNBOUNDED - 1)
    requests = Sequences(problem.batch, room, at.cu_seqlens_k, at.seqused_k)
    run = math.gcd(k.shape[1] if t.page_table else 0, key_rows)
    aligned = Divisor.of(run if t.page_table and not spec.gathers else 1) if spec.serves else None
    keys = Keys(requests, at.seqstart_k if spec.serves else None, mask, aligned)
    key_bytes = max((dim + value_dim) * ELEMENT_BYTES // packs, 1)
    l2_bytes = int(l2_bytes * _L2_SHARE)
    order = _order(spec, queries, requests, heads // pack, tile_tokens, mask, key_bytes, l2_bytes)
    scheduler: Scheduler | Serving
    if spec.serves:
        line = _line(
            spec, queries, keys, heads // pack, tile_tokens, problem.batch_invariant, sm_count
        )
        queue = Queue(**vars(order)).replace(size=order.size if tokens > tile_tokens else 0)
        pages, partial = (
            Pages.of(at.page_table, t.page_table, k),
            _workspace(spec, line.slots).partial,
        )
        scheduler = Serving(pages, line, queue, at.counter, partial, slots.JOBS, dim)
    else:
        dispatch = LaunchControl() if spec.ctas > 1 else Atomic(sm_count, at.counter)
        scheduler = Scheduler(order, dispatch, sharers=spec.ctas)
    return Params(
        q=TokenTiles.of(at.q, q, slab_tokens, pack),
        k=Rows.of(at.k, k) if spec.gathers else TokenTiles.of(at.k, k, run),
        v=Rows.of(at.v, v)
        if spec.gathers
        else TokenTiles.of(at.v, v, run if spec.serves else spec.block_keys),
        out=TokenTiles.of(at.out, out, slab_tokens, pack)
        if spec.stores_by_tma
        else Rows.of(at.out, out),
        lse=Rows.of(at.lse, t.lse and t.lse.with_rank(3)),
        value_dim=value_dim,
        scale=(dim**-0.5 if problem.scale is None else problem.scale) * LOG2_E,
        sink=Numbers.of(at.sink, t.sink) if spec.serves else None,
        queries=queries,
        keys=keys,
        pack=Divisor.of(pack),
        packs=Divisor.of(packs),
        scheduler=scheduler,
    )


def example_params(spec: PrefillSpec) -> Params:
    x = TensorInfo.contiguous((1, 1, 1, spec.qk_dim), spec.dtype)
    return _params(spec, Problem(Tensors(x, x, x, x), False, None, None), 2, 0)


def _may_split(spec: PrefillSpec, problem: Problem, sm_count: int) -> bool:
    """Whether the shapes suggest decode steps, or too few tiles for the SMs."""
    t, pack = problem.tensors, _pack(spec, problem)
    tokens, keys = (math.prod(x.shape[:-2]) for x in (t.q, t.k))
    per_tile = spec.slab_rows // pack * spec.parts
    if t.k.shape[-3] <= _FEW_KEYS:
        return False
    if t.cu_seqlens_q is not None:
        blocks = max(tokens // per_tile, problem.batch)
        has_steps = keys >= _KEYS_PER_QUERY * tokens or tokens <= problem.batch * per_tile // 4
    else:
        blocks, has_steps = problem.batch * -(-t.q.shape[1] // per_tile), t.q.shape[1] <= per_tile
    return has_steps or 2 * blocks * (t.q.shape[-2] // pack) <= sm_count // spec.ctas


class Plan(NamedTuple):
    attend: Launch
    combine: Launch | None = None
    workspace: Workspace | None = None
    others: tuple[Spec, ...] = ()  # the kernels that the same call can need with other lengths
    wants_counter: bool = False  # one would balance the tiles better than dealing them out does


def plan(problem: Problem, device: Device, has_workspace: bool = True) -> Plan:
    """For a problem that includes `out` and has passed `check_shapes`."""
    t = problem.tensors
    check_kernel_limits(problem)
    masked = Mask.of(problem.causal, problem.window) != Mask()
    shape = device.arch, t.q.dtype, t.q.shape[-1], t.v.shape[-1]
    spec = kernel_spec(*shape, t.cu_seqlens_q is not None, masked)
    gathers = t.page_table is not None and t.k.shape[1] % SHORTEST_RUN != 0
    serving = serving_spec(*shape, gathers)
    if t.page_table or t.seqstart_k or t.sink or problem.batch_invariant:
        return _serving_plan(serving, problem, device)
    if has_workspace and _may_split(spec, problem, device.sm_count):
        return _serving_plan(serving, problem, device)._replace(others=(spec,))
    others = (serving, Combine(spec.arch, "float32", spec.dtype)) if has_workspace else ()
    params = _params(spec, problem, device.sm_count, device.l2_bytes)
    launch = Launch(spec, 0 if 0 in t.out.shape else params.scheduler.grid, params, t)
    uneven = any(x is not None for x in (t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.seqused_k))
    many = params.scheduler.order.size > (1 if uneven else _DEALT_ROUNDS) * launch.grid
    return Plan(launch, others=others, wants_counter=many and spec.ctas == 1)


def _serving_plan(spec: PrefillSpec, problem: Problem, device: Device) -> Plan:
    t = problem.tensors
    params = _params(spec, problem, device.sm_count, device.l2_bytes)
    line, out, lse = params.scheduler.line, t.out.with_rank(4), t.lse and t.lse.with_rank(3)
    workspace, merged = (
        _workspace(spec, line.slots),
        State(Rows.of(slots.OUT, out), Rows.of(slots.LSE, lse)),
    )
    combiners, combine = workspace.combine(merged, line.slots, 1, params.pack, params.value_dim)
    tensors = *workspace.tensors(out, lse), *t
    attend = Launch(spec, 0 if 0 in out.shape else line.workers * spec.ctas, params, tensors)
    merge = Launch(Combine(spec.arch, "float32", spec.dtype), combiners, combine, tensors)
    return Plan(attend, merge, workspace, (), params.scheduler.queue.size > 0 and spec.ctas == 1)
