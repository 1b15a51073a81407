"""The schedule of a batch in which decode steps and prefill chunks mix.

A request whose queries fit one tile is bound by memory, and its keys are split evenly along a
`Balanced` line. The others' tiles wait in a queue, longest first. Only as many CTAs take the line
as its share of the work asks for, so that memory and the tensor cores are busy at once; they join
the queue when they are done. If the queue could not fill half of the CTAs, it is split too.
"""

from typing import Any

from cute_core import Span
from cute_core.fast_math import Divisor, clamp, divide, maximum, minimum, select
from cute_schedulers import Balanced, Cursor, Piece, WorkTile
from cute_schedulers.ragged import RaggedOrder

from .keys import Keys

_ANY = 1 << 30
#: What a key block of the line costs, in those of the queue. It errs high, as a CTA can leave the
#: line for the queue but not come back.
_STEP_COST = 1.15


def _blocks(tokens: Any, size: Divisor) -> Any:
    return size.divide(tokens + (size.value - 1))[0]


def _lined(queries: Span, size: Divisor, most: Any) -> Any:
    """How many of a request's blocks of tokens are on the line."""
    tokens = minimum(queries.room, maximum(queries.length, 1))
    return select(queries.length <= most, _blocks(tokens, size), 0)


class Line(Balanced):
    """A row is one tile: `pack` counts the tiles of one block of tokens."""

    spans: Keys = None  # type: ignore[assignment]
    tile_tokens: Divisor = None  # type: ignore[assignment]
    fewest: int = 0  # of the tokens of a request on the line
    most: int = 0

    def _rows(self, queries: Span) -> Any:
        """Tiles that hold only padding are left to the queue."""
        blocks = _lined(queries, self.tile_tokens, self.most)
        return select(queries.length >= self.fewest, blocks * self.pack, 0)

    def _keys(self, request: Any) -> Span:
        """For the queue's requests, only as many as their average tile sees."""
        queries = self.queries.read(request)
        keys = self.spans.read(request, queries)[0]
        hidden = select(self.fewest > 0, maximum(queries.length - self.spans.mask.right, 0) >> 1, 0)
        return keys.replace(length=maximum(keys.length - hidden, 0))

    def begin(self, worker: Any, has_queue: Any, has_counter: Any) -> tuple["Line", Piece]:
        """This line as it is for this batch, and what comes before the worker's first piece."""
        from cutlass import Float32, Int32, cute

        queued = self.replace(
            fewest=self.most + 1, most=_ANY, requests=select(has_queue, self.requests, 0)
        )
        waiting, tiles, _ = queued._survey(False)
        takes_all = (2 * tiles <= self.all_gangs) & (self.fixed_pieces == 0)
        line = self.replace(most=select(takes_all, _ANY, self.most))
        total, passes, longest = line._survey(False)
        own, other = (
            _STEP_COST * Float32(total),
            Float32(select(has_counter & ~takes_all, waiting, 0)),
        )
        gangs = Int32(self.all_gangs * own * cute.arch.rcp_approx(own + other + 1e-9) + 0.99)
        line = line.replace(gangs=Divisor.of(clamp(gangs, 1, self.all_gangs)))
        return line, line._before(worker, total, passes, longest)

    def place(self, piece: Piece) -> tuple[Any, Any]:
        """The piece's block of tokens, and its group of heads."""
        return divide(piece.row, self.pack)


class Queue(RaggedOrder):
    """A request that has tiles here has places for those on the line too; they stay empty."""

    most: int = 0  # of the tokens of a request on the line

    def blocks(self, request: Any, covered: Any) -> Any:
        queries = self.queries.read(request, covered)
        blocks = _blocks(queries.room, self.block_rows)
        return select(blocks > _lined(queries, self.block_rows, self.most), blocks, 0)

    def work(self, cursor: Cursor) -> WorkTile:
        tile = cursor.tile
        lined = _lined(self.queries.read(tile.batch, cursor.covered), self.block_rows, self.most)
        return tile.replace(valid=tile.valid & (tile.block >= lined))
