"""From a call of `attention` to its launches."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cute_core.attention.combine.params import Result
from cute_core.attention.combine.spec import Combine
from cute_core.attention.mask import Mask
from cute_core.attention.pages import SHORTEST_RUN
from cute_core.device.rows import Rows
from cute_core.operation import Planner
from cute_core.runtime.checks import expect
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Apart, Plan
from cute_core.runtime.spec import Launch, Source

from .. import decode
from ..block_lists.params_builder import Listing, heads_alike
from ..block_lists.plan import list_specs, with_key_lists
from ..operation import Attention
from .config import ForwardConfig
from .heuristics import faster_tile, has_long_prefill, is_short, may_split, wants_counter
from .invariant import must_gather, plan_with_fold
from .params_builder import make_params, workspace_of
from .spec import FmhaForward, block_sparse_spec, invariant_specs, kernel_spec, split_kv_specs


class Kernels(NamedTuple):
    """Those among which a call's lengths and batch size decide."""

    usual: FmhaForward
    large: FmhaForward  # with the larger tile, if there is one
    short: FmhaForward  # with the smaller `tile_n`, likewise
    splitting: FmhaForward
    combine: Combine
    decoding: list[decode.FmhaDecode]


def plan(call: Attention, device: Device) -> Plan:
    q, out, found = call.q, call.out, _kernels_for(call, device)
    axes = zip(q.shape, q.strides, out.strides, strict=True)
    has_rows_of_q = q.dtype == out.dtype and all(a == b or n == 1 for n, a, b in axes)
    apart = [Apart("out", name, "not overlap k or v") for name in ("k", "v")]
    apart += [Apart("out", "q", "not overlap q, unless it is q", may_coincide=has_rows_of_q)]
    return found._replace(apart=[*apart, *found.apart])


def _kernels_for(call: Attention, device: Device) -> Plan:
    shape = device.arch, call.q.dtype, int(call.q.shape[-1]), int(call.v.shape[-1])
    fixed: dict[str, Any] = {"kv_dtype": call.kv_dtype, "variant": call.variant.program}
    paged = call.page_table is not None
    gathers = paged and call.k.shape[1] % SHORTEST_RUN != 0
    if call.has_block_mask:
        # Left padding would put the mask's blocks across the runs that TMA loads from a page.
        return _block_sparse(
            shape, fixed, gathers or (paged and bool(call.seqstart_k)), call, device
        )
    masked, ragged = Mask.of(call.causal, call.window) != Mask(), call.cu_seqlens_q is not None
    choices: dict[str, Any] = fixed | {
        "ragged": ragged,
        "masked": masked,
        "paged": paged,
        "gathers": gathers,
    }
    usual, large = (kernel_spec(*shape, large_tile_m=x, **choices) for x in (False, True))
    short = kernel_spec(*shape, short=True, **choices)
    no_lse = kernel_spec(*shape, large_tile_m=True, has_lse=False, **choices)
    plain = [usual, large, short] + [no_lse] * (no_lse != large)
    large = large if call.lse or call.sink else no_lse
    splitting, combine = split_kv_specs(*shape, gathers=gathers, **fixed)
    kernels = Kernels(usual, large, short, splitting, combine, decode.decode_specs(*shape, **fixed))
    if call.batch_invariant:
        expect(call.workspace is not None, "workspace", "be given with batch_invariant", None)
        specs = invariant_specs(*shape, gathers=must_gather(splitting.config, call), **fixed)
        return _by_slices(partial(_invariant_plan, *specs), usual.config, call, device)
    # PyTorch's calls always have a workspace: it is allocated once its size is known.
    if call.workspace is None:
        return _unsplit(kernels, call, device)._replace(others=plain)
    others = [*plain, splitting, combine, *kernels.decoding]
    return _choose(kernels, call, device)._replace(others=others)


def _block_sparse(
    shape: tuple[str, str, int, int],
    fixed: dict[str, Any],
    gathers: bool,
    call: Attention,
    device: Device,
) -> Plan:
    rows = call.block_queries * heads_alike(call)
    spec = block_sparse_spec(*shape, call.block_keys, rows, gathers=gathers, **fixed)
    decoding = decode.decode_specs(*shape, block_sparse=True, **fixed)
    others = [spec, *decoding, *list_specs(device.arch)]
    if step := decode.plan_step(decoding, call, device):
        return step._replace(others=others)
    plan = _by_slices(partial(_whole_plan, spec, 0), spec.config, call, device)
    params: Any = plan.launches[0].params
    listing = Listing(call, params.queries, params.keys, spec.config.tile_n)
    plan = with_key_lists(plan, listing, sorts=True)
    return plan._replace(wants_counter=spec.config.ctas == 1, others=others)


