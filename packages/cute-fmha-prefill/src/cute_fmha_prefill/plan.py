"""From a problem to a launch: the kernel, the packing of heads and the order of tiles."""

from functools import cache
from itertools import product
from typing import Any

from cute_core import Sequences, UnsupportedDeviceError
from cute_core.device import Device
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.mask import UNBOUNDED, Mask
from cute_core.rows import Rows
from cute_core.spec import Launch, Pointer
from cute_core.tensors import TensorInfo
from cute_core.tma import ELEMENT_BYTES, TokenTiles
from cute_schedulers import Atomic, LaunchControl, Order, Scheduler, longest_first, ragged

from .params import Params
from .problem import (
    Problem,
    Tensors,
    check_dtype,
    check_head_dim,
    check_kernel_limits,
)
from .sm90 import PrefillSm90
from .sm100 import PrefillSm100
from .spec import PrefillSpec

_CHOOSERS = {"sm_90a": PrefillSm90.choose, "sm_100a": PrefillSm100.choose}
ARCHITECTURES = tuple(_CHOOSERS)
#: Kernels exist for these head dims; a smaller one runs in the next, its channels padded by TMA.
HEAD_DIMS = (64, 96, 128, 192, 256)

_SLOTS = Tensors(*map(Pointer, range(len(Tensors._fields))))
#: The part of L2 that the keys and values of the heads in flight may fill. L2 has two halves,
#: and each keeps its own copy of what its SMs read.
_L2_SHARE = 0.32
#: Up to this many tiles per CTA, dealing them out longest first is as even as a counter makes it.
_DEALT_ROUNDS = 2


@cache
def kernel_spec(
    arch: str, dtype: str, head_dim: int, value_dim: int, ragged: bool, masked: bool = True
) -> PrefillSpec:
    """The kernel for a call. Any would be right with or without a mask; some are faster without."""
    if arch not in _CHOOSERS:
        raise UnsupportedDeviceError(
            f"attention has no kernel for {arch}; it runs on sm_90a (H100, H200) and sm_100a (B200)"
        )
    check_dtype("q", dtype)
    check_head_dim("q", head_dim)
    check_head_dim("v", value_dim)
    qk_dim, v_dim = (min(d for d in HEAD_DIMS if d >= dim) for dim in (head_dim, value_dim))
    return _CHOOSERS[arch](dtype, qk_dim, v_dim, ragged, masked)


def kernel_specs(
    arch: str, *, dtype: str, head_dim: int, value_dim: int | None = None
) -> list[PrefillSpec]:
    """Every kernel that calls with this dtype and these head dims can need."""
    dims = head_dim, head_dim if value_dim is None else value_dim
    choices = product((False, True), repeat=2)
    return list(dict.fromkeys(kernel_spec(arch, dtype, *dims, *choice) for choice in choices))


def heads_per_tile(spec: PrefillSpec, group: int, tokens: int, requests: int) -> int:
    """How many of a key head's `group` query heads share a tile.

    All of them, unless a divisor of `group` needs fewer tiles: 12 heads leave 8 of 128 rows idle,
    so a long prompt packs 4, and a decode step all 12.
    """

    def tiles(pack: int) -> int:
        per_tile = spec.slab_rows // pack * spec.parts
        blocks = tokens // per_tile + requests if spec.ragged else -(-tokens // per_tile)
        return group // pack * blocks

    divisors = (pack for pack in range(min(group, spec.slab_rows), 0, -1) if group % pack == 0)
    return min(divisors, key=tiles, default=1)


