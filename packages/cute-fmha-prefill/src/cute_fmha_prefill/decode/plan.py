"""From a decode step to its one launch."""

from collections.abc import Sequence

from cute_core.fast_math import ceil_div
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Plan
from cute_core.runtime.spec import Launch
from cute_core.runtime.tensors import TensorInfo

from ..block_lists.plan import with_key_lists
from ..operation import Attention
from .heuristics import HEURISTICS, is_mostly_steps, rows_of_a_step, rows_with_one_list, tile_rows
from .params import Params
from .params_builder import listing_of, make_params, workspace_bytes
from .spec import FmhaDecode


def plan_step(specs: Sequence[FmhaDecode], call: Attention, device: Device) -> Plan | None:
    """For a whole call. None if it suits none of these kernels."""
    if call.has_block_mask:
        return _plan_listed_step(specs, call, device)
    by_rows, rows = {x.config.tile_m: x for x in specs}, rows_of_a_step(call)
    if not rows or not (tile_m := tile_rows(list(by_rows), call, device, rows)):
        return None
    spec = by_rows[tile_m]
    return _plan(spec, call, make_params(spec.config, call, device, ceil_div(rows, tile_m)))


def _plan_listed_step(specs: Sequence[FmhaDecode], call: Attention, device: Device) -> Plan | None:
    rows = rows_with_one_list(call)
    spec = next((x for x in specs if rows and rows <= x.config.tile_m), None)
    if spec is None:
        return None
    plan = _plan(spec, call, params := make_params(spec.config, call, device))
    return with_key_lists(plan, listing_of(call, params.line), sorts=False)


def plan_short_requests(
    specs: Sequence[FmhaDecode], call: Attention, device: Device
) -> tuple[Plan, int] | None:
    """For the decode steps in a mixed batch. Also returns the most tokens that those have."""
    group, mostly = call.q.shape[-2] // call.k.shape[-2], is_mostly_steps(call, device.arch)
    rows = group * (ceil_div(call.q.shape[0], call.batch) if mostly else 1)
    # Steps beside a chunk may be speculative too, so prefer 16 rows.
    spec = next((x for x in (*specs[1:], specs[0]) if 0 < rows <= x.config.tile_m), None)
    if spec is None:
        return None
    most_tokens = HEURISTICS[device.arch].mixed_rows // group
    params = make_params(spec.config, call, device, most_tokens=most_tokens, leaves_room=not mostly)
    return _plan(spec, call, params), most_tokens


def _plan(spec: FmhaDecode, call: Attention, params: Params) -> Plan:
    warps = params.teams << params.team_log2
    grid = 0 if 0 in call.out.shape else ceil_div(warps, spec.config.warps)
    size = workspace_bytes(spec.config, params)
    tensors = call.given() | {"workspace": TensorInfo.contiguous((size,), "uint8")}
    return Plan([Launch(spec, grid, params, tensors)], workspace_bytes=size)
