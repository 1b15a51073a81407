"""Fills the kernel cache for a model's shapes."""

from collections.abc import Iterable

import torch

import cute_core
import cute_mla_decode
from cute_core import UnsupportedDeviceError
from cute_core.checks import expect
from cute_core.combine import DTYPES as MERGE_DTYPES
from cute_core.combine import Combine
from cute_core.device import device_count, get_device
from cute_core.spec import Spec
from cute_fmha_prefill import ARCHITECTURES, kernel_specs

from ._arguments import dtype_name

HeadDim = int | tuple[int, int]


def default_architectures() -> list[str]:
    """Those of the GPUs present; without a GPU, all that have kernels."""
    present = dict.fromkeys(get_device(ordinal).arch for ordinal in range(device_count()))
    return list(present or ARCHITECTURES)


def prefill_specs(arch: str, head_dims: list[HeadDim], dtypes: list[str]) -> list[Spec]:
    pairs = [(dim, dim) if isinstance(dim, int) else dim for dim in head_dims]
    found = (
        spec
        for name in dtypes
        for pair in pairs
        for spec in kernel_specs(arch, dtype=name, head_dim=pair[0], value_dim=pair[1])
    )
    return list(dict.fromkeys(found))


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
    mla_dtypes: Iterable[torch.dtype] = (),
    merge_dtypes: Iterable[torch.dtype] = (),
    architectures: Iterable[str] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compile every kernel that calls with these shapes and dtypes can need. No GPU is needed.

    Args:
        head_dims: For `attention`: each an int, or a pair of the keys' and the values' head dims.
        dtypes: For `attention`: `torch.bfloat16`, `torch.float16` or both.
        mla_dtypes: Those of `mla_decode`'s queries; any heads and page sizes are then covered.
        merge_dtypes: Those of `merge_states`' results.
        architectures: Such as `["sm_90a"]`. By default those of the GPUs present; without a GPU,
            all that have kernels.
        jobs: Processes to compile in; one per core by default.
        progress: Show a progress bar on standard error.

    Returns:
        How many kernels were not in the cache yet.
    """
    dims, specs = list(head_dims), []
    prefill, latent, merged = (list(map(dtype_name, x)) for x in (dtypes, mla_dtypes, merge_dtypes))
    for arch in default_architectures() if architectures is None else architectures:
        specs += [*prefill_specs(arch, dims, prefill), *merge_specs(arch, merged)]
        specs += [s for name in latent for s in cute_mla_decode.kernel_specs(arch, dtype=name)]
    return cute_core.precompile(specs, jobs=jobs, progress=progress)