def _order(
    spec: PrefillSpec,
    queries: Sequences,
    keys: Sequences,
    heads: int,
    tokens: int,
    mask: Mask,
    key_bytes: int,
    l2_bytes: int,
) -> Order:
    if spec.ragged:
        l2: dict[str, Any] = {"keys": keys, "key_bytes": key_bytes, "l2_bytes": l2_bytes}
        return ragged(queries, heads, tokens, longest_first=True, padding=True, **l2)
    blocks = -(-queries.tokens // tokens)
    # Unmasked tiles are equally long, so one head at a time is best for L2.
    l2_bytes = 0 if mask.right == UNBOUNDED else l2_bytes
    head_bytes = keys.tokens * key_bytes
    return longest_first(blocks, heads, queries.batch, head_bytes=head_bytes, l2_bytes=l2_bytes)


def _params(spec: PrefillSpec, problem: Problem, sm_count: int, l2_bytes: int) -> Params:
    t = problem.tensors
    q, k, v, out = (x.with_rank(4) for x in t[:4])
    (_, tokens, heads, dim), key_heads, value_dim = q.shape, k.shape[2], v.shape[3]
    pack = heads_per_tile(spec, heads // key_heads, tokens, problem.batch)
    packs, slab_tokens = max(heads // key_heads // pack, 1), spec.slab_rows // pack
    tile_tokens = slab_tokens * spec.parts
    queries = Sequences(problem.batch, tokens, _SLOTS.cu_seqlens_q, _SLOTS.seqused_q)
    keys = Sequences(problem.batch, k.shape[1], _SLOTS.cu_seqlens_k, _SLOTS.seqused_k)
    mask = Mask.of(problem.causal, problem.window)
    key_bytes = max((dim + value_dim) * ELEMENT_BYTES // packs, 1)
    l2_bytes = int(l2_bytes * _L2_SHARE)
    order = _order(spec, queries, keys, heads // pack, tile_tokens, mask, key_bytes, l2_bytes)
    dispatch = LaunchControl() if spec.ctas > 1 else Atomic(sm_count, _SLOTS.counter)
    return Params(
        q=TokenTiles.of(_SLOTS.q, q, slab_tokens, pack),
        k=TokenTiles.of(_SLOTS.k, k, spec.block_keys // spec.ctas),
        v=TokenTiles.of(_SLOTS.v, v, spec.block_keys),
        out=TokenTiles.of(_SLOTS.out, out, slab_tokens, pack)
        if spec.stores_by_tma
        else Rows.of(_SLOTS.out, out),
        lse=Rows.of(_SLOTS.lse, t.lse and t.lse.with_rank(3)),
        value_dim=value_dim,
        scale=(dim**-0.5 if problem.scale is None else problem.scale) * LOG2_E,
        mask=mask,
        queries=queries,
        keys=keys,
        pack=Divisor.of(pack),
        packs=Divisor.of(packs),
        scheduler=Scheduler(order, dispatch, sharers=spec.ctas),
    )


def example_params(spec: PrefillSpec) -> Params:
    x = TensorInfo.contiguous((1, 1, 1, spec.qk_dim), spec.dtype)
    return _params(spec, Problem(Tensors(x, x, x, x), False, None, None), 1, 0)


def plan(problem: Problem, device: Device) -> Launch:
    """The launch for a problem that includes `out` and has passed `check_shapes`."""
    t = problem.tensors
    check_kernel_limits(problem)
    is_ragged = t.cu_seqlens_q is not None
    masked = Mask.of(problem.causal, problem.window) != Mask()
    spec = kernel_spec(device.arch, t.q.dtype, t.q.shape[-1], t.v.shape[-1], is_ragged, masked)
    params = _params(spec, problem, device.sm_count, device.l2_bytes)
    return Launch(spec, 0 if 0 in t.out.shape else params.scheduler.grid, params, t)


def wants_counter(launch: Launch) -> bool:
    """Whether a counter would balance the tiles better than dealing them out does."""
    params, t = launch.params, Tensors(*launch.tensors)
    assert isinstance(params, Params)
    if not isinstance(params.scheduler.dispatch, Atomic):
        return False
    if any(x is not None for x in (t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.seqused_k)):
        return params.scheduler.order.size > launch.grid
    return params.scheduler.order.size > _DEALT_ROUNDS * launch.grid
