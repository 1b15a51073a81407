"""Fills Triton's cache for a model's shapes."""

import re
from collections.abc import Iterable

import torch

from . import _append, _csr, _logits, _schedule, _topk
from ._checks import check_count, expect
from ._launch import Spec, check_capability
from .arguments import SLOTS, SOURCES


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

    Returns:
        How many kernels that is, with those that the cache already had.
    """
    capability = capability_of(arch)
    for name, value in {"heads": heads, "dim": dim, "page_size": page_size, "k": k}.items():
        check_count(name, value, 1)
    specs: list[Spec] = [_schedule.SPEC, _csr.SPEC, _logits.CLEAN_PAGED, _logits.CLEAN_RAGGED]
    specs += [_logits.choose_paged(capability, n, heads, dim, page_size).spec for n in (1, 2, 4)]
    specs += [_logits.choose_ragged(capability, heads, dim).spec, _topk.topk_spec(capability, k)]
    for dtype in dtypes:
        expect(dtype in SOURCES, "dtypes", f"be among {SOURCES}", dtype, TypeError)
        caches = torch.uint8, torch.bfloat16 if dtype == torch.float32 else dtype
        specs += [_append.indexer_spec(dtype, slots, dim) for slots in SLOTS]
        specs += [_append.mla_spec(cache, dtype, slots) for cache in caches for slots in SLOTS]
    return len([spec.compile(capability) for spec in dict.fromkeys(specs)])