def _choose(kernels: Kernels, call: Attention, device: Device) -> Plan:
    config = kernels.usual.config
    can_share = config.follows_decode and call.counter and config.v_dim >= call.v.shape[-1]
    step = decode.plan_step(kernels.decoding, call, device)
    if step and not (can_share and decode.may_hide_a_chunk(call, device.arch)):
        return step
    if not step and not may_split(config, call, device.sm_count):
        return _unsplit(kernels, call, device)
    shares = can_share and (step or has_long_prefill(config, call, device.sm_count))
    if shares and (found := decode.plan_short_requests(kernels.decoding, call, device)):
        steps, tokens = found
        launches = [*steps.launches, *_unsplit(kernels, call, device, tokens).launches]
        return steps._replace(launches=launches, wants_counter=True)
    return _by_slices(
        partial(_split_plan, kernels.splitting, kernels.combine), config, call, device
    )


def _unsplit(kernels: Kernels, call: Attention, device: Device, decoded_tokens: int = 0) -> Plan:
    config = faster_tile(kernels.usual.config, kernels.large.config, call, device.sm_count)
    if kernels.short != kernels.usual and is_short(kernels.usual.config, call, device.sm_count):
        config = kernels.short.config
    plan_slice = partial(_whole_plan, FmhaForward(device.arch, config), decoded_tokens)
    return _by_slices(plan_slice, config, call, device)


def _by_slices(
    plan_slice: Callable[[Attention, Device, int], Plan],
    config: ForwardConfig,
    call: Attention,
    device: Device,
) -> Plan:
    """Values that are wider than a kernel's take a launch for each slice of their channels."""
    value_dim, width = int(call.v.shape[-1]), config.v_dim
    slices = []
    for first in range(0, value_dim, width):
        channels = min(value_dim - first, width)
        v, out = (x._replace(shape=(*x.shape[:-1], channels)) for x in (call.v, call.out))
        slices.append(plan_slice(call.replace(v=v, out=out), device, first))
    keeps_q = Apart("out", "q", f"not be q for values wider than {width} on this GPU")
    return slices[0]._replace(
        launches=[x for one in slices for x in one.launches],
        apart=[keeps_q] * (len(slices) > 1),
    )


def _launch(spec: FmhaForward, grid: int, params: Any, call: Attention, channel: int) -> Launch:
    sources = {
        name: Source(name, offset=channel * getattr(call, name).element_bytes)
        for name in ("v", "out")
    }
    return Launch(spec, 0 if 0 in call.out.shape else grid, params, call.given(), sources)


def _whole_plan(
    spec: FmhaForward, decoded_tokens: int, call: Attention, device: Device, first_channel: int
) -> Plan:
    params = make_params(spec.config, call, device, first_channel, decoded_tokens)
    launch = _launch(spec, params.scheduler.grid, params, call, first_channel)
    pack, rows = params.pack.value, params.q.tokens * params.pack.value
    return Plan(
        [launch], wants_counter=wants_counter(spec.config, call, pack, rows, device.sm_count)
    )


def _split_plan(
    spec: FmhaForward, combine: Combine, call: Attention, device: Device, first_channel: int
) -> Plan:
    params = make_params(spec.config, call, device, first_channel)
    line = params.scheduler.line
    workspace = workspace_of(spec.config, line.slots)
    launches = workspace.launches(
        _launch(spec, line.workers * spec.config.ctas, params, call, first_channel),
        combine,
        merged=Result(
            Rows.of(call.pointers.out, call.out.with_rank(4)), params.lse, call.lse_words
        ),
        entries=line.slots,
        slot_step=line.gang.value,
        heads=params.pack,
        channels=params.value_dim,
        variant=params.variant,
    )
    has_queue = params.scheduler.queue.size > 0 and spec.config.ctas == 1
    return Plan(launches, workspace_bytes=workspace.bytes, wants_counter=has_queue)


def _invariant_plan(
    spec: FmhaForward, fold: Combine, call: Attention, device: Device, first_channel: int
) -> Plan:
    params = make_params(spec.config, call, device, first_channel)
    grid = params.scheduler.line.workers * spec.config.ctas
    return plan_with_fold(_launch(spec, grid, params, call, first_channel), fold, call, device)


ATTENTION = Planner(Attention, plan)
