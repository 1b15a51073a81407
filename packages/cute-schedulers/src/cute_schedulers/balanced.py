"""Splits requests' keys evenly between workers, from lengths that only the GPU knows.

A request's query rows form tiles. A *gang* of workers takes that many tiles over the same keys at
once, so that the keys come from memory once; that is a *pass*. All passes are laid end to end, each
as long as its key blocks plus an overhead, and each gang takes an equal stretch. Every worker works
this out for itself, so there is no planning launch.

A line whose positions would overflow 32 bits is *coarse*: it counts pieces in place of key blocks,
and each gang takes an equal number of whole passes.
"""

from typing import Any

from cute_core import Record, Sequences, Span
from cute_core.device.branch import branch
from cute_core.fast_math import (
    Divisor,
    ceil_div,
    divide,
    floor_log2,
    maximum,
    minimum,
    on_host,
    select,
)

from .orders import check_counts

#: Stretches that end where passes end cut fewer of them. They may be longer by one part in 2**this.
_TOLERANCE_LOG2 = 4
#: Positions on a line stay below this.
LINE_LIMIT = 1 << 30


class Piece(Record):
    """Key blocks `first` to `stop - 1` for one tile of a request's rows."""

    active: bool  # False ends the worker's loop
    valid: bool  # False is a piece to skip
    request: int
    queries: Span
    keys: Span
    row: int  # the tile's first, in the request
    first: int
    stop: int
    index: int  # among the tile's pieces
    count: int  # of those; with more than one, each leaves its result in a slot
    first_slot: int  # that of piece 0
    rest_slot: int  # that of piece 1; the others follow, `gang` apart
    slot: int
    covered: int
    worker: int
    _stretch: int
    _pass_length: int
    _next: int  # a position on the line
    _passed: int  # the position at which `request` starts
    _coarse: bool


_NO_SPAN = Span(0, 0, 0, 0)
_ZEROS: Any = (0,) * 14
#: No piece follows this one.
NO_PIECE = Piece(False, False, 0, _NO_SPAN, _NO_SPAN, *_ZEROS, False)


