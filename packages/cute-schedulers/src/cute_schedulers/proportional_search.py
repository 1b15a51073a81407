"""A warp's search for its KV splits on a `Proportional` line. Each lane looks at one request."""

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_core import Record
from cute_core.fast_math import (
    WARP_SIZE,
    clamp,
    floor_log2,
    maximum,
    minimum,
    select,
    warp_max,
    warp_prefix_sum,
    warp_sum,
)
from cute_core.ptx import Value, load_shared, store_shared
from cute_core.record import leaves, rebuild

from .proportional import ONE, ONE_LOG2, SCRATCH_BYTES, SNAP, KvSplit, Proportional, Request

#: Stands for the length of a request of several tiles, which rules out aligning.
_SEVERAL_TILES = 1 << 30
#: Requests count as equal if the longest is within this factor of their mean.
_NEARLY_EQUAL = 1.0625


class Extent(Record):
    """Of the whole line."""

    total: int
    longest: int  # of its requests


class Scale(Record):
    """Where the line's requests lie among the workers."""

    factor: float
    is_aligned: bool

    @classmethod
    def of(cls, line: Proportional, extent: Extent) -> "Scale":
        workers, batch, total = line.workers, line.queries.batch, extent.total
        is_equal = (workers.if_equal > 0) & (
            Float32(extent.longest) * Float32(batch) <= _NEARLY_EQUAL * Float32(total)
        )
        spare = workers.count - batch
        is_small = (total <= workers.aligned_share * workers.count) & (extent.longest <= total)
        # No aligned split is longer than its request, or than `total / spare`.
        limit = workers.aligned_slack * workers.count + 2 * total
        fits = (extent.longest * workers.count <= limit) | (total * workers.count <= limit * spare)
        is_aligned = ~is_equal & (spare >= 0) & is_small & fits
        ranges = select(is_equal, workers.if_equal, select(is_aligned, spare, workers.count))
        inverse = cute.arch.rcp_approx(Float32(maximum(total, 1)))
        return cls(Float32(ranges << ONE_LOG2) * inverse, is_aligned)

    def position(self, line: Proportional, requests: Value, length: Value) -> Value:
        """Where the first so many `requests` end, which have this `length` together."""
        scaled = _scaled(length, self.factor)
        workers = minimum(requests, line.queries.batch) + ((scaled + ONE // 2) >> ONE_LOG2)
        return select(self.is_aligned, workers << ONE_LOG2, scaled)


class Search(Record):
    """How far a worker has got. It looks at 32 requests at a time: a *window*."""

    active: bool  # whether another split may follow
    extent: Extent  # unused if there is only one window
    window: int  # its first request
    passed: int  # the line's length before it
    lane: int  # earlier lanes' requests are done,
    tile: int  # and so are this lane's earlier tiles

    def next(self, line: Proportional, worker: Value) -> tuple["Search", KvSplit]:
        lane = cute.arch.lane_idx()
        request = line.read(self.window + lane)
        length = _length(line, request)
        end = self.passed + warp_prefix_sum(length)
        window_end = cute.arch.shuffle_sync(end, WARP_SIZE - 1)
        has_windows = line.queries.batch > WARP_SIZE
        extent = Extent(
            total=select(has_windows, self.extent.total, window_end),
            longest=select(has_windows, self.extent.longest, warp_max(_longest(request, length))),
        )
        scale = Scale.of(line, extent)
        start = scale.position(line, self.window + lane, end - length)
        stop = scale.position(line, self.window + lane + 1, end)

        split, may_follow = self._split(line, worker, request, start, stop)
        is_open = (lane >= self.lane) & (split.tile < request.tiles)
        candidates = Int32(cute.arch.vote_ballot_sync(is_open & (split.valid | may_follow)))
        chosen = floor_log2(candidates & -candidates)
        split, may_follow = _from_lane((split, may_follow), chosen & (WARP_SIZE - 1))
        found = candidates != 0
        may_follow &= found

        stays = may_follow | (candidates & (candidates - 1) != 0)
        next_start = scale.position(line, self.window + WARP_SIZE, window_end)
        reaches_on = _first_worker(line, next_start) <= worker
        search = self.replace(
            active=stays | reaches_on & (self.window + WARP_SIZE < line.queries.batch),
            window=select(stays, self.window, self.window + WARP_SIZE),
            passed=select(stays, self.passed, window_end),
            lane=select(stays, select(may_follow, chosen, chosen + 1), 0),
            tile=select(may_follow, split.tile + 1, 0),
        )
        return search, split.replace(valid=split.valid & found)

    def _split(
        self, line: Proportional, worker: Value, request: Request, start: Value, stop: Value
    ) -> tuple[KvSplit, Value]:
        """The lane's next tile that may be the worker's, and whether the one after it may be."""
        lane = cute.arch.lane_idx()
        own = worker << ONE_LOG2
        width = Float32(maximum(stop - start, 1)) * cute.arch.rcp_approx(Float32(request.tiles))
        # An estimate that errs low: earlier tiles end before the worker's range.
        before = Float32(maximum(own - start - 2 * SNAP, 0)) * cute.arch.rcp_approx(width)
        tile = Int32(cute.arch.fmin(before, Float32(request.tiles)))
        tile = clamp(tile - 1, 0, maximum(request.tiles - 1, 0))
        tile = select(lane == self.lane, maximum(tile, self.tile), tile)
        has_next = tile + 1 < request.tiles
        low, high = (minimum(start + _scaled(n, width), stop) for n in (tile, tile + 1))
        high = select(has_next, high, stop)

        first_worker = _first_worker(line, low)
        most = minimum(line.shortest.divide(request.blocks)[0], line.workers.count)
        end = select(most > 1, minimum(high, low + (most << ONE_LOG2)), low)
        last_worker = clamp((end - SNAP - 1) >> ONE_LOG2, first_worker, line.workers.count - 1)
        density = Float32(request.blocks) * cute.arch.rcp_approx(Float32(maximum(end - low, 1)))

        def cut(position: Value) -> Value:
            """Two workers must agree on it, so it has no sum that could be fused or not."""
            doubled = _scaled(clamp(position - low, 0, end - low), density + density)
            return minimum((doubled + 1) >> 1, request.blocks)

        split = KvSplit(
            valid=(first_worker <= worker) & (worker <= last_worker),
            request=self.window + lane,
            queries=request.queries,
            keys=request.keys,
            tile=tile,
            first=select(worker > first_worker, cut(own), 0),
            stop=select(worker < last_worker, cut(own + ONE), request.blocks),
            index=worker - first_worker,
            count=last_worker - first_worker + 1,
        )
        has_range = worker <= _first_worker(line, stop)
        return split, has_next & has_range & (_first_worker(line, high) <= worker)


@cute.jit
def begin(line: Proportional, worker: Value, scratch: Value, warps: int) -> Search:
    """All `warps` of a CTA call this. `scratch` is `SCRATCH_BYTES` of shared memory for each."""
    extent = Extent(Int32(0), Int32(0))
    window = Int32(0)
    passed = Int32(0)
    if line.queries.batch > WARP_SIZE:
        lane = cute.arch.lane_idx()
        first = cute.arch.warp_idx() * line.run
        length = Int32(0)
        longest = Int32(0)
        for index in cutlass.range(first, first + line.run, WARP_SIZE, unroll=1):
            request = line.read(index + lane)
            length += _length(line, request)
            longest = maximum(longest, _longest(request, _length(line, request)))
        words = [warp_sum(length), warp_max(longest)]
        store_shared(scratch + SCRATCH_BYTES * cute.arch.warp_idx(), words, lane == 0)
        cute.arch.sync_threads()
        length, longest = load_shared(scratch + SCRATCH_BYTES * lane, [Int32] * 2, lane < warps)
        end = warp_prefix_sum(length)
        extent = Extent(cute.arch.shuffle_sync(end, WARP_SIZE - 1), warp_max(longest))
        run_end = Scale.of(line, extent).position(line, (lane + 1) * line.run, end)
        is_before = _first_worker(line, run_end) < worker
        window = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(is_before & (lane < warps))))
        window *= line.run
        passed = warp_sum(select(is_before, length, 0))
    zero = Int32(0)
    return Search(Boolean(worker < line.workers.count), extent, window, passed, zero, zero)


def _length(line: Proportional, request: Request) -> Value:
    length = Float32(request.tiles) * Float32(request.blocks + line.overhead)
    return Int32(cute.arch.fmin(length, line.longest))


def _longest(request: Request, length: Value) -> Value:
    return select(request.tiles > 1, _SEVERAL_TILES, length)


def _scaled(count: Value, factor: Value) -> Value:
    return Int32(Float32(count) * factor)


def _first_worker(line: Proportional, position: Value) -> Value:
    """Of a tile that starts at this position on the scaled line."""
    return minimum((position + SNAP) >> ONE_LOG2, line.workers.count - 1)


def _from_lane(values: tuple, lane: Value) -> tuple:
    moved = (type(x)(cute.arch.shuffle_sync(Int32(x), lane)) for _, x in leaves(values))
    return rebuild(values, moved)
