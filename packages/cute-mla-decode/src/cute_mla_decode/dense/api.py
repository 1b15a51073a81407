"""Latent attention on DLPack tensors from any framework."""

from functools import lru_cache
from typing import Any

from cute_core.attention.variants import Variants
from cute_core.attention.variants.arguments import bind_views
from cute_core.runtime.checks import expect
from cute_core.runtime.gpus import Device, get_device
from cute_core.runtime.launch import Run, device_of, runs_host_tensors
from cute_core.runtime.tensors import CPU, current_stream, views_of

from .operation import (
    NAMES,
    REQUIRED,
    Options,
    Problem,
    Tensors,
    check_options,
    check_shapes,
    parts,
)
from .plan import largest_workspace
from .prepared import prepare


@lru_cache(maxsize=1024)
def _prepared(problem: Problem, device: Device, names: tuple[str, ...]) -> Run:
    check_shapes(problem)
    return prepare(problem, device).bind(names)


def workspace_bytes(
    *, batch: int, heads: int, batch_invariant: bool = False, device: int = 0
) -> int:
    """A workspace that is enough for any call on that GPU with these heads and up to this batch.

    Pass the calls' own `batch_invariant`. The size never depends on lengths, and without that flag
    on nothing but the GPU.
    """
    for name, count in (("batch", batch), ("heads", heads)):
        expect(isinstance(count, int), name, "be an int", repr(count), TypeError)
        expect(count >= 0, name, "not be negative", count)
    gpu = device_of(CPU, 0) if runs_host_tensors() else get_device(device)
    return largest_workspace(gpu, batch, heads, batch_invariant)


def mla_decode(
    q: Any,
    kv_cache: Any,
    page_table: Any = None,
    seqlens: Any = None,
    *,
    out: Any,
    workspace: Any,
    lse: Any = None,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    q_descale: Any = None,
    kv_descale: Any = None,
    out_scale: float = 1.0,
    sink: Any = None,
    variant: Variants | None = None,
    batch_invariant: bool = False,
    stream: int | None = None,
) -> None:
    """Write absorbed latent attention to `out`, and its log-sum-exp to `lse` if given.

    Nothing is allocated, and the host does not wait.

    Args:
        workspace: uint8 of `workspace_bytes`, holding anything. Calls that may overlap need one
            each.
        stream: A CUDA stream's handle. By default, the current stream of `q`'s framework if it
            implements DLPack's exchange API, as PyTorch does; else the default stream.
    """
    check_options(options := Options(causal, scale, out_scale, batch_invariant))
    inputs = *parts("q", q), *parts("kv_cache", kv_cache), page_table, seqlens
    bound, sink, tables = bind_views(variant, inputs[0], sink)
    given = *inputs, cu_seqlens_q, cu_seqlens_k, q_descale, kv_descale, sink, out, lse, workspace
    required, named = (*REQUIRED, "out", "workspace"), zip(NAMES, given, strict=True)
    views = views_of({name: x for name, x in named if x is not None or name in required})
    infos = Tensors(*(views[name].info if name in views else None for name in NAMES))
    place, views = views["q"].device, views | tables
    run = _prepared(Problem(infos, options, bound), device_of(*place), tuple(views))
    stream = current_stream(given[0], place) if stream is None else stream
    run([x.address for x in views.values()], stream)
