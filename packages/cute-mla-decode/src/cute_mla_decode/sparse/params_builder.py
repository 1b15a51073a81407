"""A sparse latent kernel's parameters for a call."""

import math

from cute_core import Sequences
from cute_core.attention.combine.workspace import Workspace
from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.pages import requests_with_keys
from cute_core.device.rows import Rows
from cute_core.fast_math import Divisor
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers.static_split import StaticSplit, static_split

from ..config import MlaConfig
from ..params_builder import common_params
from ..sizes import LATENT
from ..sparse_params import SparseParams
from .operation import SparseMla


def normalised(call: SparseMla) -> SparseMla:
    """With (batch, token, head) axes on every tensor that has rows. A cache's batch is its page."""

    def pages(x: TensorInfo) -> TensorInfo:
        size, stride = (x.shape[1], x.strides[1]) if len(x.shape) > 2 else (1, 0)
        return TensorInfo((x.shape[0], size, 1, x.shape[-1]), (x.strides[0], stride, 0, 1), x.dtype)

    if lengths := call.topk_length:
        if len(lengths.shape) < len(call.indices.shape) - 1:  # one for each request
            lengths = TensorInfo(call.indices.shape[:2], (*lengths.strides, 0), lengths.dtype)
        lengths = TensorInfo((*lengths.shape, 1), (*lengths.strides, 0), lengths.dtype).with_rank(3)
    return call.replace(
        q=call.q.with_rank(4),
        q_rotary=(call.q_rotary or call.q).with_rank(4),
        kv=pages(call.kv),
        kv_rotary=pages(call.kv_rotary or call.kv),
        indices=call.indices.with_rank(3),
        topk_length=lengths,
        max_score=call.max_score and call.max_score.with_rank(3),
        out=call.out.with_rank(4),
        lse=call.lse and call.lse.with_rank(3),
    )


def workspace_of(config: MlaConfig, schedule: StaticSplit) -> Workspace:
    """After the schedule's slots, each worker may need one for `Tile.next_segment`."""
    spare = schedule.workers if 0 < config.segment_blocks < schedule.blocks else 0
    return Workspace(schedule.slots + spare, config.tile_m, LATENT)


def make_params(config: MlaConfig, given: SparseMla, sm_count: int) -> SparseParams:
    call, pointers, table = normalised(given), given.pointers, given.page_table
    outer, tokens, heads, _ = call.q.shape
    k, workers = call.indices.shape[-1], sm_count // config.ctas
    token_tiles, blocks = -(-heads // config.tile_m), max(-(-k // config.tile_n), 1)
    tiles = outer * tokens * token_tiles
    schedule = static_split(tiles, blocks, workers, config.overhead, call.batch_invariant)
    capacity = math.prod(call.kv.shape[:2])
    if table:
        capacity = min(table.shape[1] * call.kv.shape[1], UNBOUNDED - 1)
    keyed_requests = requests_with_keys(max(given.batch, outer), table)
    return SparseParams(
        **common_params(call, call.kv),
        latent=Rows.of(pointers.kv, call.kv),
        rotary=Rows.of(pointers.kv_rotary, call.kv_rotary),
        partial=workspace_of(config, schedule).partial,
        q_descale=None,
        kv_descale=None,
        scheduler=schedule,
        queries=Sequences(call.batch, tokens, pointers.cu_seqlens_q),
        keys=Sequences(keyed_requests, capacity, seqused=pointers.seqlens),
        tokens=Divisor.of(max(tokens, 1)),
        token_tiles=Divisor.of(max(token_tiles, 1)),
        indices=Rows.of(pointers.indices, call.indices),
        k=k,
        topk_length=Rows.of(pointers.topk_length, call.topk_length),
        max_score=Rows.of(pointers.max_score, call.max_score),
        streams=tiles <= workers,
    )
