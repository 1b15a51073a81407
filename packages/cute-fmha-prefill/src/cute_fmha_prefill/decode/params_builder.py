"""The decode kernel's parameters for a call."""

from cute_core import Sequences
from cute_core.attention.keys import Keys
from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages, requests_with_keys
from cute_core.attention.variants.arguments import Arguments
from cute_core.device.rows import Rows
from cute_core.fast_math import LOG2_E, Divisor
from cute_core.runtime.gpus import Device
from cute_schedulers.proportional import Proportional, Workers

from ..block_lists.params_builder import Listing
from ..block_mask import KEY_STEP
from ..descales import Descales
from ..operation import Attention
from .config import MOST_PARTIALS, DecodeConfig
from .heuristics import HEURISTICS, sms_for, teams
from .params import Params, slot_bytes


def _smallest_team(config: DecodeConfig) -> int:
    """A team's shared memory must hold two partial results."""
    return 1 if config.warp_bytes >= 2 * config.partial_bytes else 2


def workspace_bytes(config: DecodeConfig, params: Params) -> int:
    return 2 * params.teams * slot_bytes(config) if params.line.workers.count > 1 else 0


def largest_workspace(config: DecodeConfig, sm_count: int) -> int:
    return 2 * (sm_count * config.warps // _smallest_team(config)) * slot_bytes(config)


def listing_of(call: Attention, line: Proportional) -> Listing:
    return Listing(call, line.queries, line.keys, tile_n=KEY_STEP)


def make_params(
    config: DecodeConfig,
    call: Attention,
    device: Device,
    row_tiles: int = 1,
    most_tokens: int = UNBOUNDED,
    leaves_room: bool = False,
) -> Params:
    """Requests of more than `most_tokens` are left to a kernel that runs beside this one."""
    tuned, pointers, table = HEURISTICS[device.arch], call.pointers, call.page_table
    q, k, v, out = (x.with_rank(4) for x in (call.q, call.k, call.v, call.out))
    _, tokens, heads, dim = q.shape
    kv_heads = k.shape[2]
    pack = max(heads // kv_heads, 1)
    columns = kv_heads * row_tiles
    tiles = call.batch * columns
    sms = sms_for(config, device, tiles, leaves_room) if row_tiles == 1 else device.sm_count
    # Ragged requests need spare teams to align their splits. Few tiles leave enough as it is.
    all_sms = sms if leaves_room or call.batch == 1 or 4 * tiles <= sms else device.sm_count
    team_log2, count, if_equal = teams(
        call.batch, columns, sms, all_sms, config.warps, _smallest_team(config), tuned.idle_share
    )
    workers = Workers(
        count=count,
        if_equal=if_equal,
        aligned_share=tuned.aligned_share << team_log2,
        aligned_slack=tuned.aligned_slack << team_log2,
    )
    requests = Sequences(
        batch=requests_with_keys(call.batch, table),
        tokens=min(call.most_keys, UNBOUNDED - 1),
        cu_seqlens=pointers.cu_seqlens_k,
        seqused=pointers.seqused_k,
    )
    tile_tokens = config.tile_m * row_tiles // pack
    if config.block_sparse:  # a tile has one list
        tile_tokens = max(n for n in range(1, tile_tokens + 1) if call.block_queries % n == 0)
    line = Proportional.of(
        Sequences(call.batch, tokens, pointers.cu_seqlens_q, pointers.seqused_q),
        Keys(requests, pointers.seqstart_k, Mask.of(call.causal, call.window), run=None),
        block_keys=config.tile_n,
        tile_tokens=tile_tokens,
        most_tokens=most_tokens,
        workers=workers,
        overhead=tuned.tile_overhead << team_log2,
        shortest=tuned.shortest_split << team_log2,
        warps=config.warps,
    )
    lists = None
    if config.block_sparse:
        lists = listing_of(call, line).key_lists
        line = line.replace(most_blocks=lists.lists.width * config.blocks_per_entry)
    return Params(
        q=Rows.of(pointers.q, q),
        k=Rows.of(pointers.k, k),
        v=Rows.of(pointers.v, v),
        out=Rows.of(pointers.out, out),
        lse=Rows.of(pointers.lse, call.batched_lse),
        lse_words=call.lse_words,
        key_dim=dim,
        value_dim=v.shape[3],
        scale=(dim**-0.5 if call.scale is None else call.scale) * LOG2_E,
        sink=Numbers.of(pointers.sink, call.sink),
        pages=Pages.of(pointers.page_table, table, k),
        pack=Divisor.of(pack),
        kv_heads=Divisor.of(kv_heads),
        row_tiles=Divisor.of(row_tiles),
        line=line,
        team_log2=team_log2,
        radix=Divisor.of(
            min((config.warp_bytes << team_log2) // config.partial_bytes, MOST_PARTIALS)
        ),
        workspace=pointers.workspace,
        descales=Descales.of(call) if config.fp8_cache else None,
        variant=Arguments.of(call.variant),
        key_lists=lists,
    )
