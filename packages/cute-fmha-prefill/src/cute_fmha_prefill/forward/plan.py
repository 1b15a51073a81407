"""From a problem to its launches."""

import math
from functools import partial
from typing import NamedTuple

from cute_core.attention.combine import workspace as slots
from cute_core.attention.combine.params import Result
from cute_core.attention.combine.workspace import Workspace
from cute_core.attention.mask import Mask
from cute_core.attention.pages import SHORTEST_RUN
from cute_core.device.rows import Rows
from cute_core.runtime.gpus import Device
from cute_core.runtime.spec import Launch, Spec

from .config import ForwardConfig
from .operation import Problem, check_kernel_limits
from .params_builder import make_params, pack_of, workspace_of
from .spec import combine_spec, kernel_spec, serving_spec

#: Up to this many tiles per CTA, dealing them out longest first is as even as a counter makes it.
_DEALT_ROUNDS = 2
#: Splitting is not worth a second launch for so few keys a request.
_FEW_KEYS = 512
#: A ragged batch with this many keys for each query is taken to hold decode steps.
_KEYS_PER_QUERY = 8
#: What a score costs in a tall tile, relative to the others. `tune_forward.py` measures it.
_TALL_COST = 0.9
#: Tiles of different lengths, longest first, leave this much of a round idle.
_UNEVEN_TAIL = 0.3


def _time(spec: ForwardConfig, problem: Problem, sm_count: int) -> float:
    """In scores for the busiest SM, if all requests are alike."""
    t, pack, batch = problem.tensors, pack_of(spec, problem), max(problem.batch, 1)
    tokens, keys = (max(math.prod(x.shape[:-2]) / batch, 1) for x in (t.q, t.k))
    mask, per_tile = Mask.of(problem.causal, problem.window), spec.tile_m // pack
    blocks = tokens / per_tile + 0.5 if spec.ragged else math.ceil(tokens / per_tile)
    rounds = batch * blocks * (t.q.shape[-2] // pack) / sm_count
    seen = min(keys, mask.left + mask.right + per_tile)
    hidden = min(tokens / keys, 1) / 2 if seen == keys and mask != Mask() else 0
    uneven = max(1, rounds * (1 - hidden) + _UNEVEN_TAIL)
    rounds = uneven if spec.ragged else min(uneven if hidden > 0.1 else math.inf, math.ceil(rounds))
    return rounds * spec.tile_m * (seen + spec.tile_n / 2)


def _may_split(spec: ForwardConfig, problem: Problem, sm_count: int) -> bool:
    """Whether the shapes suggest decode steps, or too few tiles for the SMs."""
    t, pack = problem.tensors, pack_of(spec, problem)
    tokens, keys = (math.prod(x.shape[:-2]) for x in (t.q, t.k))
    per_tile = spec.tile_m // pack * spec.parts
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


def specs_of(
    problem: Problem, device: Device
) -> tuple[ForwardConfig, ForwardConfig, ForwardConfig]:
    """The plain kernel, its tall form and the one that serves, if the problem suits them."""
    check_kernel_limits(problem)
    t, masked = problem.tensors, Mask.of(problem.causal, problem.window) != Mask()
    gathers = t.page_table is not None and t.k.shape[1] % SHORTEST_RUN != 0
    shape = device.arch, t.q.dtype, t.q.shape[-1], t.v.shape[-1]
    rest = problem.kv_dtype, problem.variant.program
    plain = partial(kernel_spec, *shape, t.cu_seqlens_q is not None, masked, *rest)
    return plain(False), plain(True), serving_spec(*shape, gathers, *rest)


def plan(
    problem: Problem, device: Device, has_workspace: bool = True, whole: Problem | None = None
) -> Plan:
    """For a problem that includes `out` and has passed `check_shapes`.

    It may be some of the value channels of a `whole` one.
    """
    t = problem.tensors
    spec, large_tile_m, serving = specs_of(whole or problem, device)
    if t.page_table or t.seqstart_k or t.sink or problem.batch_invariant:
        return _serving_plan(serving, problem, device)
    if has_workspace and _may_split(spec, problem, device.sm_count):
        return _serving_plan(serving, problem, device)._replace(others=(spec, large_tile_m))
    others = spec, large_tile_m, *((serving, combine_spec(serving)) if has_workspace else ())
    if large_tile_m != spec:
        short_time, tall_time = (_time(x, problem, device.sm_count) for x in (spec, large_tile_m))
        spec = large_tile_m if _TALL_COST * tall_time < short_time else spec
    params = make_params(spec, problem, device.sm_count, device.l2_bytes)
    launch = Launch(spec, 0 if 0 in t.out.shape else params.scheduler.grid, params, problem.slots)
    uneven = any(x is not None for x in (t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.seqused_k))
    many = params.scheduler.order.size > (1 if uneven else _DEALT_ROUNDS) * launch.grid
    return Plan(launch, others=others, wants_counter=many and spec.ctas == 1)


def _serving_plan(spec: ForwardConfig, problem: Problem, device: Device) -> Plan:
    t = problem.tensors
    params = make_params(spec, problem, device.sm_count, device.l2_bytes)
    line, out, lse = params.scheduler.line, t.out.with_rank(4), problem.batched_lse
    workspace = workspace_of(spec, line.slots)
    merged = Result(Rows.of(slots.OUT, out), Rows.of(slots.LSE, lse), 1 + problem.paired_lse)
    combiners, combine = workspace.combine(
        merged, line.slots, line.gang.value, params.pack, params.value_dim
    )
    tensors = *workspace.tensors(out, lse), *problem.slots
    attend = Launch(spec, 0 if 0 in out.shape else line.workers * spec.ctas, params, tensors)
    merge = Launch(combine_spec(spec), combiners, combine.with_variant(params.variant), tensors)
    return Plan(attend, merge, workspace, (), params.scheduler.queue.size > 0 and spec.ctas == 1)
