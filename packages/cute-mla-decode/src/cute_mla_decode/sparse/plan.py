"""From a call of `sparse_mla` to its launches."""

import math

from cute_core.operation import Planner
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Plan
from cute_schedulers.static_split import SPLIT_ROUNDS

from ..heuristics import narrow_tile, narrowings_of
from ..plan import split_kv_plan
from .operation import SparseMla
from .params_builder import make_params, normalised, workspace_of
from .spec import MlaSparse, kernel_spec


def plan(call: SparseMla, device: Device) -> Plan:
    spec, *others = _kernel_specs(call, device)
    params = make_params(spec.config, call, device.sm_count)
    schedule = params.scheduler
    return split_kv_plan(
        spec,
        params,
        call,
        normalised(spec.config, call),
        workers=schedule.workers,
        workspace=workspace_of(spec.config, schedule),
        entries=SPLIT_ROUNDS * schedule.workers if schedule.splits else 0,
        slot_step=1,
    )._replace(others=others)


def _kernel_specs(call: SparseMla, device: Device) -> list[MlaSparse]:
    """The call's kernel, then those that it can need with other tokens and another `k`."""

    def spec_for(rows: int) -> MlaSparse:
        formats, max_score = (call.cache_format, call.extra_format), call.max_score is not None
        return kernel_spec(device.arch, call.q.dtype, rows, *formats, max_score=max_score)

    heads, tokens = call.q.shape[-2], math.prod(call.q.shape[:-2])
    usual = spec_for(heads)
    if call.batch_invariant:  # nothing but the heads may choose the kernel
        return [usual]
    k = call.indices.shape[-1] + (call.extra_indices.shape[-1] if call.extra_indices else 0)
    narrow = narrow_tile(usual.config, heads, tokens, tokens * k, device.sm_count)
    narrower = [spec_for(x.tile_m) for x in narrowings_of(usual.config)]
    return list(dict.fromkeys([spec_for(narrow) if narrow else usual, usual, *narrower]))


SPARSE_MLA = Planner(SparseMla, plan)
