"""Puts the list kernels before an attention kernel's launches."""

from collections.abc import Mapping
from typing import Any

from cute_core.attention.variants.arguments import check_limits, check_variant
from cute_core.attention.variants.binding import Bound
from cute_core.fast_math import ceil_div
from cute_core.runtime.launch import Plan
from cute_core.runtime.spec import Launch, Spec
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers.by_cost import CLASSES, ONE_CLASS, SortParams, job_tensors
from cute_schedulers.job_sort_spec import SortJobs

from ..workspace import lay_out
from .params import WARPS
from .params_builder import Listing, step_tensors
from .spec import ClassifyBlocks, ListKeyBlocks, ListSteps, classify_params

#: Lists of fewer keys or queries are sorted as if they had so many. They matter little for the
#: balance, and each further class would fetch their neighbours' tensors from memory again.
_SHORT_LIST = 512


def _launch(spec: Spec, params: Any) -> Launch:
    return Launch(spec, max(ceil_div(params.order.size, WARPS), 1), params, {})


def _sort(arch: str, jobs: int, least_cost: int) -> Launch:
    return Launch(SortJobs(arch), CLASSES, SortParams(jobs, least_cost), {})


def _before(plan: Plan, launches: list[Launch], parts: Mapping[str, TensorInfo]) -> Plan:
    """The `parts` follow what the plan has in its workspace."""
    if not plan.launches[0].grid:
        return plan
    sources, size = lay_out(parts, start=plan.workspace_bytes)
    first = [x._replace(tensors=plan.launches[0].tensors) for x in launches]
    first = [x._replace(sources=plan.launches[0].sources) for x in first]
    whole = [
        x._replace(tensors={**x.tensors, **parts}, sources={**x.sources, **sources})
        for x in (*first, *plan.launches)
    ]
    return plan._replace(launches=whole, workspace_bytes=size)


def with_key_lists(plan: Plan, listing: Listing, sorts: bool) -> Plan:
    """For a forward kernel, which takes its tiles `by_cost` if it `sorts`."""
    arch = plan.launches[0].spec.arch
    is_ragged = sorts and listing.call.cu_seqlens_q is not None
    params = listing.key_params(is_ragged, writes_jobs=sorts)
    launches, parts = [_launch(ListKeyBlocks(arch, is_ragged), params)], listing.key_tensors
    if sorts:
        launches.append(_sort(arch, params.order.size, _SHORT_LIST // listing.tile_n))
        parts |= job_tensors(params.order.size)
    return _before(plan, launches, parts)


def with_step_lists(plan: Plan, listing: Listing, tile_m: int) -> Plan:
    """For the backward pass. A deterministic one waits for ranks, so no list may be left stale."""
    arch, call = plan.launches[0].spec.arch, listing.call
    is_ragged = call.cu_seqlens_k is not None
    steps = listing.step_params(is_ragged, tile_m)
    launches = [
        _launch(ListKeyBlocks(arch, False), listing.key_params(False, writes_jobs=False)),
        _launch(ListSteps(arch, is_ragged), steps),
        _sort(arch, steps.order.size, ONE_CLASS if call.deterministic else _SHORT_LIST // tile_m),
    ]
    parts = listing.key_tensors | step_tensors(steps) | job_tensors(steps.order.size)
    return _before(plan, launches, parts)


def list_specs(arch: str, backward: bool = False) -> list[Spec]:
    """Every one that a forward or a backward pass can need."""
    kind = ListSteps if backward else ListKeyBlocks
    return [ListKeyBlocks(arch, False), kind(arch, False), kind(arch, True), SortJobs(arch)]


def classify_launch(
    arch: str,
    variant: Bound,
    tensors: Mapping[str, TensorInfo],
    lengths: tuple[int, int],
    block_size: tuple[int, int],
) -> Launch:
    """It fills `tensors["states"]`. The others are the variant's, `seqused_q` and `seqused_k`."""
    check_limits(variant)
    check_variant(variant, has_work=True, wants_lse=False)
    batch, heads = tensors["states"].shape[:2]
    params = classify_params(variant, batch, heads, lengths, block_size)
    launch = _launch(ClassifyBlocks(arch, variant.program), params)
    return launch._replace(tensors=tensors)
