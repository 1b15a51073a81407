"""Which kernels a problem needs, and their launches."""

import math
from dataclasses import replace
from itertools import accumulate, combinations
from typing import NamedTuple

from cute_core import UnsupportedDeviceError
from cute_core.attention.variants import Variants
from cute_core.attention.variants.binding import bind
from cute_core.runtime.checks import expect
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Call, Source, Step
from cute_core.runtime.spec import Launch, Spec

from ..forward.operation import check_head_dim
from .config import BackwardConfig
from .kernel import sm90, sm100
from .operation import REQUIRED, Problem, Tensors, check, check_dtype, check_variant
from .params_builder import make_layout
from .row_params import PostprocessSpec, PreprocessSpec

_CHIPS = {"sm_90a": sm90.choices, "sm_100a": sm100.choices}
_ALIGN = 256


def kernel_spec(
    arch: str, dtype: str, head_dim: int, value_dim: int, variant: str = ""
) -> BackwardConfig:
    """The first main kernel that holds these dims; TMA pads their channels."""
    if arch not in _CHIPS:
        raise UnsupportedDeviceError(
            f"attention has no backward kernel for {arch}; it has them for {' and '.join(_CHIPS)}"
        )
    check_dtype("q", dtype)
    check_variant(variant)
    specs = _CHIPS[arch](dtype, bool(variant))
    for name, dim, most in (("q", head_dim, specs[-1].qk_dim), ("v", value_dim, specs[-1].v_dim)):
        check_head_dim(name, dim, dtype, dtype)
        wanted = f"have a head dim of at most {most} for a backward pass on {arch}"
        expect(dim <= most, name, wanted, dim, NotImplementedError)
    spec = next(x for x in specs if x.qk_dim >= head_dim and x.v_dim >= value_dim)
    return replace(spec, variant=variant)


def head_dims(arch: str) -> list[tuple[int, int]]:
    """Those of the keys and of the values, for each main kernel."""
    return [(spec.qk_dim, spec.v_dim) for spec in _CHIPS[arch]("bfloat16", False)]


def with_ends(spec: BackwardConfig) -> list[Spec]:
    return [PreprocessSpec(spec.arch, spec.dtype), spec, PostprocessSpec(spec.arch, spec.dtype)]


def backward_kernel_specs(
    arch: str,
    *,
    dtype: str,
    head_dim: int,
    value_dim: int | None = None,
    variant: Variants | None = None,
) -> list[Spec]:
    """Every kernel that a backward pass with this dtype, these dims and this variant can need."""
    dims = head_dim, head_dim if value_dim is None else value_dim
    return with_ends(kernel_spec(arch, dtype, *dims, bind(variant, None)[0].program))


class Plan(NamedTuple):
    launches: list[Launch]
    offsets: list[int]  # of the workspace's parts
    workspace_bytes: int


def plan(problem: Problem, device: Device, spec: BackwardConfig | None = None) -> Plan:
    """A `spec` is for trying other tiles than the usual ones."""
    check(problem)
    t, variant = problem.tensors, problem.variant
    dims = t.q.shape[-1], t.v.shape[-1]
    spec = spec or kernel_spec(device.arch, t.q.dtype, *dims, variant.program)
    before, main, after, parts = make_layout(spec, problem, device)
    tiles = 0 if 0 in t.k.shape else main.dense_order.size + main.ragged_order.size
    grids = max(before.section.ctas, 1), min(tiles, device.sm_count), after.grid
    tensors = *t, *parts, *variant.tensors
    each = zip(with_ends(spec), grids, (before, main, after), strict=True)
    sizes = (-(-math.prod(x.shape) * x.element_bytes // _ALIGN) * _ALIGN for x in parts)
    *offsets, total = accumulate(sizes, initial=0)
    return Plan([Launch(*launch, tensors) for launch in each], offsets, total)


def prepare(problem: Problem, device: Device, spec: BackwardConfig | None = None) -> Call:
    launches, offsets, size = plan(problem, device, spec)
    parts = (Source("workspace", offset) for offset in offsets)
    sources = *map(Source, Tensors._fields), *parts, *map(Source, problem.variant.names)
    sized = [name for name in REQUIRED if 0 not in getattr(problem.tensors, name).shape]
    apart = [(b, a, f"not overlap {a}") for a, b in combinations(sized, 2) if b in REQUIRED[-3:]]
    return Call(device, [Step(x, sources) for x in launches], (*sized, "workspace"), apart, size)
