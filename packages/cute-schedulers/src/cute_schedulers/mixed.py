"""The schedule of a batch in which decode steps and prefill chunks mix.

A request whose queries fit one tile is bound by memory, and its keys are split evenly along a
`Balanced` line. The others' tiles wait in a queue, longest first. Only as many CTAs take the line
as its share of the work asks for, so that memory and the tensor cores are busy at once; they join
the queue when they are done. If the queue could not fill half of the CTAs, it is split too.
"""

from typing import Any

from cute_core import Span
from cute_core.attention.keys import Keys
from cute_core.device.branch import branch
from cute_core.fast_math import Divisor, clamp, divide, maximum, minimum, select

from . import Balanced, Cursor, Piece, WorkTile
from .ragged import RaggedOrder

_ANY = 1 << 30


def _blocks(tokens: Any, size: Divisor) -> Any:
    return size.divide(tokens + (size.value - 1))[0]


def _lined(queries: Span, size: Divisor, most: Any) -> Any:
    """How many of a request's blocks of tokens are on the line."""
    tokens = minimum(queries.capacity, maximum(queries.length, 1))
    return select(queries.length <= most, _blocks(tokens, size), 0)


class MixedLine(Balanced):
    """A row is one tile: `pack` counts the tiles of one block of tokens."""

    spans: Keys = None  # type: ignore[assignment]
    tile_tokens: Divisor = None  # type: ignore[assignment]
    fewest: int = 0  # of the tokens of a request on the line
    most: int = 0
    step_cost: float = 1.0  # of a key block of the line, in those of the queue

    def rows(self, queries: Span) -> Any:
        """Tiles that hold only padding are left to the queue."""
        blocks = _lined(queries, self.tile_tokens, self.most)
        return select(queries.length >= self.fewest, blocks * self.pack, 0)

    def _keys(self, request: Any) -> Span:
        """For the queue's requests, only as many as their average tile sees."""
        queries = self.queries.read(request)
        keys = self.spans.read(request, queries)[0]
        hidden = select(self.fewest > 0, maximum(queries.length - self.spans.mask.right, 0) >> 1, 0)
        return keys.replace(length=maximum(keys.length - hidden, 0))

    def begin(self, worker: Any, has_queue: Any, has_counter: Any) -> tuple["MixedLine", Piece]:
        """This line as it is for this batch, and what comes before the worker's first piece."""
        queued = self.replace(fewest=self.most + 1, most=_ANY)
        waiting, tiles = branch(has_queue, lambda: queued._survey(False)[:2], lambda: (0, 0))
        takes_all = (2 * tiles <= self.all_gangs) & (self.fixed_pieces == 0)
        line = self.replace(most=select(takes_all, _ANY, self.most))
        total, passes, longest = line._survey(False)

        def shared() -> tuple[Divisor, Any]:
            gangs = clamp(self._share(total, waiting, tiles), 1, self.all_gangs)
            return Divisor.of(gangs), self._spread(worker, gangs)

        is_shared = has_counter & ~takes_all & (waiting > 0)
        gangs, place = branch(is_shared, shared, lambda: (self.gangs, worker))
        line = line.replace(gangs=gangs)
        return line, line._before(place, total, passes, longest)

    def _spread(self, worker: Any, taken: Any) -> Any:
        """Renumber the workers, so that the first `taken` gangs lie evenly among the others.

        Consecutive CTAs often share a group of SMs, whose link to L2 the line's would saturate.
        """
        gang, member = self.gang.divide(worker)
        before, after = (self.gangs.divide(n * taken)[0] for n in (gang, gang + 1))
        return select(after > before, before, taken + gang - before) * self.gang.value + member

    def _share(self, total: Any, waiting: Any, tiles: Any) -> Any:
        """How many gangs take the line. The others get whole rounds of the queue's tiles."""
        from cutlass import Float32, Int32, cute

        def over(a: Any, b: Any) -> Any:
            return Float32(a) * cute.arch.rcp_approx(Float32(b) + 1e-6)

        def beside(rounds: Any) -> Any:
            return self.all_gangs - Int32(over(tiles, rounds) + 0.99)

        def beats_one_more(gangs: Any, rounds: Any) -> Any:
            return own < Float32(gangs) * tile * (rounds + 1)

        own, tile = self.step_cost * Float32(total), over(waiting, tiles)
        # An even share gives a fraction of a round. Go down if the line then ends in time.
        rounds = Float32(maximum(Int32(over(over(own, tile) + Float32(tiles), self.all_gangs)), 1))
        few, more = beside(rounds), beside(rounds + 1)
        more = select(beats_one_more(more, rounds + 1), more, more + 1)
        return select(beats_one_more(few, rounds), few, more)

    def place(self, piece: Piece) -> tuple[Any, Any]:
        """The piece's block of tokens, and its group of heads."""
        return divide(piece.row, self.pack)


class MixedQueue(RaggedOrder):
    """A request that has tiles here has places for those on the line too; they stay empty."""

    most: int = 0  # of the tokens of a request on the line

    def blocks(self, request: Any, covered: Any) -> Any:
        queries = self.queries.read(request, covered)
        blocks = _blocks(queries.capacity, self.block_rows)
        return select(blocks > _lined(queries, self.block_rows, self.most), blocks, 0)

    def work(self, cursor: Cursor) -> WorkTile:
        tile = cursor.tile
        lined = _lined(self.queries.read(tile.batch, cursor.covered), self.block_rows, self.most)
        return tile.replace(valid=tile.valid & (tile.block >= lined))
