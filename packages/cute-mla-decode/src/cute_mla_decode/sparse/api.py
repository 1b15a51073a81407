"""Sparse latent attention on DLPack tensors from any framework."""

from functools import lru_cache
from typing import Any

from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Run, device_of
from cute_core.runtime.tensors import current_stream, views_of

from ..dense.operation import Options, check_options, parts
from .operation import NAMES, REQUIRED, Problem, Tensors, check_shapes
from .plan import prepare


@lru_cache(maxsize=1024)
def _prepared(problem: Problem, device: Device, names: tuple[str, ...]) -> Run:
    check_shapes(problem)
    return prepare(problem, device).bind(names)


def sparse_mla(
    q: Any,
    kv: Any,
    indices: Any,
    *,
    out: Any,
    workspace: Any,
    lse: Any = None,
    max_score: Any = None,
    topk_length: Any = None,
    page_table: Any = None,
    seqlens: Any = None,
    cu_seqlens_q: Any = None,
    causal: bool = False,
    scale: float | None = None,
    out_scale: float = 1.0,
    sink: Any = None,
    batch_invariant: bool = False,
    stream: int | None = None,
) -> None:
    """Write latent attention over each token's chosen keys to `out`, and its LSE to `lse` if given.

    Nothing is allocated, and the host does not wait.

    Args:
        workspace: As for `mla_decode`.
        max_score: float32, shaped like `lse` and filled with `-inf`. Each entry is raised to its
            row's largest scaled score.
        stream: As for `mla_decode`.
    """
    check_options(options := Options(causal, scale, out_scale, batch_invariant))
    given = *parts("q", q), *parts("kv", kv), indices, topk_length, page_table, seqlens
    named = zip(NAMES, (*given, cu_seqlens_q, sink, max_score, out, lse, workspace), strict=True)
    required = *REQUIRED, "out", "workspace"
    views = views_of({name: x for name, x in named if x is not None or name in required})
    infos = Tensors(*(views[name].info if name in views else None for name in NAMES))
    place = views["q"].device
    run = _prepared(Problem(infos, options), device_of(*place), tuple(views))
    stream = current_stream(given[0], place) if stream is None else stream
    run([x.address for x in views.values()], stream)
