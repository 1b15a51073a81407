"""From a call of `mla_decode` to its launches."""

from itertools import product

from cute_core import Sequences
from cute_core.attention.pages import SHORTEST_RUN
from cute_core.operation import Planner
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Plan

from ..heuristics import ROW_CLASSES, choose_config, heuristics_of
from ..plan import split_kv_plan
from ..sizes import DTYPES
from .operation import MlaDecode
from .params_builder import make_params, make_scheduler, normalised, workspace_of
from .spec import kernel_spec


def plan(given: MlaDecode, device: Device) -> Plan:
    call = normalised(given)
    _, tokens, heads, _ = call.q.shape
    usual_tokens = most_tokens = tokens
    if call.batch_invariant:  # nothing but the heads may decide
        usual_tokens = most_tokens = 1
    elif call.cu_seqlens_q:
        usual_tokens = round(tokens / max(call.batch, 1))
        most_tokens = heuristics_of(device.arch).ragged_rows // max(heads, 1)
    gathers = call.page_table is not None and call.kv_cache.shape[1] % SHORTEST_RUN != 0
    most_rows = max(most_tokens, 1) * heads
    spec = kernel_spec(device.arch, call.q.dtype, most_rows, gathers, call.variant.program)
    params = make_params(spec.config, call, max(usual_tokens, 1) * heads, device.sm_count)
    return split_kv_plan(
        spec,
        params,
        given,
        call,
        workers=0 if 0 in call.out.shape else params.scheduler.workers,
        workspace=workspace_of(spec.config, params.scheduler),
        entries=params.scheduler.slots,
        slot_step=params.scheduler.gang.value,
    )


def largest_workspace(device: Device, batch: int, heads: int, invariant: bool) -> int:
    """Enough for any call with up to `batch` requests, whatever its dtype, tokens and pages."""
    sizes, requests = [], Sequences(batch, tokens=0)
    for dtype, rows, gathers in product(
        DTYPES, [heads] if invariant else ROW_CLASSES, (False, True)
    ):
        config = choose_config(device.arch, dtype, rows, gathers)
        scheduler = make_scheduler(
            config,
            requests,
            requests,
            heads=1,
            usual_rows=heads if invariant else 1,
            invariant=invariant,
            sm_count=device.sm_count,
        )
        sizes.append(workspace_of(config, scheduler).bytes)
    return max(sizes)


MLA_DECODE = Planner(MlaDecode, plan)
