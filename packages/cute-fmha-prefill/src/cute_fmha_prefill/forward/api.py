"""Attention on DLPack tensors from any framework."""

from functools import lru_cache
from typing import Any

from cute_core.attention.variants import Variants
from cute_core.attention.variants.arguments import bind_views
from cute_core.runtime.checks import expect
from cute_core.runtime.gpus import Device, get_device
from cute_core.runtime.launch import Run, device_of, runs_host_tensors
from cute_core.runtime.tensors import CPU, E4M3, current_stream, views_of

from .operation import MAX_FP8_HEAD_DIM, Problem, Tensors, Window, check_options, check_shapes
from .params_builder import largest_workspace
from .prepared import prepare
from .spec import serving_spec


@lru_cache(maxsize=1024)
def _prepared(problem: Problem, device: Device, names: tuple[str, ...]) -> Run:
    check_shapes(problem)
    return prepare(problem, device, allocates=False).bind(names)


def workspace_bytes(
    *,
    batch: int,
    head_dim: int,
    value_dim: int | None = None,
    batch_invariant: bool = False,
    device: int = 0,
) -> int:
    """A workspace that is enough for any call on that GPU with these dims and up to this batch.

    It does not depend on lengths, and without `batch_invariant` not on the batch either.
    """
    expect(isinstance(batch, int) and batch >= 0, "batch", "be a non-negative int", repr(batch))
    gpu = device_of(CPU, 0) if runs_host_tensors() else get_device(device)
    dims = head_dim, value_dim or head_dim
    dtypes = [("bfloat16", "bfloat16")]
    if not any(dim % 16 for dim in dims):
        dtypes += [("bfloat16", E4M3)] + [(E4M3, E4M3)] * (max(dims) <= MAX_FP8_HEAD_DIM)
    specs = (serving_spec(gpu.arch, q, *dims, False, kv) for q, kv in dtypes)
    return max(largest_workspace(spec, gpu.sm_count, batch, batch_invariant) for spec in specs)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    out: Any,
    lse: Any = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    seqstart_k: Any = None,
    page_table: Any = None,
    sink: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    variant: Variants | None = None,
    batch_invariant: bool = False,
    counter: Any = None,
    workspace: Any = None,
    stream: int | None = None,
) -> None:
    """Write `softmax(scale * q @ k.T) @ v` to `out`, and its log-sum-exp to `lse` if given.

    Tensors are `(batch, tokens, heads, dim)`, or `(tokens, heads, dim)` with their `cu_seqlens`.
    Nothing is allocated, and the host does not wait.

    Args:
        counter: An int32 zero of shape `(1,)`, which balances tiles of unequal length between the
            SMs. It is zero again afterwards; calls that may overlap need one each.
        workspace: uint8 of `workspace_bytes`, holding anything; calls that may overlap need one
            each. Keys are split between the SMs only with it, and `page_table`, `seqstart_k`,
            `sink` and `batch_invariant` need it.
        stream: A CUDA stream's handle. By default, the current stream of `q`'s framework if it
            implements DLPack's exchange API, as PyTorch does; else the default stream.
    """
    check_options(causal, window, scale, batch_invariant)
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, seqstart_k
    bound, sink, tables = bind_views(variant, q, sink)
    descales = q_descale, k_descale, v_descale
    given = Tensors(q, k, v, out, lse, *lengths, page_table, sink, *descales, counter, workspace)
    required = Tensors._fields[:4]
    views = views_of({n: x for n, x in given._asdict().items() if x is not None or n in required})
    place = views["q"].device
    infos = Tensors(**{name: found.info for name, found in views.items()})
    window = window and (window[0], window[1])
    problem, views = Problem(infos, causal, window, scale, batch_invariant, bound), views | tables
    run = _prepared(problem, device_of(*place), tuple(views))
    run([x.address for x in views.values()], current_stream(q, place) if stream is None else stream)
