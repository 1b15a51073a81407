"""A dense latent kernel's parameters for a call: its tensors' tiles, and the schedule."""

import math

from cute_core import Sequences
from cute_core.attention.combine.workspace import Workspace
from cute_core.attention.mask import UNBOUNDED
from cute_core.attention.pages import requests_with_keys
from cute_core.device.rows import Rows
from cute_core.device.tma import ROW_BYTES, TokenTiles
from cute_core.runtime.spec import Pointer
from cute_core.runtime.tensors import TensorInfo
from cute_schedulers import Balanced, balanced

from ..cache_formats import CacheFormat
from ..config import MlaConfig
from ..heuristics import cta_group_size
from ..operation import as_rows
from ..params import Params
from ..params_builder import common_params
from .invariant import with_segments
from .operation import MlaDecode


def normalised(call: MlaDecode, cache_format: CacheFormat) -> MlaDecode:
    """With every part a (batch, token, head, channel) tensor of its own."""

    def with_head(x: TensorInfo) -> TensorInfo:
        shape, strides = x.shape[: call.cache_axes], x.strides[: call.cache_axes]
        return TensorInfo((*shape, 1, x.shape[-1]), (*strides, 0, 1), x.dtype)

    def cut(x: TensorInfo, width: int) -> TensorInfo:
        return x._replace(shape=(*x.shape[:-1], width)).with_rank(4)

    latent, rotary = cache_format.latent, cache_format.rotary
    cache = with_head(as_rows(call.kv_cache, cache_format))
    return call.replace(
        q=cut(call.q, latent),
        q_rotary=cut(call.q_rotary or call.q, rotary) if rotary else None,
        kv_cache=cut(cache, cache_format.row_bytes if cache_format.is_packed else latent),
        kv_rotary=cut(with_head(call.kv_rotary or call.kv_cache), rotary) if rotary else None,
        out=call.out.with_rank(4),
        lse=call.lse and call.lse.with_rank(3),
    )


def make_scheduler(
    config: MlaConfig,
    queries: Sequences,
    keys: Sequences,
    *,
    heads: int,
    usual_rows: int,
    sm_count: int,
) -> Balanced:
    workers = sm_count // config.ctas
    group = cta_group_size(config, usual_rows, workers)
    return balanced(
        queries,
        keys,
        workers,
        tile_rows=config.tile_m,
        block_keys=config.tile_n,
        pack=heads,
        gang=group,
        overhead=config.overhead,
    )


def workspace_of(config: MlaConfig, scheduler: Balanced) -> Workspace:
    """After the schedule's slots, each worker may need one for `Tile.next_segment`."""
    slots = scheduler.slots + (scheduler.workers if config.segment_blocks else 0)
    return Workspace(slots, config.tile_m, config.latent)


def make_params(config: MlaConfig, call: MlaDecode, usual_rows: int, sm_count: int) -> Params:
    """The `call` is `normalised`, and its requests usually have `usual_rows` rows."""
    pointers, table = call.pointers, call.page_table
    tokens, heads, page_size = call.q.shape[1], max(call.q.shape[2], 1), call.kv_cache.shape[1]
    # TMA loads a block of keys in runs that stay inside a page.
    run = math.gcd(page_size if table else 0, config.tile_n // config.ctas)

    def cache_part(start: Pointer, x: TensorInfo, swizzle: int = ROW_BYTES) -> Rows | TokenTiles:
        return (
            Rows.of(start, x) if config.gathers else TokenTiles.of(start, x, run, swizzle=swizzle)
        )

    keys = Sequences(
        batch=requests_with_keys(call.batch, table),
        tokens=min(page_size * (table.shape[1] if table else 1), UNBOUNDED - 1),
        cu_seqlens=pointers.cu_seqlens_k,
        seqused=pointers.seqlens,
    )
    scheduler = make_scheduler(
        config,
        Sequences(call.batch, tokens, pointers.cu_seqlens_q),
        keys,
        heads=heads,
        usual_rows=usual_rows,
        sm_count=sm_count,
    )
    params = Params(
        **common_params(config, call, call.kv_cache),
        latent=cache_part(pointers.kv_cache, call.kv_cache),
        rotary=cache_part(pointers.kv_rotary, call.kv_rotary, config.rotary_swizzle)
        if config.rotary
        else None,
        partial=workspace_of(config, scheduler).partial,
        scheduler=scheduler,
    )
    return with_segments(params, config, sm_count) if config.invariant else params
