"""Fills the kernel cache for a model's shapes."""

from collections.abc import Iterable

import torch

import cute_core
from cute_core.device import device_count, get_device
from cute_fmha_prefill import ARCHITECTURES, kernel_specs
from cute_fmha_prefill.spec import PrefillSpec

from ._arguments import dtype_name

HeadDim = int | tuple[int, int]


def default_architectures() -> list[str]:
    """Those of the GPUs present; without a GPU, all that have kernels."""
    present = dict.fromkeys(get_device(ordinal).arch for ordinal in range(device_count()))
    return list(present or ARCHITECTURES)


def specs(
    head_dims: Iterable[HeadDim], dtypes: Iterable[torch.dtype], architectures: Iterable[str] | None
) -> list[PrefillSpec]:
    pairs = [(dim, dim) if isinstance(dim, int) else dim for dim in head_dims]
    names = [dtype_name(dtype) for dtype in dtypes]
    found = (
        spec
        for arch in (default_architectures() if architectures is None else architectures)
        for name in names
        for pair in pairs
        for spec in kernel_specs(arch, dtype=name, head_dim=pair[0], value_dim=pair[1])
    )
    return list(dict.fromkeys(found))


def precompile(
    *,
    head_dims: Iterable[HeadDim] = (128,),
    dtypes: Iterable[torch.dtype] = (torch.bfloat16,),
    architectures: Iterable[str] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compile every kernel that `attention` can need for these shapes. No GPU is needed.

    Args:
        head_dims: Each an int, or a pair of the keys' and the values' head dims.
        dtypes: `torch.bfloat16`, `torch.float16` or both.
        architectures: Such as `["sm_90a"]`. By default those of the GPUs present; without a GPU,
            all that have kernels.
        jobs: Processes to compile in; one per core by default.
        progress: Show a progress bar on standard error.

    Returns:
        How many kernels were not in the cache yet.
    """
    return cute_core.precompile(
        specs(head_dims, dtypes, architectures), jobs=jobs, progress=progress
    )
