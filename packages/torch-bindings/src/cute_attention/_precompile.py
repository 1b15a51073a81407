"""Fills the kernel cache for a model's shapes."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

import cute_core
import cute_mla_decode
import triton_paged_metadata
from cute_core import CompileError, SoftCap, UnsupportedDeviceError
from cute_core.attention.combine.params import DTYPES as MERGE_DTYPES
from cute_core.attention.combine.spec import Combine
from cute_core.attention.variants import Variants
from cute_core.attention.variants.binding import programs_of
from cute_core.runtime.architectures import ARCHITECTURES, arch_of, listed, row_for
from cute_core.runtime.checks import expect
from cute_core.runtime.gpus import architectures_present
from cute_core.runtime.spec import Spec
from cute_core.runtime.tensors import FP8_DTYPES
from cute_fmha_prefill import backward_kernel_specs, kernel_specs
from cute_mla_decode import dense, sparse

from ._model_config import Config, Indexer, Layers, Model, read_model
from ._runtime.describe import dtype_name
from ._runtime.flex_masks import from_flex, is_flex_mask
from .integrations._spans import any_spans
from .integrations._tables import any_mask

HeadDim = int | tuple[int, int]
_FP8 = "float8_e4m3fn"


def default_architectures() -> list[str]:
    """Those of the GPUs present; without a GPU, all that are for one compute capability."""
    return architectures_present() or [arch for arch in ARCHITECTURES if arch.endswith("a")]


def architecture(name: Any) -> str:
    """`sm_90a`, for any of that, `sm_90`, `90` and `9.0`."""
    short = str(name).lower().removeprefix("sm").lstrip("_").replace(".", "")
    number = short.removesuffix("a")
    arch = arch_of(*divmod(int(number), 10)) if number.isdecimal() else f"sm_{short}"
    if arch not in ARCHITECTURES:
        raise UnsupportedDeviceError(
            f"there is no kernel for {name}; the architectures are {listed()}. "
            "A compute capability such as 9.0, 90 or sm_90 names one too"
        )
    return arch


class Calls(NamedTuple):
    """What `attention` is called with, besides head dims and variants."""

    dtypes: list[str]
    kv_dtypes: list[str]
    backward: bool

    @property
    def halves(self) -> list[str]:
        return [name for name in self.dtypes if name not in FP8_DTYPES]


def prefill_specs(
    arch: str, head_dims: Iterable[HeadDim], calls: Calls, variant: Any, block_mask: Any = None
) -> list[Spec]:
    specs: list[Spec] = []
    for dim, dtype in product(head_dims, calls.dtypes):
        keys, values = (dim, dim) if isinstance(dim, int) else dim
        shape: dict[str, Any] = {"dtype": dtype, "head_dim": keys, "value_dim": values}
        shape["block_mask"] = block_mask
        for kv_dtype in [dtype] if dtype in FP8_DTYPES else [dtype, *calls.kv_dtypes]:
            specs += kernel_specs(arch, kv_dtype=kv_dtype, variant=variant, **shape)
        if calls.backward and dtype not in FP8_DTYPES:
            specs += backward_kernel_specs(arch, variant=variant, **shape)
    return specs


def merge_specs(arch: str, dtypes: list[str]) -> list[Spec]:
    """For states of these dtypes, and for float32 states that are merged into them."""
    row_for(arch, ARCHITECTURES, "merge_states")
    for name in dtypes:
        expect(name in MERGE_DTYPES, "merge_dtypes", f"be among {MERGE_DTYPES}", name, TypeError)
    return [Combine(arch, part, name) for name in dtypes for part in (name, "float32")]


def _for_heads(spec_for: Callable[[int], Any], heads: int) -> list[Any]:
    """A request has at least `heads` rows. Of the kernels for fewer, it can take narrowed tiles."""
    usual = [spec_for(rows) for rows in dense.ROW_CLASSES if rows >= dense.row_class(heads)]
    return usual + [spec_for(x.tile_m) for one in usual for x in dense.narrowings_of(one.config)]


def latent_specs(arch: str, dtype: str, variant: Any, name: str, heads: int = 1) -> list[Spec]:
    cache_format = dense.format_named(name, "mla_formats")
    spec_for = partial(dense.kernel_spec, arch, dtype, cache_format=cache_format)
    reached: set[Spec] = set()
    for gathers, program, invariant in product((False, True), programs_of(variant), (False, True)):
        fixed = partial(spec_for, gathers=gathers, variant=program, invariant=invariant)
        reached.update(_for_heads(fixed, heads))
    every = cute_mla_decode.kernel_specs(arch, dtype=dtype, variant=variant, kv_format=name)
    return [spec for spec in every if spec in reached or isinstance(spec, Combine)]


def sparse_specs(arch: str, dtype: str, formats: Iterable[str], heads: int = 1) -> list[Spec]:
    """For each format, or "first/second" for two caches, that goes with this dtype and GPU."""
    specs: list[Spec] = []
    for caches in map(parse_formats, formats):
        if dtype != _FP8 or not caches[0].is_quantised:
            with suppress(NotImplementedError):
                names = "cache_format", "extra_format"
                formats_by_name: dict[str, Any] = dict(zip(names, caches, strict=False))
                spec_for = partial(sparse.kernel_spec, arch, dtype, **formats_by_name)
                for max_score in (False, True):
                    own = _for_heads(partial(spec_for, max_score=max_score), heads)
                    specs += [*own, own[0].combine]
    return list(dict.fromkeys(specs))


def parse_formats(text: str) -> list[dense.CacheFormat]:
    first, *extra = (dense.format_named(x, "mla_formats") for x in str(text).split("/", 1))
    for second in extra:
        fits = second.name in (first.name, sparse.OTHER_EXTRA_FORMAT.get(first.name))
        expect(fits, "mla_formats", "name second caches that go with the first", repr(text))
    return [first, *extra]


def precompile_indexer(
    arch: str, indexer: Indexer, dtypes: list[str], kv_formats: list[str], progress: bool
) -> None:
    if arch.endswith("f"):  # Triton has no such target, so it compiles at first use
        return
    shape: dict[str, Any] = indexer._asdict() | {"dtypes": [getattr(torch, x) for x in dtypes]}
    shape["kv_formats"] = kv_formats
    formats: dict[str, dict[str, Any]] = {"float32": {}}
    if ARCHITECTURES[arch].family == "sm100":  # vLLM's defaults there
        formats["UE8M0"] = {"scale_format": "ue8m0", "logits_dtype": torch.bfloat16}
    for name, options in formats.items():
        count = triton_paged_metadata.precompile(arch, **shape, **options)
        if progress:
            kernels = f"The indexer's {count} kernels for {arch} and {name} scales"
            print(f"{kernels} are in Triton's cache.", file=sys.stderr)


@contextmanager
def noting(gaps: list[str], what: str) -> Iterator[None]:
    """One kernel that does not exist should not keep a model from getting the others."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        gaps.append(f"{what}: {error}")


