"""From a call of `mla_decode` to its launches."""

from functools import partial
from itertools import product

from cute_core import Sequences
from cute_core.attention.pages import SHORTEST_RUN
from cute_core.operation import Planner
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Plan
from cute_core.runtime.spec import Launch, Source

from ..heuristics import (
    ROW_CLASSES,
    choose_config,
    heuristics_of,
    narrow_tile,
    narrowings_of,
    row_class,
    sms_for,
)
from ..plan import attention_launch, kept_apart, split_kv_plan
from ..sizes import DTYPES
from .invariant import fold_workspace, plan_with_fold
from .operation import MlaDecode
from .params_builder import make_params, make_scheduler, normalised, workspace_of
from .spec import kernel_spec


def plan(given: MlaDecode, device: Device) -> Plan:
    """Each KV head gets launches of its own. They fill the GPU in turn, and share the workspace."""
    kv_heads = int(given.kv_heads)
    if kv_heads == 1:
        return _plan_head(given, device)
    head_axes = {"q": -2, "q_rotary": -2, "kv_cache": -2, "kv_rotary": -2, "out": -2}
    head_axes |= {"lse": -1, "sink": -1}
    first, steps = {}, {}
    for name, axis in head_axes.items():
        if (x := getattr(given, name)) is not None:
            shape = list(x.shape)
            shape[axis] //= kv_heads
            first[name] = x._replace(shape=tuple(shape))
            steps[name] = shape[axis] * x.strides[axis] * x.element_bytes
    one = _plan_head(given.replace(**first), device)
    launches = [_for_head(x, steps, head) for head in range(kv_heads) for x in one.launches]
    return one._replace(launches=launches)


def _for_head(launch: Launch, steps: dict[str, int], head: int) -> Launch:
    """`steps` are the bytes from one KV head's part of a tensor to the next's."""
    sources = {name: Source(name) for name in steps} | dict(launch.sources)
    moved = {n: Source(x.name, x.offset + head * steps.get(x.name, 0)) for n, x in sources.items()}
    return launch._replace(sources=moved)


def _plan_head(given: MlaDecode, device: Device) -> Plan:
    cache_format = given.cache_format
    call = normalised(given, cache_format)
    _, tokens, heads, _ = call.q.shape
    usual_tokens = tokens
    is_step = True
    choices = [tokens]  # the tokens to choose a kernel for: at this call's sizes, then at others
    if call.cu_seqlens_q:
        usual_tokens = round(tokens / max(call.batch, 1))
        most = max(heuristics_of(device.arch).ragged_rows // max(int(heads), 1), 1)
        # Decode steps have at most a token for each request, and speculative ones as many each.
        is_step = tokens <= call.batch or tokens == usual_tokens * call.batch
        choices = [min(usual_tokens, most) if is_step else most, *range(1, most + 1)]
    if call.batch_invariant:  # nothing but the heads may choose the kernel
        choices = [1]
    gathers = call.page_table is not None and call.kv_cache.shape[1] % SHORTEST_RUN != 0
    spec_for = partial(
        kernel_spec,
        device.arch,
        call.q.dtype,
        gathers=gathers,
        variant=call.variant.program,
        invariant=call.batch_invariant,
        cache_format=cache_format,
    )
    specs = list(map(spec_for, dict.fromkeys(row_class(max(n, 1) * heads) for n in choices)))
    rows = max(usual_tokens, 1) * heads
    pages = call.batch * call.page_table.shape[1] if call.page_table else call.kv_cache.shape[0]
    keys = pages * call.kv_cache.shape[1]
    # Unless the requests are alike, some may have many more than the usual rows.
    most_rows = rows if is_step else tokens * heads
    narrow = narrow_tile(specs[0].config, most_rows, call.batch, keys, device.sm_count)
    spec = spec_for(narrow) if narrow else specs[0]
    specs += [spec_for(x.tile_m) for usual in specs for x in narrowings_of(usual.config)]
    needed = dict.fromkeys([*specs, *(x.combine for x in specs)])
    others = [x for x in needed if x not in (spec, spec.combine)]
    sms = sms_for(spec.config, rows, keys, device.sm_count)
    params = make_params(spec.config, call, rows, sms)
    workers = 0 if 0 in call.out.shape else params.scheduler.workers
    if call.batch_invariant:
        attend = attention_launch(spec, params, given, call, workers)
        return plan_with_fold(attend, spec, device.sm_count)._replace(apart=kept_apart(given))
    return split_kv_plan(
        spec,
        params,
        given,
        call,
        workers=workers,
        workspace=workspace_of(spec.config, params.scheduler),
        entries=params.scheduler.slots,
        slot_step=params.scheduler.gang.value,
    )._replace(others=others)


def largest_workspace(device: Device, batch: int, heads: int, invariant: bool) -> int:
    """Enough for any call with up to `batch` requests, whatever its dtype, tokens and pages.

    No format has wider keys or larger tiles than the usual one.
    """
    if invariant:
        configs = (choose_config(device.arch, dtype, heads, gathers=False) for dtype in DTYPES)
        return max(fold_workspace(x, device.sm_count, batch, heads).bytes for x in configs)
    sizes, requests = [], Sequences(batch, tokens=0)
    for dtype, rows, gathers in product(DTYPES, ROW_CLASSES, (False, True)):
        config = choose_config(device.arch, dtype, rows, gathers)
        scheduler = make_scheduler(
            config,
            requests,
            requests,
            heads=1,
            usual_rows=1,
            sm_count=device.sm_count,
        )
        sizes.append(workspace_of(config, scheduler).bytes)
    return max(sizes)


MLA_DECODE = Planner(MlaDecode, plan)
