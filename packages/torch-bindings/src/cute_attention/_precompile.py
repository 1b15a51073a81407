"""Fills the kernel cache for a model's shapes."""

import sys
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import torch

import cute_core
import cute_mla_decode
import triton_paged_metadata
from cute_core import SoftCap, UnsupportedDeviceError
from cute_core.attention.combine.params import DTYPES as MERGE_DTYPES
from cute_core.attention.combine.spec import Combine
from cute_core.attention.variants import Variants
from cute_core.attention.variants.binding import programs_of
from cute_core.runtime.checks import expect
from cute_core.runtime.gpus import architectures_present
from cute_core.runtime.spec import Spec
from cute_core.runtime.tensors import FP8_DTYPES
from cute_fmha_prefill import ARCHITECTURES, backward_kernel_specs, kernel_specs
from cute_mla_decode import dense, sparse

from ._model_config import Config, Indexer, Layers, dtype_of, layers_of, read_config
from ._runtime.describe import dtype_name
from .integrations._tables import any_added_mask, any_bool_mask

HeadDim = int | tuple[int, int]


def default_architectures() -> list[str]:
    """Those of the GPUs present; without a GPU, all that have kernels."""
    return architectures_present() or list(ARCHITECTURES)


class Calls(NamedTuple):
    """What `attention` is called with, besides head dims and variants."""

    dtypes: list[str]
    kv_dtypes: list[str]
    backward: bool

    @property
    def halves(self) -> list[str]:
        return [name for name in self.dtypes if name not in FP8_DTYPES]


def prefill_specs(
    arch: str, head_dims: Iterable[HeadDim], calls: Calls, variant: Any
) -> list[Spec]:
    specs: list[Spec] = []
    for dim, dtype in product(head_dims, calls.dtypes):
        keys, values = (dim, dim) if isinstance(dim, int) else dim
        shape: dict[str, Any] = {"dtype": dtype, "head_dim": keys, "value_dim": values}
        for kv_dtype in [dtype] if dtype in FP8_DTYPES else [dtype, *calls.kv_dtypes]:
            specs += kernel_specs(arch, kv_dtype=kv_dtype, variant=variant, **shape)
        if calls.backward and dtype not in FP8_DTYPES:
            specs += backward_kernel_specs(arch, variant=variant, **shape)
    return specs


def merge_specs(arch: str, dtypes: list[str]) -> list[Spec]:
    """For states of these dtypes, and for float32 states that are merged into them."""
    if arch not in ARCHITECTURES:
        raise UnsupportedDeviceError(f"merge_states has no kernel for {arch}")
    for name in dtypes:
        expect(name in MERGE_DTYPES, "merge_dtypes", f"be among {MERGE_DTYPES}", name, TypeError)
    return [Combine(arch, part, name) for name in dtypes for part in (name, "float32")]


def row_classes(heads: int) -> list[int]:
    """A request has at least `heads` rows, so the kernels for fewer are left out."""
    return [size for size in dense.ROW_CLASSES if size >= dense.row_class(heads)]


def latent_specs(arch: str, dtype: str, variant: Any, heads: int) -> list[Spec]:
    choices = product(row_classes(heads), (False, True), programs_of(variant))
    reached = {dense.kernel_spec(arch, dtype, *choice) for choice in choices}
    every = cute_mla_decode.kernel_specs(arch, dtype=dtype, variant=variant)
    return [spec for spec in every if spec in reached or isinstance(spec, Combine)]


def sparse_specs(arch: str, dtype: str, heads: int = 1) -> list[Spec]:
    """For both kinds of cache: an engine's choice is not in the model's configuration."""
    specs: list[Spec] = []
    for cache_format in sparse.CACHE_FORMATS.values():
        reached = {
            sparse.kernel_spec(arch, dtype, size, cache_format) for size in row_classes(heads)
        }
        every = cute_mla_decode.sparse_kernel_specs(
            arch, dtype=dtype, packed=cache_format.is_quantised
        )
        specs += [spec for spec in every if spec in reached or isinstance(spec, Combine)]
    return specs


def precompile_indexer(arch: str, indexer: Indexer, dtypes: list[str], progress: bool) -> None:
    shape: dict[str, Any] = indexer._asdict() | {"dtypes": [getattr(torch, x) for x in dtypes]}
    count = triton_paged_metadata.precompile(arch, **shape)
    if progress:
        print(f"The indexer's {count} kernels for {arch} are in Triton's cache.", file=sys.stderr)