def layer_specs(arch: str, layers: Layers, calls: Calls, variants: list[Any]) -> list[Spec]:
    """For an engine's calls, and for those of the transformers integration."""
    own, specs = [SoftCap(layers.softcap)] if layers.softcap else [], []
    for other in (None, *variants):
        added = other if isinstance(other, (list, tuple)) else [] if other is None else [other]
        variant = [*own, *added] or None
        specs += prefill_specs(arch, [layers.head_dims], calls, variant)
        if layers.latent:
            for name in calls.dtypes:
                specs += latent_specs(arch, name, variant, layers.latent, layers.heads)
    for name in calls.halves:
        # Any model can meet a mask that no band says: a right-padded prompt makes one with holes.
        # Some 16-bit models make theirs in float32.
        plain = calls._replace(dtypes=[name], kv_dtypes=[])
        for mask in (any_mask(getattr(torch, name)), any_mask(torch.float32)):
            specs += prefill_specs(arch, [layers.head_dims], plain, [*own, mask])
        specs += prefill_specs(arch, [layers.head_dims], plain, own or None, any_spans())
    for name in calls.dtypes:  # an engine's choice of format is not in the model's configuration
        specs += sparse_specs(arch, name, layers.sparse_formats, layers.heads)
    return specs


def fp8_cache_specs(arch: str, layers: Layers, calls: Calls, variants: list[Any]) -> list[Spec]:
    """Engines pair an FP8 cache with 16-bit queries, and with FP8 ones where a kernel exists."""
    specs = layer_specs(arch, layers, Calls(calls.halves, [_FP8], backward=False), variants)
    with suppress(NotImplementedError, ValueError):
        specs += layer_specs(arch, layers, Calls([_FP8], [], backward=False), variants)
    return specs


def model_specs(arch: str, model: Model, calls: Calls, variants: list[Any]) -> list[Spec]:
    """What has no kernel is added to the model's gaps."""
    specs = merge_specs(arch, calls.halves or ["bfloat16"])
    for layers in model.layers:
        what = "head dims {}/{}".format(*layers.head_dims) + f" on {arch}"
        own = calls if layers.is_language else calls._replace(kv_dtypes=[])
        with noting(model.gaps, what):
            specs += layer_specs(arch, layers, own._replace(backward=False), variants)
            if calls.backward:
                with noting(model.gaps, f"the backward pass at {what}"):
                    specs += layer_specs(arch, layers, own, variants)
        if model.has_fp8_cache and layers.is_language:
            with noting(model.gaps, f"the FP8 cache at {what}"):
                specs += fp8_cache_specs(arch, layers, calls, variants)
    return specs


