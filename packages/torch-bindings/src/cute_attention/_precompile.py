"""Fills the kernel cache for a model's shapes."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import torch

import cute_core
import cute_mla_decode
from cute_core import UnsupportedDeviceError
from cute_core.checks import expect
from cute_core.combine import DTYPES as MERGE_DTYPES
from cute_core.combine import Combine
from cute_core.device import device_count, get_device
from cute_core.spec import Spec
from cute_core.tensors import FP8_DTYPES
from cute_core.variants import Variants
from cute_fmha_prefill import ARCHITECTURES, kernel_specs

from ._arguments import dtype_name

HeadDim = int | tuple[int, int]


def default_architectures() -> list[str]:
    """Those of the GPUs present; without a GPU, all that have kernels."""
    present = dict.fromkeys(get_device(ordinal).arch for ordinal in range(device_count()))
    return list(present or ARCHITECTURES)


def prefill_specs(
    arch: str, head_dims: list[HeadDim], dtypes: list[str], kv_dtypes: list[str], variant: Any
) -> list[Spec]:
    specs: list[Spec] = []
    for dim, dtype in product(head_dims, dtypes):
        keys, values = (dim, dim) if isinstance(dim, int) else dim
        for kv_dtype in [dtype] if dtype in FP8_DTYPES else [dtype, *kv_dtypes]:
            shape: dict[str, Any] = {"head_dim": keys, "value_dim": values, "kv_dtype": kv_dtype}
            specs += kernel_specs(arch, dtype=dtype, variant=variant, **shape)
    return specs


def merge_specs(arch: str, dtypes: list[str]) -> list[Spec]:
    """For states of these dtypes, and for float32 states that are merged into them."""
    if arch not in ARCHITECTURES:
        raise UnsupportedDeviceError(f"merge_states has no kernel for {arch}")
    for name in dtypes:
        expect(name in MERGE_DTYPES, "merge_dtypes", f"be among {MERGE_DTYPES}", name, TypeError)
    return [Combine(arch, part, name) for name in dtypes for part in (name, "float32")]


def precompile(
    *,
    head_dims: Iterable[HeadDim] = (128,),
    dtypes: Iterable[torch.dtype] = (torch.bfloat16,),
    kv_dtypes: Iterable[torch.dtype] = (),
    variants: Iterable[Variants | None] = (None,),
    mla_dtypes: Iterable[torch.dtype] = (),
    merge_dtypes: Iterable[torch.dtype] = (),
    architectures: Iterable[str] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compile every kernel that calls with these shapes and dtypes can need. No GPU is needed.

    Args:
        head_dims: For `attention`: each an int, or a pair of the keys' and the values' head dims.
        dtypes: Those of `attention`'s queries.
        kv_dtypes: The types of FP8 cache that its 16-bit queries also meet.
        variants: What `attention` and `mla_decode` get as `variant`, with None for nothing. Of
            their tensors, only the dtype and the number of axes matter.
        mla_dtypes: Those of `mla_decode`'s queries; any heads and page sizes are then covered.
        merge_dtypes: Those of `merge_states`' results.
        architectures: Such as `["sm_90a"]`. By default those of the GPUs present; without a GPU,
            all that have kernels.
        jobs: Processes to compile in; one per core by default.
        progress: Show a progress bar on standard error.

    Returns:
        How many kernels were not in the cache yet.
    """
    dims, chosen, specs = list(head_dims), list(variants), []
    prefill, caches, latent, merged = (
        list(map(dtype_name, x)) for x in (dtypes, kv_dtypes, mla_dtypes, merge_dtypes)
    )
    for arch in default_architectures() if architectures is None else architectures:
        specs += merge_specs(arch, merged)
        for variant in chosen:
            specs += prefill_specs(arch, dims, prefill, caches, variant)
            for name in latent:
                specs += cute_mla_decode.kernel_specs(arch, dtype=name, variant=variant)
    return cute_core.precompile(specs, jobs=jobs, progress=progress)
