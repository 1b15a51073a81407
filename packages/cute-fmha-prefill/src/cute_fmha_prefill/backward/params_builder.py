"""The three backward kernels' parameters for a call, and the parts of their workspace."""

import math
from ctypes import c_float
from typing import Any, NamedTuple

from cute_core import Sequences
from cute_core.attention.keys import Keys
from cute_core.attention.mask import Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.variants.arguments import Arguments
from cute_core.attention.variants.derivative import with_slope
from cute_core.device.rows import Rows
from cute_core.device.tma import CHUNK, TokenTiles
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.gpus import Device
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers import backward, ragged
from cute_schedulers.by_cost import by_cost

from ..block_lists.params_builder import Listing
from .config import BackwardConfig
from .heuristics import group_bytes, heads_per_tile, skips_clearing, streamed_bytes
from .operation import AttentionBackward
from .params import Params, Target
from .row_params import PostprocessParams, PreprocessParams, Section, Total
from .scratch import DQ_REDUCERS, MARK_ROWS, MARK_WORDS, SINK_SUMS, HeadWords, Scratch


class AllParams(NamedTuple):
    preprocess: PreprocessParams
    main: Params
    postprocess: PostprocessParams
    workspace: dict[str, TensorInfo]  # its parts, in order
    listing: Listing | None


