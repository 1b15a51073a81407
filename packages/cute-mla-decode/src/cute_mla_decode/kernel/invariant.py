"""The scheduling warp of a batch-invariant kernel. The other roles get each segment as a tile."""

from cutlass import Boolean, Int32, cute

from cute_core.attention.invariant.fold import mark_folded
from cute_core.attention.invariant.segments import Cut
from cute_core.fast_math import divide, maximum, select
from cute_core.ptx import Value
from cute_schedulers import Piece

from ..params import ANY_TILE, InvariantParams, Tile
from .schedule import Schedule


class InvariantSchedule(Schedule):
    params: InvariantParams

    @cute.jit
    def run(self) -> None:
        line = self.params.scheduler
        worker = divide(cute.arch.block_idx()[0], self.config.ctas)[0]
        scratch = self.params.first_scratch + worker * self.config.tile_m
        piece = line.before_first(worker)
        tile_idx = Int32(0)
        step = Int32(0)
        is_first = Boolean(True)
        while piece.active | is_first:
            piece = line.next(piece)
            if piece.valid:
                tile_idx, step = self.send(tile_idx, step, self.piece_tile(piece), scratch)
            is_first = Boolean(False)
        self.tiles.send(tile_idx, ANY_TILE)

    def cut(self, request: Value) -> Cut:
        return self.params.splits.cut(request)

    def piece_tile(self, piece: Piece) -> Tile:
        """The segments that start inside the piece; or if it is not split, all or nothing.

        A split tile has a `slot` of 0, and also the segments that it does not see. A CTA group
        that gets all of a request may spare it the split, and marks that for the fold kernel.
        """
        cut = self.cut(piece.request)
        first, stop = cut.boundary(piece.first), cut.boundary(piece.stop)
        own = piece.replace(first=first, stop=stop)
        tile = self.params.tile(own, self.config.tile_m, self.config.tile_n)
        is_split = cut.partials > 0
        if self.config.folds_whole_requests:
            line = self.params.scheduler
            is_one_pass = line.rows(piece.queries) <= line.pass_rows.value
            is_whole = is_split & is_one_pass & (first == 0) & (stop == cut.blocks)
            leads = (piece.row == 0) & (cute.arch.lane_idx() == 0)
            mark_folded(self.params.partial.lse.address(cut.first_row, 0, 0), is_whole & leads)
            is_split &= ~is_whole
        return tile.replace(
            active=first < stop,
            last=select(is_split, stop - 1, tile.last),
            slot=select(is_split, Int32(0), -1),
            has_sink=Boolean(True),
        )

    def next_segment(self, tile: Tile, scratch: Value) -> tuple[Tile, Tile]:
        cut, is_split = self.cut(tile.request), tile.slot >= 0
        first = maximum(tile.first, cut.first(tile.last))
        more = first > tile.first
        slot = select(is_split, cut.partial_row(tile.last) + tile.row, select(more, scratch, -1))
        earlier = select(is_split, -1, scratch)
        rest = tile.replace(active=more, last=first - 1, has_sink=False, earlier=earlier)
        return tile.replace(first=first, slot=slot), rest
