"""The three kernels' parameters for a problem: the packing of heads, the tiles and the scratch."""

from ctypes import c_float
from typing import Any, NamedTuple

from cute_core import Sequences
from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.variants import arguments
from cute_core.attention.variants.derivative import with_slope
from cute_core.device.rows import Rows
from cute_core.device.tma import CHUNK, TokenTiles
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.gpus import Device
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers import Order, backward, ragged

from .config import AnyBackward, BackwardConfig
from .operation import REQUIRED, Problem, Tensors
from .params import Params, Target
from .row_params import PostprocessParams, PreprocessParams, Section, Total
from .scratch import DQ_REDUCERS, Parts, Scratch

#: The part of L2 that the queries of the heads in flight may fill, with their gradients.
_L2_SHARE = 0.65
#: Tiles go through several heads only if this many of them fit that share, and fall to each SM.
_PACKS_IN_L2, _ROUNDS = 4, 4

#: A call's addresses are its own tensors', the parts of its workspace, and then its variant's.
_AT = Tensors(*map(Pointer, range(len(Tensors._fields))))
_PARTS = Parts(*(Pointer(len(_AT) + i) for i in range(len(Parts._fields))))


class Layout(NamedTuple):
    before: PreprocessParams
    main: Params
    after: PostprocessParams
    parts: Parts  # their `TensorInfo`s


def _head_bytes(t: Tensors) -> int:
    """What a tile streams for each query of a head: it, its output's gradient and its sums."""
    return 6 * t.q.shape[3] + 2 * t.v.shape[3]


