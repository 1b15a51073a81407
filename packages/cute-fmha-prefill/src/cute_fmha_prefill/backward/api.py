"""The backward pass on DLPack tensors from any framework."""

from functools import lru_cache
from typing import Any

from cute_core.attention.variants import Variants
from cute_core.attention.variants.arguments import bind_views
from cute_core.runtime.checks import check_contiguous, check_flag, expect
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import Run, device_of
from cute_core.runtime.tensors import current_stream, views_of

from ..forward.operation import Window, check_options
from .operation import REQUIRED, Problem, Tensors
from .plan import prepare


@lru_cache(maxsize=1024)
def _prepared(problem: Problem, device: Device, names: tuple[str, ...]) -> tuple[Run, int]:
    call = prepare(problem, device)
    return call.bind((*names, "workspace")), call.workspace_bytes


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    *,
    out: Any,
    lse: Any,
    grad_out: Any,
    grad_q: Any,
    grad_k: Any,
    grad_v: Any,
    workspace: Any,
    grad_lse: Any = None,
    grad_sink: Any = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    seqstart_k: Any = None,
    sink: Any = None,
    variant: Variants | None = None,
    deterministic: bool = False,
    stream: int | None = None,
) -> int:
    """Write the gradients of a call of `attention`, given its arguments and its results.

    Nothing is allocated, and the host does not wait.

    Args:
        lse: What the forward pass wrote; None if the variant has a weight hook.
        grad_q: Written, as are `grad_k` and `grad_v`. They overlap no other tensor.
        workspace: uint8, holding anything; calls that may overlap need one each. With None,
            nothing runs, and the call only returns the size.
        grad_lse: float32, if the loss depends on the LSE.
        grad_sink: float32 `(heads,)`; written if given.
        deterministic: Add in a fixed order, so that every run gives the same bits.

    Returns:
        The bytes of workspace that the call needs.
    """
    check_options(causal, window, scale, False)
    check_flag("deterministic", deterministic)
    bound, sink, tables = bind_views(variant, q, sink)
    given = Tensors(
        q, k, v, out, grad_out, grad_q, grad_k, grad_v, lse, grad_lse, sink, grad_sink,
        cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, seqstart_k,
    )  # fmt: skip
    named = given._asdict() | {"workspace": workspace}
    views = views_of({n: x for n, x in named.items() if x is not None or n in REQUIRED})
    place, space = views["q"].device, views.pop("workspace", None)
    infos = Tensors(**{name: found.info for name, found in views.items()})
    window = window and (window[0], window[1])
    problem = Problem(infos, causal, window, scale, deterministic, bound)
    views |= tables
    run, size = _prepared(problem, device_of(*place), tuple(views))
    if space is not None:
        shape, _, dtype = space.info
        fits = dtype == "uint8" and len(shape) == 1 and shape[0] >= size
        wanted = f"be uint8 with one axis, of at least {size} bytes for this call"
        expect(fits, "workspace", wanted, f"{dtype} of shape {shape}")
        check_contiguous("workspace", space.info)
        stream = current_stream(q, place) if stream is None else stream
        run([x.address for x in (*views.values(), space)], stream)
    return size