def _workspace(
    call: AttentionBackward, launches: int, counters: int, packs: int
) -> dict[str, TensorInfo]:
    """If several tiles share a key head, each leaves a partial dK and dV, in 16 bits."""
    batch, tokens, heads, dim = call.q.shape

    def partial(x: TensorInfo) -> TensorInfo:
        copies = packs if packs > 1 else 0
        return TensorInfo.contiguous((*x.shape[:2], x.shape[2] * copies, x.shape[3]), x.dtype)

    chunks = -(-dim // CHUNK)
    return {
        "counters": TensorInfo.contiguous((launches, counters), "int32"),
        "statistics": TensorInfo.contiguous((heads, 2, batch * tokens, 2), "float32"),
        "dq_accum": TensorInfo.contiguous((heads, chunks, batch * tokens, CHUNK), "float32"),
        "partial_k": partial(call.k),
        "partial_v": partial(call.v),
    }


def _orders(
    config: BackwardConfig,
    call: AttentionBackward,
    device: Device,
    queries: Sequences,
    keys: Sequences,
    pack: int,
) -> tuple[Any, Any]:
    """For dense keys and for varlen ones. The order that does not apply is empty."""
    outer, tokens, heads, _ = call.q.shape
    is_ragged, tile_heads = call.cu_seqlens_k is not None, max(heads // pack, call.k.shape[2])
    l2_bytes, query_bytes = group_bytes(config, call, device, pack), pack * streamed_bytes(call)
    dense = backward(
        blocks=0 if is_ragged else -(-keys.tokens // config.tile_n),
        heads=tile_heads,
        batch=keys.batch,
        head_bytes=outer * tokens // max(keys.batch, 1) * query_bytes,
        l2_bytes=l2_bytes,
    )
    return dense, ragged(
        keys,
        heads=tile_heads if is_ragged else 0,
        block_rows=config.tile_n,
        keys=queries,
        key_bytes=query_bytes,
        l2_bytes=l2_bytes,
        padding=True,
    )


def make_params(config: BackwardConfig, given: AttentionBackward, device: Device) -> AllParams:
    batch, pointers, mask = given.batch, given.pointers, Mask.of(given.causal, given.window)
    call = given.replace(
        **{
            name: getattr(given, name).with_rank(4)
            for name, x in given.tensors.items()
            if x.aligned_rows
        },
        lse=given.forward.batched_lse,
        grad_lse=given.grad_lse and given.grad_lse.with_rank(3),
    )
    outer, tokens, heads, dim = call.q.shape
    pack, rows = heads_per_tile(config, given, device), outer * tokens
    packs = max(heads // call.k.shape[2] // pack, 1)
    semaphores = rows // config.tile_m + batch + 1 if call.deterministic else 0
    mark_words = (rows // MARK_ROWS + 1) * MARK_WORDS if skips_clearing(config, given) else 0
    marks = HeadWords(start=1 + heads * semaphores * DQ_REDUCERS, words=mark_words)
    has_sums = config.has_sink_sums and call.grad_sink is not None
    sink_words = math.prod(call.k.shape[:2]) * SINK_SUMS if has_sums else 0
    whole_vectors = -(-(marks.start + heads * mark_words) // SINK_SUMS)
    sink_sums = HeadWords(start=whole_vectors * SINK_SUMS, words=sink_words)
    counters = sink_sums.start + heads * sink_words
    workspace = _workspace(call, config.qk_dim // config.dk_dim, counters, packs)
    sink = Numbers.of(pointers.sink, call.sink)
    tensors = call.given() | workspace

    def rows_of(name: str) -> Rows:
        return Rows.of(Pointer(name), tensors.get(name))

    def target(total: str, partial: str) -> Target:
        written = rows_of(partial if packs > 1 else total)
        return Target(written.replace(start=Pointer(total)), Pointer(partial))

    def tiles(name: str, tokens: int, dim: int) -> TokenTiles:
        box = tokens // config.ctas
        return TokenTiles.of(Pointer(name), tensors[name], box, swizzle=config.swizzle(dim))

    queries = Sequences(batch, tokens if heads else 0, pointers.cu_seqlens_q, pointers.seqused_q)
    keys = Sequences(batch, call.k.shape[1], pointers.cu_seqlens_k, pointers.seqused_k)
    listing = None
    if config.block_sparse:
        listing = Listing(call, queries, Keys(keys, pointers.seqstart_k, mask, None), config.tile_n)
        jobs = listing.key_order(is_ragged=call.cu_seqlens_k is not None).size
        order, ragged_order = by_cost(jobs, heads=listing.key_lists.group.value // pack), None
    else:
        order, ragged_order = _orders(config, call, device, queries, keys, pack)
    log2_scale = (int(dim) ** -0.5 if call.scale is None else call.scale) * LOG2_E
    main = Params(
        q=tiles("q", config.tile_m, config.qk_dim),
        k=tiles("k", config.tile_n, config.qk_dim),
        v=tiles("v", config.tile_n, config.v_dim),
        grad_out=tiles("grad_out", config.tile_m, config.v_dim),
        grad_k=target("grad_k", "partial_k"),
        grad_v=target("grad_v", "partial_v"),
        key_dim=dim,
        value_dim=call.v.shape[3],
        scale=c_float(log2_scale).value * c_float(1 / LOG2_E).value,
        log2_scale=log2_scale,
        mask=mask,
        queries=queries,
        keys=keys,
        key_starts=pointers.seqstart_k,
        pack=pack,
        packs=Divisor.of(packs),
        order=order,
        ragged_order=ragged_order,
        scratch=Scratch(
            counters=Pointer("counters"),
            statistics=Pointer("statistics"),
            dq_accum=Pointer("dq_accum"),
            rows=rows,
            chunks=workspace["dq_accum"].shape[1],
            semaphores=semaphores,
            dq_in_strips=config.dq_in_strips,
            marks=marks if config.has_marks else None,
            sink_sums=sink_sums if config.has_sink_sums else None,
        ),
        variant=Arguments.of(call.variant._replace(program=with_slope(call.variant.program))),
        first_channel=0 if config.is_sliced else None,
        step_lists=None if listing is None else listing.step_lists(config.tile_m),
        sink=sink if config.has_sink_sums else None,
    )
    preprocess = PreprocessParams(
        section=Section.of(call.out),
        out=rows_of("out"),
        grad_out=rows_of("grad_out"),
        lse=rows_of("lse"),
        grad_lse=rows_of("grad_lse"),
        lse_words=given.forward.lse_words,
        counters=math.prod(workspace["counters"].shape),
        scratch=main.scratch,
    )
    postprocess = PostprocessParams(
        sinks=heads if call.grad_sink else 0,
        sink=sink,
        grad_sink=pointers.grad_sink,
        grad_lse=rows_of("grad_lse"),
        queries=Section.of(call.q),
        grad_q=rows_of("grad_q"),
        scale=main.scale,
        parts=packs,
        keys=Total(Section.of(call.k, packs > 1), rows_of("partial_k"), rows_of("grad_k")),
        values=Total(Section.of(call.v, packs > 1), rows_of("partial_v"), rows_of("grad_v")),
        scratch=main.scratch,
    )
    return AllParams(preprocess, main, postprocess, workspace, listing)