class Balanced(Record):
    """Made by `balanced`. In a kernel, a whole warp calls `first` and `next` together."""

    queries: Sequences
    keys: Sequences
    requests: int
    pack: int
    tile_rows: int
    pass_rows: Divisor
    block_keys: Divisor
    gang: Divisor
    gangs: Divisor  # that share the line; a subclass may leave some out
    all_gangs: int
    overhead: int
    fixed_pieces: int  # 0 unless splits depend on the request alone
    fixed_blocks: int
    pass_length: int = 0  # of every pass, if they are padded to one

    padding = True  # for `warp_search`

    @property
    def workers(self) -> int:
        return self.all_gangs * self.gang.value

    @property
    def slots(self) -> int:
        """How many partial results there can be. Only a stretch's two ends can cut a pass."""
        fixed = self.queries.batch * self.fixed_pieces * self.gang.value
        return select(self.fixed_pieces > 0, fixed, 2 * self.workers)

    @property
    def coarse_cost(self) -> int:
        """The length of a pass on a coarse line."""
        return maximum(self.fixed_pieces, 1)

    def first(self, worker: Any) -> Piece:
        return self.next(self.before_first(worker))

    def before_first(self, worker: Any) -> Piece:
        """What `next` turns into the first piece, for a loop that has one copy of its code."""
        return self._before(worker, *self._survey(on_host(worker)))

    def _survey(self, on_ints: bool) -> tuple[Any, Any, Any]:
        """The line's length, its number of passes, and the longest of them.

        The first is -1 if the line must be coarse, and the second if it is too long even then.
        """
        if on_ints:
            covered = max(map(self.end, range(self.requests)), default=0)
            sizes = [(self.passes(r, covered), self.cost(r)) for r in range(self.requests)]
            total, passes = sum(n * cost for n, cost in sizes), sum(n for n, _ in sizes)
            return (
                total if total < LINE_LIMIT else -1,
                passes if passes * self.coarse_cost < LINE_LIMIT else -1,
                max((cost for n, cost in sizes if n), default=0),
            )
        from .warp_search import survey

        return survey(self)

    def _before(self, worker: Any, total: Any, passes: Any, longest: Any) -> Piece:
        """What `next` turns into the worker's first piece."""
        even = maximum(self._shared(total), 2 * self.overhead)
        # If all passes are about as long, each can take whole gangs, or each gang whole passes.
        gangs = maximum(divide(self.gangs.value, maximum(passes, 1))[0], 1)
        part = maximum(ceil_div(maximum(longest - self.overhead, 1), gangs), self.overhead)
        rounds = maximum(self._shared(passes), 1)
        fits = rounds * (part + self.overhead) - self.overhead <= even + (even >> _TOLERANCE_LOG2)
        coarse = total < 0
        coarse_stretch = select(passes < 0, 0, rounds * self.coarse_cost)
        stretch = select(coarse, coarse_stretch, select(fits, rounds * part, even))
        return NO_PIECE.replace(
            worker=worker,
            _stretch=stretch,
            _pass_length=select(coarse, self.coarse_cost, select(fits, gangs * part, 0)),
            _next=self.gang.divide(worker)[0] * stretch,
            _coarse=coarse,
        )

    def next(self, piece: Piece) -> Piece:
        return self.cut(self.find(piece))

    def may_stay_empty(self, slot: Any, piece: Piece) -> Any:
        """Worker `slot % workers` may mark such a slot as empty before its first `piece`."""
        place, member = self.gang.divide(slot)
        request, place = divide(place, maximum(self.fixed_pieces, 1))
        queries, blocks = self.queries.read(request), self._blocks(self._keys(request))
        most, size = self._fixed_split(self._passes(queries), blocks)
        (number, index), count = divide(place, most), ceil_div(blocks, size)
        has_rows = self._row(number, member) < self.rows(queries)
        taken = select(has_rows & (count > 1) & (piece._stretch > 0), count, 0)
        return (self.fixed_pieces == 0) | (taken <= index)

    def passes(self, request: Any, covered: Any) -> Any:
        return self._passes(self.queries.read(request, covered))

    def cost(self, request: Any) -> Any:
        return self._cost(self._blocks(self._keys(request)))

    def tiles(self, request: Any, covered: Any) -> Any:
        """The request's length on the line."""
        return self.passes(request, covered) * self.cost(request)

    def end(self, request: Any) -> Any:
        """The token after a real request's room, else 0."""
        span = self.queries.read(request)
        return select(request < self.queries.batch, span.offset + span.capacity, 0)

    def rows(self, queries: Span) -> Any:
        return queries.capacity * self.pack

    def _keys(self, request: Any) -> Span:
        return self.keys.read(request)

    def _passes(self, queries: Span) -> Any:
        return self.pass_rows.divide(self.rows(queries) + (self.pass_rows.value - 1))[0]

    def _blocks(self, keys: Span) -> Any:
        """At least one: a request without keys still has zeros to write."""
        return self.block_keys.divide(maximum(keys.length - 1, 0))[0] + 1

    def _cost(self, blocks: Any) -> Any:
        return select(self.pass_length > 0, self.pass_length, blocks + self.overhead)

    def _shared(self, amount: Any) -> Any:
        return self.gangs.divide(amount + (self.gangs.value - 1))[0]

    def _row(self, number: Any, member: Any) -> Any:
        return number * self.pass_rows.value + member * self.tile_rows

    def _fixed_split(self, passes: Any, blocks: Any) -> tuple[Any, Any]:
        """The slots of each pass, and the blocks in a piece. Many passes need no splitting."""
        most = maximum(self.fixed_pieces >> floor_log2(2 * maximum(passes, 1) - 1), 1)
        rounded_up = (blocks + most - 1) >> floor_log2(most)
        return most, maximum(rounded_up, self.fixed_blocks)

    def find(self, piece: Piece) -> Piece:
        """`piece`, moved on to the request in which the next one starts."""
        line, at = self.replace(pass_length=piece._pass_length), piece._next
        request, passed, covered = piece.request, piece._passed, piece.covered
        if on_host(at):
            while request < self.requests and passed + (n := line.tiles(request, covered)) <= at:
                request, passed, covered = request + 1, passed + n, max(covered, self.end(request))
        else:
            from .warp_search import find_request

            request, passed, covered = find_request(line, at, request, passed, covered)
        return piece.replace(request=request, _passed=passed, covered=covered)

    def cut(self, found: Piece) -> Piece:
        """The worker's next piece, of the request that was `found`."""
        at, request, passed, stretch = found._next, found.request, found._passed, found._stretch
        gang, member = self.gang.divide(found.worker)
        queries, keys = self.queries.read(request, found.covered), self._keys(request)
        passes, blocks = self._passes(queries), self._blocks(keys)
        cost = self.replace(pass_length=found._pass_length)._cost(blocks)
        number, within = divide(at - passed, cost)
        # The overhead comes before a pass's blocks, and padding after them.
        lead = select(found._pass_length > 0, 0, self.overhead)
        origin = at - within + lead
        start, limit = maximum(within - lead, 0), (gang + 1) * stretch - origin
        coarse = found._coarse
        limit = select(coarse & (limit > 0), blocks, limit)

        def even() -> tuple[Any, ...]:
            ends = origin, origin + select(coarse, 0, blocks - 1)
            opener, closer = (divide(x, maximum(stretch, 1))[0] for x in ends)
            count = minimum(closer, self.gangs.value - 1) - opener + 1
            return start, limit, gang - opener, count, self.all_gangs + opener, opener + 1

        def fixed() -> tuple[Any, ...]:
            """Such a piece goes, whole, to the gang in whose stretch it starts."""
            most, size = self._fixed_split(passes, blocks)
            index = select(coarse, within, ceil_div(start, size))
            place = request * self.fixed_pieces + number * most
            first = minimum(index * size, blocks)
            return first, first + size, index, ceil_div(blocks, size), place, place + 1

        first, stop, index, count, *places = branch(self.fixed_pieces > 0, fixed, even)
        stop = minimum(stop, blocks)
        first_slot, rest_slot = (p * self.gang.value + member for p in places)
        # Whatever the arrays hold, and even if the line overflows, pieces stay in bounds.
        active = (request < self.requests) & (first < limit) & (at >= passed) & (number < passes)
        row = self._row(number, member)
        has_rows = row < self.rows(queries)
        return found.replace(
            active=active & (origin >= 0),
            valid=active & has_rows & (first < stop) & (index >= 0) & (index < count),
            queries=queries,
            keys=keys,
            row=row,
            first=first,
            stop=stop,
            index=index,
            count=count,
            first_slot=first_slot,
            rest_slot=rest_slot,
            slot=select(index == 0, first_slot, rest_slot + (index - 1) * self.gang.value),
            _next=select(stop < blocks, select(coarse, at + 1, origin + stop), at - within + cost),
        )


