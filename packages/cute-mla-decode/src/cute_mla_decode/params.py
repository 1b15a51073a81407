"""What a latent attention kernel is given, and its tiles. The same on every chip."""

from typing import Any

from cute_core import Address, Record
from cute_core.attention.combine.params import CombineTask, Result
from cute_core.attention.invariant.segments import Splits
from cute_core.attention.mask import Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages
from cute_core.attention.variants.arguments import Arguments, Place
from cute_core.device.rows import Rows
from cute_core.fast_math import Divisor, clamp, divide, maximum, select
from cute_schedulers import Balanced, Piece


class Tile(Record):
    """A KV split with its request looked up. Row `r` is token `r // heads`, head `r % heads`."""

    active: bool
    first: int  # the first key block; blocks go from `last` down
    last: int
    slot: int  # its workspace slot, or -1 if the result is final
    last_whole: int  # later blocks need masking
    position: int  # the position of the request's first token, among its keys
    key_count: int
    key_offset: int  # in a sparse tile, the entry at which the second cache's list starts
    request: int
    batch: int
    token: int  # the request's first token, on the token axis
    row: int  # the tile's first row, in the request
    used: int  # rows that attend
    capacity: int  # rows to write; those after `used` get zeros
    has_sink: bool  # of a tile's KV splits, only the first has the sink
    earlier: int = -1  # the slot that holds the result of the tile's earlier segments

    @property
    def place(self) -> Place:
        return Place(self.request, self.key_count - self.position, self.key_count, 0)

    def next_segment(self, blocks: int, scratch: Any) -> tuple["Tile", "Tile"]:
        """The tile's last keys, down to a multiple of `blocks`, and the rest, if it is active.

        Tensor cores truncate when they accumulate, which over a million keys can lose 0.7%. So a
        segment leaves its result in the `scratch` slot, and the next one adds that with rounding.
        """
        first = maximum(self.first, self.last & -blocks)
        more = first > self.first
        rest = self.replace(active=more, last=first - 1, has_sink=False, earlier=scratch)
        return self.replace(first=first, slot=select(more, scratch, self.slot)), rest


#: A placeholder with the fields of a tile, for reading one from shared memory.
ANY_TILE = Tile(False, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, False, 0)
#: The bytes of a `Tile` in shared memory.
TILE_BYTES = 64


class Params(Record):
    q_latent: Rows
    q_rotary: Rows
    latent: Any  # the cache: `TokenTiles`, or `Rows` for a kernel that gathers
    rotary: Any  # None if there are no such channels
    scales: Rows | None  # where they lie apart from their keys
    pages: Pages
    final: Result
    partial: Result  # batch is the slot, token the row of its tile
    tasks: Address  # for the combine kernel, one for each slot
    heads: Divisor
    scale: float  # times log2(e)
    out_scale: float
    q_descale: Numbers | None
    kv_descale: Numbers | None
    # For plain FP8 rows that are dequantised: the latent and the rotary factor, if they differ.
    part_descales: tuple[Numbers, Numbers] | None
    sink: Numbers
    mask: Mask
    scheduler: Balanced
    variant: Arguments | None

    @property
    def cache_parts(self) -> tuple[Any, ...]:
        return (self.latent,) if self.rotary is None else (self.latent, self.rotary)

    @property
    def q_parts(self) -> tuple[Rows, ...]:
        return (self.q_latent,) if self.rotary is None else (self.q_latent, self.q_rotary)

    def place(self, tile: Tile, row: Any) -> tuple[Any, Any]:
        """The position among the keys, and the head, of one of a tile's rows."""
        token, head = self.heads.divide(tile.row + row)
        return tile.position + token, head

    def is_float32(self, tile: Tile, partial_dtype: str) -> Any:
        """Whether the tile's result is stored so. The scratch slots follow the scheduler's."""
        return tile.slot >= (0 if partial_dtype == "float32" else self.scheduler.slots)

    def tile(self, piece: Piece, tile_m: int, tile_n: int) -> Tile:
        queries, keys = piece.queries, piece.keys
        capacity = clamp(queries.capacity * self.heads.value - piece.row, 0, tile_m)
        used = clamp(queries.length * self.heads.value - piece.row, 0, capacity)
        position = keys.length - queries.length

        def whole_blocks(row: Any, spare: int) -> Any:
            own = position + self.heads.divide(piece.row + row)[0]
            return divide(maximum(self.mask.last_key(own, keys.length) + spare, 0), tile_n)[0]

        return Tile(
            active=piece.active,
            first=piece.first,
            last=clamp(whole_blocks(maximum(used - 1, 0), 0), piece.first, piece.stop - 1),
            slot=select(piece.count > 1, piece.slot, -1),
            last_whole=whole_blocks(0, 1) - 1,
            position=position,
            key_count=keys.length,
            key_offset=keys.offset,
            request=piece.request,
            batch=queries.batch,
            token=queries.offset,
            row=piece.row,
            used=used,
            capacity=capacity,
            has_sink=piece.index == 0,
        )

    def task(self, piece: Piece, tile: Tile, tile_m: int) -> CombineTask:
        first, rest = (slot * tile_m - tile.row for slot in (piece.first_slot, piece.rest_slot))
        merges = self.variant is not None and self.variant.program.changes_merging
        place = tile.place.moved(tile.position) if merges else None
        return CombineTask(
            piece.count,
            piece.index,
            first,
            rest,
            batch=tile.batch,
            token=tile.token,
            row=tile.row,
            rows=tile.capacity,
            head=0,
            place=place,
        )


class InvariantParams(Params):
    """A batch-invariant kernel's. Its tiles' slots count rows of the workspace."""

    splits: Splits
    first_scratch: int  # from this row on, each worker has a tile for the fold of its segments