def split_heads(layers: Layers, tensor_parallel: int) -> Layers:
    """Only the language model must be split; an engine may copy the other parts to every GPU."""
    if not layers.is_language:
        return layers
    wanted = f"divide the model's {layers.heads} heads"
    expect(layers.heads % tensor_parallel == 0, "tensor_parallel", wanted, tensor_parallel)
    return layers._replace(heads=layers.heads // tensor_parallel)


def precompile(
    *,
    config: Config | None = None,
    tensor_parallel: int = 1,
    head_dims: Iterable[HeadDim] | None = None,
    dtypes: Iterable[torch.dtype] | None = None,
    kv_dtypes: Iterable[torch.dtype] = (),
    variants: Iterable[Variants | None] = (None,),
    block_masks: Iterable[Any] = (),
    backward: bool = False,
    mla_dtypes: Iterable[torch.dtype] = (),
    sparse_mla_dtypes: Iterable[torch.dtype] = (),
    mla_formats: Iterable[str] | None = None,
    merge_dtypes: Iterable[torch.dtype] = (),
    architectures: Iterable[str] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compile every kernel that calls with these shapes and dtypes can need. No GPU is needed.

    Args:
        config: A model's `config.json` or its folder, its contents, or a transformers
            configuration. The other arguments add to what that model needs. transformers is
            asked about the model, so it must be installed.
        tensor_parallel: How many GPUs share that model's heads.
        head_dims: For `attention`: each an int, or a pair of the keys' and the values' head dims.
            By default 128, or with `config` only the model's.
        dtypes: Those of `attention`'s queries. By default the model's, or else bf16.
        kv_dtypes: The types of FP8 cache that its 16-bit queries also meet.
        variants: What `attention` and `mla_decode` get as `variant`, with None for nothing. Of
            their tensors, only the dtype and the number of axes matter.
        block_masks: Those that `attention` also gets, with any of the variants. Only their block
            size and predicate matter.
        backward: Also the backward pass of `attention`, for its 16-bit dtypes.
        mla_dtypes: Those of `mla_decode`'s queries; any heads and page sizes are then covered.
        sparse_mla_dtypes: Those of `sparse_mla`'s queries; any heads are then covered.
        mla_formats: The formats of those two functions' caches, with "v4/v4" and the like for two
            caches. By default "512+64", and for `sparse_mla` also "v32".
        merge_dtypes: Those of `merge_states`' results.
        architectures: Such as `["sm_90a"]`, or `["9.0"]`. By default those of the GPUs present;
            without a GPU, 9.0, 10.0 and 10.3.
        jobs: Processes to compile in; one per core by default.
        progress: Show a progress bar on standard error.

    Returns:
        How many kernels were not in the cache yet. Those of a model's indexer go to Triton's cache,
        and are not counted.

    Raises:
        CompileError: Naming the parts of `config`'s model that could not be planned, once the
            kernels of all the others are compiled.
    """
    expect(
        config is not None or tensor_parallel == 1,
        "tensor_parallel",
        "come with config",
        tensor_parallel,
    )
    is_count = isinstance(tensor_parallel, int) and tensor_parallel > 0
    expect(is_count, "tensor_parallel", "be a positive int", repr(tensor_parallel))
    named = default_architectures() if architectures is None else architectures
    targets = [architecture(name) for name in ([named] if isinstance(named, str) else named)]
    model = Model("bfloat16") if config is None else read_model(config)
    model.layers = [split_heads(layers, tensor_parallel) for layers in model.layers]
    dims = list(head_dims) if head_dims is not None else [128] if config is None else []
    dtypes = [getattr(torch, model.dtype)] if dtypes is None else dtypes
    chosen, specs = list(variants), []
    masks = [from_flex(x, trains=backward) if is_flex_mask(x) else x for x in block_masks]
    every_kind = dtypes, kv_dtypes, mla_dtypes, sparse_mla_dtypes, merge_dtypes
    prefill, caches, latent, sparse, merged = (list(map(dtype_name, x)) for x in every_kind)
    calls = Calls(prefill, caches, backward)
    formats = [mla_formats] if isinstance(mla_formats, str) else list(mla_formats or ())
    single = [x[0] for x in map(parse_formats, formats or ["512+64"]) if len(x) == 1]
    for arch in targets:
        specs += merge_specs(arch, merged)
        for name in sparse:
            specs += sparse_specs(arch, name, formats or ("512+64", "v32"))
        if model.layers:
            specs += model_specs(arch, model, calls, chosen)
        for variant in chosen:
            specs += prefill_specs(arch, dims, calls, variant)
            for mask in masks:
                model_dims = [layers.head_dims for layers in model.layers]
                specs += prefill_specs(arch, [*dims, *model_dims], calls, variant, mask)
            for name, cache in product(latent, single):
                if name != _FP8 or not cache.is_quantised:
                    specs += latent_specs(arch, name, variant, cache.name)
    built = cute_core.precompile(specs, jobs=jobs, progress=progress)
    indexers = dict.fromkeys(layers.indexer for layers in model.layers if layers.indexer)
    caches_of_layers = (x for layers in model.layers for x in layers.sparse_formats)
    written = sorted({row.name for x in caches_of_layers for row in parse_formats(x)})
    for arch, indexer in product(targets, indexers):
        with noting(model.gaps, f"the indexer on {arch}"):
            precompile_indexer(arch, indexer, calls.halves or ["bfloat16"], written, progress)
    if model.gaps:
        gaps = "".join(f"\n- {gap}" for gap in dict.fromkeys(model.gaps))
        raise CompileError(
            f"compiled {built} kernels, but could not plan these for the model:{gaps}\n"
            "To say what they need, give head dims in place of the config (--head-dim), or a "
            "config that has only sizes."
        )
    return built