def heads_per_tile(spec: BackwardConfig, t: Tensors, batch: int, device: Device) -> int:
    """How many of a key head's query heads a tile goes through; `after` adds up the tiles."""
    group, requests = t.q.shape[2] // t.k.shape[2], max(batch, 1)
    streamed = t.q.shape[0] * t.q.shape[1] // requests * _head_bytes(t)
    blocks = max(t.k.shape[0] * -(-t.k.shape[1] // spec.tile_n), requests)

    def suits(pack: int) -> bool:
        fits = _PACKS_IN_L2 * pack * streamed <= _L2_SHARE * device.l2_bytes
        return fits and blocks * t.q.shape[2] // pack >= _ROUNDS * device.sm_count

    return next((n for n in range(group, 1, -1) if group % n == 0 and suits(n)), 1)


def _orders(
    spec: BackwardConfig, t: Tensors, sides: tuple[Sequences, Sequences], heads: int, **l2: Any
) -> tuple[Order, Order]:
    """For dense keys and for ragged ones. That which does not apply is empty."""
    (queries, keys), is_ragged = sides, t.cu_seqlens_k is not None
    blocks = 0 if is_ragged else -(-keys.tokens // spec.tile_n)
    head_bytes = t.q.shape[0] * t.q.shape[1] // max(keys.batch, 1) * l2["key_bytes"]
    dense = backward(blocks, heads, keys.batch, head_bytes=head_bytes, l2_bytes=l2["l2_bytes"])
    return dense, ragged(keys, heads * is_ragged, spec.tile_n, keys=queries, padding=True, **l2)


def _parts(t: Tensors, slots: int, packs: int) -> Parts:
    batch, tokens, heads, dim = t.q.shape
    partial = (
        TensorInfo.contiguous((*x.shape[:2], x.shape[2] * packs * (packs > 1), x.shape[3]), x.dtype)
        for x in (t.k, t.v)
    )
    return Parts(
        TensorInfo.contiguous((1 + heads * slots * DQ_REDUCERS,), "int32"),
        TensorInfo.contiguous((heads, 2, batch * tokens, 2), "float32"),
        TensorInfo.contiguous((heads, -(-dim // CHUNK), batch * tokens, CHUNK), "float32"),
        *partial,
    )


def _ends(t: Tensors, main: Params, parts: Parts) -> tuple[PreprocessParams, PostprocessParams]:
    def rows(name: str) -> Rows:
        return Rows.of(getattr(_AT, name), getattr(t, name))

    packs = main.packs.value
    before = PreprocessParams(
        section=Section.of(t.out),
        **{name: rows(name) for name in ("out", "grad_out", "lse", "grad_lse")},
        lse_words=2 if t.lse is not None and len(t.lse.shape) == 4 else 1,
        counters=parts.counters.shape[0],
        scratch=main.scratch,
    )
    after = PostprocessParams(
        sinks=t.q.shape[2] if t.grad_sink else 0,
        sink=Numbers.of(_AT.sink, t.sink),
        grad_sink=_AT.grad_sink,
        queries=Section.of(t.q),
        grad_q=rows("grad_q"),
        scale=main.scale,
        parts=packs,
        keys=Total(Section.of(t.k, packs > 1), _partial("k", parts), rows("grad_k")),
        values=Total(Section.of(t.v, packs > 1), _partial("v", parts), rows("grad_v")),
        scratch=main.scratch,
    )
    return before, after


def _partial(name: str, parts: Parts) -> Rows:
    return Rows.of(getattr(_PARTS, f"partial_{name}"), getattr(parts, f"partial_{name}"))


def make_layout(spec: BackwardConfig, problem: Problem, device: Device) -> Layout:
    t, batch, mask = problem.tensors, problem.forward.batch, Mask.of(problem.causal, problem.window)
    ranks = dict.fromkeys(REQUIRED, 4) | {"lse": 3 + problem.forward.paired_lse, "grad_lse": 3}
    t = t._replace(**{n: x.with_rank(rank) for n, rank in ranks.items() if (x := getattr(t, n))})
    (_, tokens, heads, dim), key_heads = t.q.shape, t.k.shape[2]
    pack, rows = heads_per_tile(spec, t, batch, device), t.q.shape[0] * tokens
    packs = max(heads // key_heads // pack, 1)
    queries = Sequences(batch, tokens if heads else 0, _AT.cu_seqlens_q, _AT.seqused_q)
    keys = Sequences(batch, t.k.shape[1], _AT.cu_seqlens_k, _AT.seqused_k)
    # Unmasked tiles are equally long, so one head at a time is best for L2.
    l2_bytes = 0 if mask.right == UNBOUNDED else int(device.l2_bytes * _L2_SHARE)
    l2 = {"key_bytes": pack * _head_bytes(t), "l2_bytes": l2_bytes}
    dense_order, ragged_order = _orders(spec, t, (queries, keys), key_heads * packs, **l2)
    slots = rows // spec.tile_m + batch + 1 if problem.deterministic else 0
    parts, variant = _parts(t, slots, packs), problem.variant
    log2_scale = (dim**-0.5 if problem.scale is None else problem.scale) * LOG2_E
    main = Params(
        q=TokenTiles.of(_AT.q, t.q, spec.tile_m),
        k=TokenTiles.of(_AT.k, t.k, spec.tile_n),
        v=TokenTiles.of(_AT.v, t.v, spec.tile_n),
        grad_out=TokenTiles.of(_AT.grad_out, t.grad_out, spec.tile_m),
        grad_k=Target(
            Rows.of(_AT.grad_k, parts.partial_k if packs > 1 else t.grad_k), _PARTS.partial_k
        ),
        grad_v=Target(
            Rows.of(_AT.grad_v, parts.partial_v if packs > 1 else t.grad_v), _PARTS.partial_v
        ),
        key_dim=dim,
        value_dim=t.v.shape[3],
        scale=c_float(log2_scale).value * c_float(1 / LOG2_E).value,
        log2_scale=log2_scale,
        mask=mask,
        queries=queries,
        keys=keys,
        key_starts=_AT.seqstart_k,
        pack=pack,
        packs=Divisor.of(packs),
        dense_order=dense_order,
        ragged_order=ragged_order,
        scratch=Scratch(*_PARTS[:3], rows, parts.dq_accum.shape[1], slots),
        variant=arguments.Arguments.of(
            variant._replace(program=with_slope(variant.program)), len(_AT) + len(_PARTS)
        ),
    )
    before, after = _ends(t, main, parts)
    return Layout(before, main, after, parts)


def example(spec: BackwardConfig) -> Layout:
    x: Any = TensorInfo.contiguous((1, 1, 1, spec.qk_dim), spec.dtype)
    tensors, variant = Tensors(*[x] * len(REQUIRED)), arguments.example(spec.variant)
    problem = Problem(tensors, False, None, None, False, variant)
    return make_layout(spec, problem, Device(0, "", spec.arch, 1, 0))


def example_of_ends(spec: AnyBackward) -> Layout:
    """They are the same beside any main kernel."""
    from .plan import kernel_spec

    return example(kernel_spec(spec.arch, spec.dtype, CHUNK, CHUNK))
