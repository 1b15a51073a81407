"""A batch-invariant kernel's schedule and the end of its rows, on any chip.

The other roles get each segment as a tile of its own. Those of a split request go to the workspace
as they are, and the others are folded in the CTA.
"""

import math

from cutlass import Float32

from cute_core.attention.invariant.fold import Denominator, Segment
from cute_core.attention.invariant.kept import Kept
from cute_core.attention.invariant.segments import Cut
from cute_core.attention.lse import Lse, rounded_product
from cute_core.fast_math import maximum, minimum, select
from cute_core.ptx import Value
from cute_core.record import Record
from cute_schedulers import Piece, WorkTile
from cute_schedulers.mixed import MixedLine

from ..params import Params, Tile
from .schedule import Schedule


class InvariantSchedule(Schedule):
    def cut(self, request: Value) -> Cut:
        splits = self.params.scheduler.splits
        # With the very same values, the compiler reads a request once.
        return splits.replace(queries=self.params.queries, keys=self.params.keys).cut(request)

    def tile(self, work: WorkTile, covered: Value) -> Tile:
        """A split tile has all of its request's segments, also those that it does not see.

        Its `slot` is its first row within a partial result.
        """
        tile = super().tile(work, covered)
        cut = self.cut(work.batch)
        token = tile.token - cut.queries.offset
        is_split = (cut.partials > 0) & (token < cut.tokens)
        blocks = tile.blocks.replace(
            first=select(is_split, 0, tile.blocks.first),
            last=select(is_split, cut.blocks - 1, tile.blocks.last),
        )
        row = tile.head * cut.tokens + token * self.params.pack.value
        return tile.replace(blocks=blocks, slot=select(is_split, row, -1))

    def piece_tile(self, line: MixedLine, piece: Piece) -> Tile:
        """The segments that start inside the piece; or if it is not split, all or nothing."""
        block, head = line.place(piece)
        tile = self.tile(WorkTile(block, head, piece.request, 0, piece.valid), piece.covered)
        cut = self.cut(piece.request)
        cut = cut.replace(partials=select(tile.slot >= 0, cut.partials, 0))
        first, stop = cut.boundary(piece.first), cut.boundary(piece.stop)
        blocks = tile.blocks.replace(
            first=maximum(tile.blocks.first, first), last=minimum(tile.blocks.last, stop - 1)
        )
        return tile.replace(
            active=first < stop,
            blocks=blocks,
            streams=line.rows(piece.queries) * self.params.packs.value == line.pack,
        )

    def send_segment(self, tile: Tile, tile_idx: Value) -> tuple[Tile, Tile]:
        cut, blocks = self.cut(tile.request), tile.blocks
        first = maximum(blocks.first, cut.first(blocks.last))
        more, is_split = first > blocks.first, tile.slot >= 0
        taken = tile.replace(
            blocks=blocks.replace(first=first),
            segment=select(is_split, 0, tile.segment + 1),
            slot=select(is_split, cut.partial_row(blocks.last) + tile.slot, -1),
            is_kept=more & ~is_split,
        )
        self.tiles.send(tile_idx, taken)
        rest = blocks.replace(last=first - 1)
        return taken, tile.replace(active=more, blocks=rest, segment=taken.segment)

    def clear_combine_tasks(self, line: MixedLine, piece: Piece) -> None:
        """The fold kernel needs no tasks."""

    def write_combine_task(self, piece: Piece, tile: Tile) -> None:
        """The fold kernel needs no tasks."""


class RowFactors(Record):
    """A row's output is `(O * own + earlier result * earlier) * closing`."""

    own: float  # 1 for a partial result, which is left unscaled
    earlier: float
    closing: float  # from a variant's statistics hook; 0 only for a row that saw no key


def fold_row(
    params: Params,
    tile: Tile,
    row: Value,
    inverse: Value,
    lse: Lse,
    *,
    kept: Kept,
    writes: Value,
    missing: Value,
) -> RowFactors:
    """End a segment of a row. Write its LSE, or in `kept` the denominator for the next one."""
    token, head = params.pack.divide(row)
    head += tile.head
    used, wanted = token < tile.used, writes & (token < tile.capacity)
    is_split, has_earlier = tile.slot >= 0, tile.segment > 1
    if tile.v_descale is not None:
        inverse = rounded_product(inverse, tile.v_descale)
    segment = Segment.of(inverse, lse, used, missing)
    segment.store(params.scheduler.partial.lse.address(0, tile.slot + row, 0), wanted & is_split)

    sink = Denominator.of_sink(params.sink.read(head, used & (tile.segment == 1), -math.inf))
    fold = segment.after(kept.load_denominator(sink, has_earlier), params.variant)
    kept.store_denominator(fold.denominator, tile.is_kept)

    is_final = ~(is_split | tile.is_kept)
    closing = Segment.empty().after(fold.denominator, params.variant)
    closing = closing.closed(params.variant, tile.place, (tile.position + token, head), used)
    address = params.lse.address(tile.batch, tile.token + token, head)
    closing.lse.store(address, wanted & is_final & (params.lse.start != 0), params.lse_words == 2)
    return RowFactors(
        own=select(is_split, Float32(1.0), fold.factor),
        earlier=select(is_split, 0.0, fold.earlier_factor),
        closing=closing.earlier_factor,
    )
