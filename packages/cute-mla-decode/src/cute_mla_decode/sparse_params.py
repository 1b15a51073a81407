"""What a sparse kernel is given. Each of its tiles holds heads of one token."""

from typing import Any

from cute_core import Record, Sequences
from cute_core.attention.combine.params import CombineTask
from cute_core.device.rows import Rows
from cute_core.fast_math import Divisor, clamp, divide, maximum, select
from cute_schedulers.static_split import Split, StaticSplit

from .params import Params, Tile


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
    scheduler: StaticSplit  # type: ignore[assignment]
    queries: Sequences
    keys: Sequences  # without a page table, every request has all the slots
    tokens: Divisor  # on the token axis
    token_tiles: Divisor
    indices: Rows  # its heads are a token's entries
    k: int
    topk_length: Rows
    max_score: Rows
    streams: bool  # keys are likely to be read once only

    def sparse_tile(self, split: Split, query: Query, tile_m: int, tile_n: int) -> Tile:
        row = self.token_tiles.divide(split.tile)[1] * tile_m
        capacity = clamp(self.heads.value - row, 0, tile_m)
        last = divide(maximum(query.count - 1, 0), tile_n)[0]
        return Tile(
            active=split.valid,
            first=split.first,
            last=clamp(last, split.first, split.stop - 1),
            slot=select(split.count > 1, split.first_slot + split.index, -1),
            last_whole=0,
            position=0,
            key_count=query.count,
            key_offset=0,
            request=query.request,
            batch=query.batch,
            token=query.token,
            row=row,
            used=select(query.used, capacity, 0),
            capacity=capacity,
            has_sink=split.index == 0,
        )


def task_of(split: Split, tile: Tile, tile_m: int) -> CombineTask:
    states: Any = select(split.valid & (split.count > 1), split.count, 0)
    first, where = split.first_slot * tile_m - tile.row, (tile.batch, tile.token, tile.row)
    return CombineTask(states, split.index, first, first + tile_m, *where, tile.capacity, 0)
