"""Attention on DLPack tensors from any framework."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from cute_core.device import Device
from cute_core.launch import device_of, launcher
from cute_core.tensors import current_stream, views_of

from .plan import plan
from .problem import Problem, Tensors, Window, check_addresses, check_options, check_shapes


@lru_cache(maxsize=1024)
def _prepared(problem: Problem, device: Device) -> Callable[[tuple[int, ...], int], None]:
    check_shapes(problem)
    return launcher(plan(problem, device), device)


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
    counter: Any = None,
    stream: int | None = None,
) -> None:
    """Write `softmax(scale * q @ k.T) @ v` to `out`, and its log-sum-exp to `lse` if given.

    Tensors are `(batch, tokens, heads, dim)`, or `(tokens, heads, dim)` with their `cu_seqlens`.
    Nothing is allocated, and the host does not wait.

    Args:
        counter: An int32 zero of shape `(1,)`, which balances tiles of unequal length between the
            SMs. It is zero again afterwards; calls that may overlap need one each.
        stream: A CUDA stream's handle. By default, the current stream of `q`'s framework if it
            implements DLPack's exchange API, as PyTorch does; else the default stream.
    """
    check_options(causal, window, scale)
    given = Tensors(q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, counter)
    required = Tensors._fields[:4]
    views = views_of({n: x for n, x in given._asdict().items() if x is not None or n in required})
    place = views["q"].device
    infos = Tensors(**{name: found.info for name, found in views.items()})
    problem = Problem(infos, causal, window and (window[0], window[1]), scale)
    run = _prepared(problem, device_of(*place))
    addresses = tuple(views[name].address if name in views else 0 for name in Tensors._fields)
    check_addresses(addresses)
    run(addresses, current_stream(q, place) if stream is None else stream)