def balanced(
    queries: Sequences,
    keys: Sequences,
    workers: int,
    *,
    tile_rows: int,
    block_keys: int,
    pack: int = 1,
    gang: int = 1,
    overhead: int = 1,
    fixed_pieces: int = 0,
    fixed_blocks: int = 1,
) -> Balanced:
    """A split-KV schedule for up to `workers` CTAs or clusters; launch `.workers` of them.

    A request has `pack` rows for each token of its room, and the margins of ragged queries get
    tiles too. `overhead` is what starting a piece costs, in key blocks.

    With `fixed_pieces`, a power of two, a request's split depends on its own lengths alone: its
    passes share that many slots, in pieces of at least `fixed_blocks` blocks.
    """
    check_counts(1, tile_rows=tile_rows, block_keys=block_keys, pack=pack, gang=gang)
    check_counts(1, overhead=overhead, fixed_blocks=fixed_blocks)
    check_counts(gang, workers=workers)
    check_counts(0, fixed_pieces=fixed_pieces, rows=queries.tokens * pack)
    if fixed_pieces & (fixed_pieces - 1):
        raise ValueError(f"fixed_pieces must be 0 or a power of two, got {fixed_pieces}")
    return Balanced(
        queries=queries,
        keys=keys,
        requests=queries.batch + Sequences.MARGINS,
        pack=pack,
        tile_rows=tile_rows,
        pass_rows=Divisor.of(tile_rows * gang),
        block_keys=Divisor.of(block_keys),
        gang=Divisor.of(gang),
        gangs=Divisor.of(workers // gang),
        all_gangs=workers // gang,
        overhead=overhead,
        fixed_pieces=fixed_pieces,
        fixed_blocks=fixed_blocks,
    )
