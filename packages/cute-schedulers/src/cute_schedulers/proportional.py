"""Stream-K for decode steps, short enough to run before a kernel's first load.

A request's queries form tiles, usually one. All tiles are laid end to end, each as long as its key
blocks plus an overhead, and this *line* is scaled so that each worker's range has length `ONE`. A
tile goes to the workers whose ranges it overlaps, in proportion. An overlap under `SNAP` does not
count, so equal requests that divide the workers are cut where they end. Unlike `Balanced`, this
needs no division and, up to 32 requests, a single read of the lengths.

Requests of about equal length go to as many workers as divide them evenly. Others go to all. In a
small step, a worker's second split then costs more than an uneven load does, so its line is
*aligned*: each request gets one whole worker, and whole spare ones in proportion to its length.

The search is in `proportional_search`, which imports the DSL.
"""

from typing import Any

from cute_core import Record, Sequences, Span, Static
from cute_core.attention.keys import Keys
from cute_core.fast_math import WARP_SIZE, Divisor, ceil_div, minimum, select

from .orders import LINE_LIMIT

ONE_LOG2 = 16
ONE = 1 << ONE_LOG2
SNAP = ONE // 16
#: The shared memory that the search needs for each warp of a CTA.
SCRATCH_BYTES = 8


class Request(Record):
    queries: Span
    keys: Span  # from the first visible one
    tiles: int
    blocks: int


class Workers(Record):
    """How many take the line, and when it is aligned. Lengths are in key blocks."""

    count: int  # under 2**14, so that positions on the scaled line fit 32 bits
    if_equal: int  # how many of them take equal requests; 0 if these are treated like others
    aligned_share: int  # a line with at most so much for each may be aligned,
    aligned_slack: int  # if no split is then this much longer than two such shares


class Proportional(Record):
    queries: Sequences
    keys: Keys
    block_keys: Static[int]
    tile_tokens: Divisor
    most_tokens: int  # longer requests are left out
    workers: Workers
    overhead: int  # what a tile costs besides its key blocks, in blocks
    shortest: Divisor  # a tile has at most one KV split for so many blocks
    longest: float  # a request's greatest length on the line, which keeps the sum in 32 bits
    run: int  # requests that each warp of a CTA sums
    most_blocks: int | None = None  # of a tile, if it skips keys

    @classmethod
    def of(
        cls,
        queries: Sequences,
        keys: Keys,
        *,
        block_keys: int,
        tile_tokens: int,
        most_tokens: int,
        workers: Workers,
        overhead: int,
        shortest: int,
        warps: int,
    ) -> "Proportional":
        return cls(
            queries=queries,
            keys=keys,
            block_keys=block_keys,
            tile_tokens=Divisor.of(tile_tokens),
            most_tokens=most_tokens,
            workers=workers,
            overhead=overhead,
            shortest=Divisor.of(shortest),
            longest=LINE_LIMIT // (queries.batch + 1),
            run=ceil_div(queries.batch, warps * WARP_SIZE) * WARP_SIZE,
        )

    def read(self, request: Any) -> Request:
        queries = self.queries.read(request)
        keys = self.keys.visible(request, queries)
        tiles = self.tile_tokens.divide(queries.capacity + (self.tile_tokens.value - 1))[0]
        is_taken = (request < self.queries.batch) & (queries.capacity <= self.most_tokens)
        tiles = select(is_taken, tiles, 0)
        return Request(queries, keys, tiles, self.blocks(keys))

    def blocks(self, keys: Span) -> Any:
        blocks = ceil_div(keys.length, self.block_keys)
        return blocks if self.most_blocks is None else minimum(blocks, self.most_blocks)


class KvSplit(Record):
    """A worker's part of one tile: key blocks `first` to `stop - 1`, which may be none."""

    valid: bool  # False is a split to skip
    request: int
    queries: Span
    keys: Span
    tile: int  # among the request's
    first: int
    stop: int
    index: int  # among the tile's splits, which go to consecutive workers
    count: int


def slot_of(first_worker: Any, distance: Any) -> Any:
    """The workspace slot of the split that lies so many workers after its tile's first.

    A worker has two: one for a tile that began before its range, one for a tile that runs past it.
    """
    return 2 * (first_worker + distance) + select(distance == 0, 1, 0)
