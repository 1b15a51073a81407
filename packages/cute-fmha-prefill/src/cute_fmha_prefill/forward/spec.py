"""Which kernels exist, and which of them calls can need."""

from dataclasses import replace
from functools import cache
from itertools import product

from cute_core import UnsupportedDeviceError
from cute_core.attention.combine import workspace as slots
from cute_core.attention.combine.spec import Combine
from cute_core.attention.variants import Variants
from cute_core.attention.variants.binding import programs_of
from cute_core.runtime.checks import expect
from cute_core.runtime.spec import Spec
from cute_core.runtime.tensors import FP8_DTYPES

from .config import ForwardConfig, Kind
from .kernel.sm90 import ForwardSm90
from .kernel.sm100 import ForwardSm100
from .operation import Tensors, check_dtype, check_head_dim

_CHOOSERS = {"sm_90a": ForwardSm90.choose, "sm_100a": ForwardSm100.choose}
ARCHITECTURES = tuple(_CHOOSERS)
#: Kernels exist for these head dims; a smaller one runs in the next, its channels padded by TMA.
HEAD_DIMS = (64, 96, 128, 192, 256)
#: One more kernel takes any call with a larger dim.
WIDEST = 512


@cache
def kernel_spec(
    arch: str,
    dtype: str,
    head_dim: int,
    value_dim: int,
    ragged: bool,
    masked: bool = True,
    kv_dtype: str | None = None,
    variant: str = "",
    large_tile_m: bool = False,
) -> ForwardConfig:
    """The kernel for a call. `masked` and `large_tile_m` only choose among kernels that are all right."""
    if arch not in _CHOOSERS:
        raise UnsupportedDeviceError(
            f"attention has no kernel for {arch}; it runs on sm_90a (H100, H200) and sm_100a (B200)"
        )
    check_dtype("q", dtype)
    kv_dtype, dims = kv_dtype or dtype, (head_dim, value_dim)
    fits = kv_dtype == dtype or (kv_dtype in FP8_DTYPES and dtype not in FP8_DTYPES)
    expect(fits, "k", f"be {dtype} like q, or FP8 under a 16-bit q", kv_dtype, TypeError)
    for name, dim in zip("qv", dims, strict=True):
        check_head_dim(name, dim, dtype, kv_dtype)
    sizes = HEAD_DIMS if max(dims) <= HEAD_DIMS[-1] else (WIDEST,)
    qk_dim, v_dim = (min(size for size in sizes if size >= dim) for dim in dims)
    spec = _CHOOSERS[arch](Kind(dtype, kv_dtype, qk_dim, v_dim, ragged, large_tile_m), masked)
    return replace(spec, variant=variant)


@cache
def serving_spec(
    arch: str,
    dtype: str,
    head_dim: int,
    value_dim: int,
    gathers: bool,
    kv_dtype: str | None = None,
    variant: str = "",
) -> ForwardConfig:
    """The kernel for a call that is paged or may be split."""
    plain = kernel_spec(arch, dtype, head_dim, value_dim, True, True, kv_dtype, variant)
    return replace(plain, serves=True, gathers=gathers)


def combine_spec(spec: ForwardConfig) -> Combine:
    first_slot = slots.SLOTS + Tensors._fields.index("counter")
    return Combine.after(spec.arch, spec.out_dtype, spec.variant, first_slot)


def kernel_specs(
    arch: str,
    *,
    dtype: str,
    head_dim: int,
    value_dim: int | None = None,
    kv_dtype: str | None = None,
    variant: Variants | None = None,
) -> list[Spec]:
    """Every kernel that calls with these dtypes, head dims and this variant can need."""
    shape, found = (arch, dtype, head_dim, head_dim if value_dim is None else value_dim), []
    for program in programs_of(variant):
        choices = product((False, True), repeat=3)
        plain = (kernel_spec(*shape, a, b, kv_dtype, program, c) for c, a, b in choices)
        serving = [serving_spec(*shape, gathers, kv_dtype, program) for gathers in (False, True)]
        found += [*plain, *serving, combine_spec(serving[0])]
    return list(dict.fromkeys(found))
