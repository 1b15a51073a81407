"""What a sparse kernel is given. Each of its tiles holds heads of one token."""

from typing import Any

from cute_core import Record, Sequences
from cute_core.combine import Job
from cute_core.fast_math import Divisor, clamp, divide, maximum, select
from cute_core.rows import Rows

from ..params import Params, Tile
from .deal import Deal, Share


class Query(Record):
    """A token, and which of its indices count."""

    batch: int
    token: int  # on the token axis
    request: int
    used: bool  # it belongs to a request
    count: int  # of its indices that are followed
    keys: int  # of its request
    limit: int  # its indices are valid below this
    overflows: bool  # its request claims tokens that do not exist


class SparseParams(Params):
    scheduler: Deal  # type: ignore[assignment]
    queries: Sequences
    keys: Sequences  # without a page table, every request has all the slots
    tokens: Divisor  # on the token axis
    token_tiles: Divisor
    indices: Rows  # its heads are a token's entries
    k: int
    topk_length: Rows
    max_score: Rows
    streams: bool  # keys are likely to be read once only

    def sparse_tile(self, share: Share, query: Query, tile_rows: int, block_keys: int) -> Tile:
        row = self.token_tiles.divide(share.tile)[1] * tile_rows
        room = clamp(self.heads.value - row, 0, tile_rows)
        last = divide(maximum(query.count - 1, 0), block_keys)[0]
        return Tile(
            active=share.valid,
            first=share.first,
            last=clamp(last, share.first, share.stop - 1),
            slot=select(share.count > 1, share.first_slot + share.index, -1),
            last_whole=0,
            position=0,
            key_count=query.count,
            key_offset=0,
            request=query.request,
            batch=query.batch,
            token=query.token,
            row=row,
            used=select(query.used, room, 0),
            room=room,
            has_sink=share.index == 0,
        )


def job_of(share: Share, tile: Tile, tile_rows: int) -> Job:
    states: Any = select(share.valid & (share.count > 1), share.count, 0)
    first, where = share.first_slot * tile_rows - tile.row, (tile.batch, tile.token, tile.row)
    return Job(states, share.index, first, first + tile_rows, *where, tile.room, 0)
