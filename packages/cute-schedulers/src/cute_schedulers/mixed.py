"""The schedule of a batch in which decode steps and prefill chunks mix.

A request whose queries fit one tile is bound by memory, so its keys are split evenly along the
stream-K line of `Balanced`. The other requests' tiles wait in a queue, longest first. Only as many
CTAs take the line as its share of the work asks for, so that memory and the tensor cores are busy
at once; they join the queue when they are done. If the queue could not fill half of the CTAs, or
its longest tile is a quarter more than a CTA's share, its tiles go on the line too.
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


def _blocks_on_line(queries: Span, size: Divisor, most: Any) -> Any:
    """How many of a request's blocks of tokens are on the line."""
    tokens = minimum(queries.capacity, maximum(queries.length, 1))
    return select(queries.length <= most, _blocks(tokens, size), 0)


class MixedLine(Balanced):
    """The stream-K part. Here a "row" is a whole tile, and `pack` the tiles of a token block."""

    spans: Keys = None  # type: ignore[assignment]
    tile_tokens: Divisor = None  # type: ignore[assignment]
    fewest: int = 0  # requests with `fewest` to `most` query tokens are on the line
    most: int = 0
    # The cost of a key block on the line, over that of one in the queue.
    step_cost: float = 1.0

    def rows(self, queries: Span) -> Any:
        """The request's tiles on the line. Those that hold only padding are left to the queue."""
        blocks = _blocks_on_line(queries, self.tile_tokens, self.most)
        return select(queries.length >= self.fewest, blocks * self.pack, 0)

    def _keys(self, request: Any) -> Span:
        """The request's keys. For one in the queue, only as many as its average tile sees."""
        queries = self.queries.read(request)
        keys = self.spans.read(request, queries)[0]
        hidden = select(self.fewest > 0, maximum(queries.length - self.spans.mask.right, 0) >> 1, 0)
        return keys.replace(length=maximum(keys.length - hidden, 0))

    def begin(self, worker: Any, has_queue: Any, has_counter: Any) -> tuple["MixedLine", Piece]:
        """Divide this batch between line and queue. Returns the line, and its `before_first`."""
        queued = self.replace(fewest=self.most + 1, most=_ANY)
        waiting, tiles, longest = branch(has_queue, lambda: queued._survey(False), lambda: (0,) * 3)
        share = self._per_gang(maximum(waiting, 0))
        is_uneven = (waiting > 0) & (longest - share > share >> 2)
        takes_all = ((2 * tiles <= self.all_gangs) | is_uneven) & (self.fixed_pieces == 0)
        line = self.replace(most=select(takes_all, _ANY, self.most))
        total, passes, longest = line._survey(False)

        def shared() -> tuple[Divisor, Any]:
            gangs = clamp(self._gangs_on_line(total, waiting, tiles), 1, self.all_gangs)
            return Divisor.of(gangs), self._spread(worker, gangs)

        is_shared = has_counter & ~takes_all & (waiting > 0)
        gangs, place = branch(is_shared, shared, lambda: (self.gangs, worker))
        line = line.replace(gangs=gangs)
        return line, line._before(place, total, passes, longest)

    def _spread(self, worker: Any, taken: Any) -> Any:
        """Renumber the workers, so that the first `taken` CTA groups lie evenly among the others.

        Consecutive CTAs often share a GPC, whose link to L2 the line's CTAs would saturate.
        """
        gang, member = self.gang.divide(worker)
        before, after = (self.gangs.divide(n * taken)[0] for n in (gang, gang + 1))
        return select(after > before, before, taken + gang - before) * self.gang.value + member

    def _gangs_on_line(self, total: Any, waiting: Any, tiles: Any) -> Any:
        """How many CTA groups take the line. The others get whole rounds of the queue's tiles."""
        from cutlass import Float32, Int32, cute

        def over(a: Any, b: Any) -> Any:
            return Float32(a) * cute.arch.rcp_approx(Float32(b) + 1e-6)

        def beside(rounds: Any) -> Any:
            return self.all_gangs - Int32(over(tiles, rounds) + 0.99)

        def beats_one_more(gangs: Any, rounds: Any) -> Any:
            return own < Float32(gangs) * tile * (rounds + 1)

        own = self.step_cost * Float32(total)
        tile = over(waiting, tiles)
        # An even division gives a fraction of a round. Round down if the line then ends in time.
        rounds = Float32(maximum(Int32(over(over(own, tile) + Float32(tiles), self.all_gangs)), 1))
        few, more = beside(rounds), beside(rounds + 1)
        more = select(beats_one_more(more, rounds + 1), more, more + 1)
        return select(beats_one_more(few, rounds), few, more)

    def place(self, piece: Piece) -> tuple[Any, Any]:
        """The piece's block of tokens, and its group of heads."""
        return divide(piece.row, self.pack)


class MixedQueue(RaggedOrder):
    """The queue. A request with tiles here also has indices for those on the line, not valid."""

    most: int = 0  # requests with up to so many query tokens are on the line

    def blocks(self, request: Any, covered: Any) -> Any:
        queries = self.queries.read(request, covered)
        blocks = _blocks(queries.capacity, self.block_rows)
        return select(blocks > _blocks_on_line(queries, self.block_rows, self.most), blocks, 0)

    def may_have_tiles(self) -> Any:
        """In a kernel. If the line took all tiles, only padding is left, and there is seldom any.

        A CTA's last tile waits for this answer, which a search would give microseconds later.
        """
        from .warp_search import has_blocks

        exists = self.size > 0
        may_be_empty = exists & (self.most == _ANY)
        return branch(may_be_empty, lambda: (has_blocks(self),), lambda: (exists,))[0]

    def work(self, cursor: Cursor) -> WorkTile:
        tile = cursor.tile
        on_line = _blocks_on_line(
            self.queries.read(tile.batch, cursor.covered), self.block_rows, self.most
        )
        return tile.replace(valid=tile.valid & (tile.block >= on_line))
