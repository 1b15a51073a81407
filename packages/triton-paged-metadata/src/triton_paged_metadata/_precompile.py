"""Fills Triton's cache for a model's shapes."""

import re
from collections.abc import Iterable

import torch

from . import _append, _csr, _logits, _schedule, _topk
from ._cache_formats import CACHE_FORMATS
from ._checks import check_count, expect
from ._launch import Spec, check_capability
from ._logits_calls import Types
from .arguments import SLOTS, SOURCES, check_scale_format


def capability_of(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d+)a?", arch) if isinstance(arch, str) else None
    if match is None:
        raise ValueError(f"arch must be a name such as 'sm_90a', got {arch!r}")
    check_capability(int(match[1]))
    return int(match[1])


def precompile(
    arch: str,
    *,
    heads: int = 64,
    dim: int = 128,
    page_size: int = 64,
    k: int = 2048,
    dtypes: Iterable[torch.dtype] = (torch.bfloat16,),
    scale_format: str = "float32",
    logits_dtype: torch.dtype = torch.float32,
    kv_formats: Iterable[str] = ("512+64", "v32"),
) -> int:
    """Compile every kernel that an indexer of this shape can need. No GPU is needed.

    The kernels go to Triton's cache, which `TRITON_CACHE_DIR` names. They are found again by the
    same wheel of Triton, in a folder of the same path.

    Args:
        arch: Such as `"sm_90a"` or `"sm_100a"`.
        heads: The indexer's.
        dim: Its head dim.
        page_size: Its cache's.
        k: What `topk_indices` gets.
        dtypes: Those of the tokens that are appended to caches.
        scale_format: That of the keys' scales.
        logits_dtype: That of the weights and the logits.
        kv_formats: Those of the latent caches that `append_mla_cache` writes.

    Returns:
        How many kernels that is, with those that the cache already had.
    """
    capability = capability_of(arch)
    for name, value in {"heads": heads, "dim": dim, "page_size": page_size, "k": k}.items():
        check_count(name, value, 1)
    _logits.check_limits(heads, dim, page_size)
    check_scale_format(scale_format)
    floats = torch.float32, torch.bfloat16
    expect(logits_dtype in floats, "logits_dtype", f"be among {floats}", logits_dtype, TypeError)
    names = list(kv_formats)
    is_known = set(names) <= CACHE_FORMATS.keys()
    expect(is_known, "kv_formats", f"be among {', '.join(CACHE_FORMATS)}", repr(kv_formats))
    planner = _logits.planner(capability)
    types = Types(ue8m0=scale_format == "ue8m0", weights=logits_dtype, out=logits_dtype)
    specs: list[Spec] = [_schedule.SPEC, _csr.SPEC, _topk.ALL_POSITIONS]
    specs += _logits.clean_specs(logits_dtype)
    specs += [planner.paged_spec(tokens, heads, dim, page_size, types) for tokens in (1, 2, 4)]
    specs += [planner.ragged_spec(heads, dim, types), _topk.topk_spec(k, logits_dtype)]
    specs += [_topk.topk_spec(k, logits_dtype, staged=_topk.can_stage(k, capability))]
    for dtype in dtypes:
        expect(dtype in SOURCES, "dtypes", f"be among {SOURCES}", dtype, TypeError)
        plain = torch.bfloat16 if dtype == torch.float32 else dtype
        specs += [_append.indexer_spec(dtype, slots, dim, types.ue8m0) for slots in SLOTS]
        for row in (CACHE_FORMATS[name] for name in names):
            specs += [_append.mla_spec(row, plain, dtype, slots) for slots in SLOTS]
    return len([spec.compile(capability) for spec in dict.fromkeys(specs)])
