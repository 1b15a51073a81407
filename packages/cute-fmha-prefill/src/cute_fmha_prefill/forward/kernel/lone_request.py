"""A CTA's first tile in a batch of one request, as a short prompt on an idle server is.

Such a call is mostly start-up. Its tiles need no search, which takes most of a microsecond.
"""

from cutlass import Boolean, Int32, cute

from cute_core.fast_math import minimum
from cute_core.ptx import Value, asm
from cute_schedulers import WorkTile

from ..config import ForwardConfig
from ..params import Params, Tile

#: For each key that a tile has fewer than the longest. A key takes longer, so it still ends first.
_WAIT_NS_PER_KEY = 4
#: About as long as the longest tiles' first loads take.
_LONGEST_WAIT_NS = 2000


def is_lone(params: Params) -> Value:
    return (params.keys.requests.batch == 1) & ~params.scheduler.dispatch.draws_first


def first_tile(config: ForwardConfig, params: Params) -> Tile:
    """The tile that the scheduler would find; not active if that must search after all."""
    queries = params.queries.replace(batch=1)
    keys = params.keys.replace(requests=params.keys.requests.replace(batch=1))
    order = params.scheduler.order
    step, head = order.columns.divide(cute.arch.block_idx()[0])
    blocks = order.block_rows.divide(queries.read(0).capacity + order.block_rows.value - 1)[0]
    found = (step < blocks) & (keys.requests.read(0).length <= order.one_group_keys)
    work = WorkTile(blocks - 1 - step, head, Int32(0), Int32(0), Boolean(True))
    tile = params.replace(queries=queries, keys=keys).tile(work, 0, config)
    is_only_round = blocks * order.heads <= cute.arch.grid_dim()[0]
    _yield_to_longer_tiles(config, params, tile, found & is_only_round)
    return tile.replace(active=found)


def _yield_to_longer_tiles(config: ForwardConfig, params: Params, tile: Tile, when: Value) -> None:
    """All first loads would queue for DRAM together, though only the longest tiles' are urgent."""
    longest = minimum(tile.key_count, params.keys.mask.left)
    fewer = longest - (tile.blocks.last - tile.blocks.first + 1) * config.tile_n
    wait = minimum(fewer * _WAIT_NS_PER_KEY, _LONGEST_WAIT_NS)
    asm("nanosleep.u32 $0;", wait, when=when & (fewer > 0))