def model_specs(arch: str, layers: Layers, calls: Calls, variants: list[Any]) -> list[Spec]:
    """For an engine's calls, and for those of the transformers integration."""
    own = [SoftCap(layers.softcap)] if layers.softcap else []
    specs = merge_specs(arch, calls.halves or ["bfloat16"])
    for other in (None, *variants):
        added = other if isinstance(other, (list, tuple)) else [] if other is None else [other]
        variant = [*own, *added] or None
        specs += prefill_specs(arch, layers.head_dims, calls, variant)
        for name in calls.dtypes if layers.latent else ():
            specs += latent_specs(arch, name, variant, layers.heads)
    for name in calls.halves if layers.latent and layers.indexer else ():
        specs += sparse_specs(arch, name, layers.heads)
    for name in calls.halves if layers.patterned else ():
        plain, masks = calls._replace(dtypes=[name], kv_dtypes=[]), [any_bool_mask()]
        if layers.indexer:  # later versions of transformers turn its choice into a bias
            masks.append(any_added_mask(getattr(torch, name)))
        for mask in masks:
            specs += prefill_specs(arch, layers.head_dims, plain, [*own, mask])
    return specs


def precompile(
    *,
    config: Config | None = None,
    tensor_parallel: int = 1,
    head_dims: Iterable[HeadDim] | None = None,
    dtypes: Iterable[torch.dtype] | None = None,
    kv_dtypes: Iterable[torch.dtype] = (),
    variants: Iterable[Variants | None] = (None,),
    backward: bool = False,
    mla_dtypes: Iterable[torch.dtype] = (),
    sparse_mla_dtypes: Iterable[torch.dtype] = (),
    merge_dtypes: Iterable[torch.dtype] = (),
    architectures: Iterable[str] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compile every kernel that calls with these shapes and dtypes can need. No GPU is needed.

    Args:
        config: A model's `config.json` or its folder, its contents, or a transformers
            configuration. The other arguments add to what that model needs.
        tensor_parallel: How many GPUs share that model's heads.
        head_dims: For `attention`: each an int, or a pair of the keys' and the values' head dims.
            By default 128, or with `config` only the model's.
        dtypes: Those of `attention`'s queries. By default the model's, or else bf16.
        kv_dtypes: The types of FP8 cache that its 16-bit queries also meet.
        variants: What `attention` and `mla_decode` get as `variant`, with None for nothing. Of
            their tensors, only the dtype and the number of axes matter.
        backward: Also the backward pass of `attention`, for its 16-bit dtypes.
        mla_dtypes: Those of `mla_decode`'s queries; any heads and page sizes are then covered.
        sparse_mla_dtypes: Those of `sparse_mla`'s queries; any heads and caches are then covered.
        merge_dtypes: Those of `merge_states`' results.
        architectures: Such as `["sm_90a"]`. By default those of the GPUs present; without a GPU,
            all that have kernels.
        jobs: Processes to compile in; one per core by default.
        progress: Show a progress bar on standard error.

    Returns:
        How many kernels were not in the cache yet. Those of a model's indexer go to Triton's cache,
        and are not counted.
    """
    expect(
        config is not None or tensor_parallel == 1,
        "tensor_parallel",
        "come with config",
        tensor_parallel,
    )
    model = None if config is None else read_config(config)
    parts = [] if model is None else layers_of(model, tensor_parallel)
    dims = list(head_dims) if head_dims is not None else [] if parts else [128]
    dtypes = [getattr(torch, dtype_of(model or {}))] if dtypes is None else dtypes
    chosen, specs = list(variants), []
    every_kind = dtypes, kv_dtypes, mla_dtypes, sparse_mla_dtypes, merge_dtypes
    prefill, caches, latent, sparse, merged = (list(map(dtype_name, x)) for x in every_kind)
    calls = Calls(prefill, caches, backward)
    targets = default_architectures() if architectures is None else list(architectures)
    for arch in targets:
        specs += merge_specs(arch, merged)
        for name in sparse:
            specs += sparse_specs(arch, name)
        for layers in parts:
            specs += model_specs(arch, layers, calls, chosen)
        for variant in chosen:
            specs += prefill_specs(arch, dims, calls, variant)
            for name in latent:
                specs += cute_mla_decode.kernel_specs(arch, dtype=name, variant=variant)
    built = cute_core.precompile(specs, jobs=jobs, progress=progress)
    for arch, layers in product(targets, parts):
        if layers.indexer:
            precompile_indexer(arch, layers.indexer, calls.halves or ["bfloat16"], progress)
    return built
