"""The fold kernel: merges a split request's partial results, in the order that one CTA would.

A warp takes one chunk of a row through all the segments, 32 at a time. First each lane works out
one segment's factors. Then it applies all of them to its own four channels.
"""

import math

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ...fast_math import WARP_SIZE, maximum, select
from ...ptx import Value, asm, load_global, pack_all, store_global
from ...record import Record, Static
from ..sequences import Sequences
from ..variants import emit
from ..variants.arguments import Place
from .fold import (
    Denominator,
    Fold,
    Segment,
    Step,
    add_earlier,
    is_marked,
    scaled,
    without_negative_zeros,
)
from .params import CHANNELS, CHUNK_CHANNELS, WARPS, FoldParams
from .segments import Cut


class Total(Record):
    denominator: Denominator
    factor: float  # of the last step, for the variant's output hook
    values: tuple[float, ...]


def _of_lane(value: Value, lane: Value) -> Value:
    return cute.arch.shuffle_sync(value, lane)


def _denominator_before(segment: Segment, start: Denominator) -> Denominator:
    """`start`, after the segments of the lanes before this one."""
    lane = cute.arch.lane_idx()

    def from_earlier_lane(value: Value, distance: int) -> Value:
        return cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)

    max_lse = select(lane == 0, start.max_lse, from_earlier_lane(segment.lse.value, 1))
    for distance in (1, 2, 4, 8, 16):
        max_lse = cute.arch.fmax(max_lse, from_earlier_lane(max_lse, distance))

    # Sums are rounded, so they must go in order.
    own = segment.step(max_lse)
    total = start.sum
    for i in range(WARP_SIZE - 1):
        step = Step(max_lse, _of_lane(own.decay, i), _of_lane(own.weight, i))
        total = select(i < lane, step.sum_after(total), total)
    return Denominator(max_lse, total)


class Folder(Record):
    """One lane's channels."""

    dtype: Static[str]
    params: FoldParams
    cut: Cut
    place: Place
    token: int
    head: int
    channel: int  # the first

    @cute.jit
    def run(self) -> None:
        sink = Denominator.of_sink(self.params.sink.read(self.head, self.is_used(), -math.inf))
        total = Total(sink, Float32(0.0), (Float32(0.0),) * CHANNELS)
        first = Int32(0)
        while first < self.steps():
            total = self.add_partials(total, first)
            first += WARP_SIZE
        self.store(total)

    def is_used(self) -> Value:
        return self.token < self.cut.queries.length

    def is_wanted(self) -> Value:
        return (self.token < self.cut.tokens) & (self.channel < self.params.channels)

    def steps(self) -> Value:
        return maximum(self.cut.partials + self.params.closing_steps, 1)

    def position_and_head(self) -> tuple[Value, Value]:
        return self.cut.keys.length - self.cut.queries.length + self.token, self.head

    def in_output(self) -> tuple[Value, Value, Value]:
        return self.cut.queries.batch, self.cut.queries.offset + self.token, self.head

    def add_partials(self, total: Total, first: Value) -> Total:
        params, cut, partial = self.params, self.cut, self.params.partial
        packs, head = params.pack.divide(self.head)
        row = cut.first_row + (packs * cut.tokens + self.token) * params.pack.value + head
        row += first * cut.rows
        count = select(self.is_used(), cut.partials - first, 0)
        lane = cute.arch.lane_idx()
        segment = Segment.load(partial.lse.address(0, row + lane * cut.rows, 0), lane < count)

        count = select(self.is_wanted(), count, 0)
        address = partial.out.address(0, row, 0) + Int64(4 * self.channel)
        loaded = []
        for i in range(WARP_SIZE):
            loaded.append(load_global(address, [Float32(0.0)] * CHANNELS, i < count))
            address += partial.out.token_stride * cut.rows

        last_lane = self.steps() - 1 - first
        fold = self.fold(segment, total.denominator, is_last=lane == last_lane)
        sums = total.values
        for i, values in enumerate(loaded):
            factor, earlier_factor = _of_lane(fold.factor, i), _of_lane(fold.earlier_factor, i)
            sums = tuple(
                add_earlier(scaled(own, factor), earlier, earlier_factor)
                for own, earlier in zip(values, sums, strict=True)
            )
        joint = fold.denominator
        denominator = Denominator(*(_of_lane(x, WARP_SIZE - 1) for x in (joint.max_lse, joint.sum)))
        return Total(denominator, _of_lane(fold.factor, last_lane & (WARP_SIZE - 1)), sums)

    def fold(self, segment: Segment, start: Denominator, is_last: Value) -> Fold:
        """This lane's step. The row's last one writes its LSE."""
        variant, merged = self.params.variant, self.params.merged
        fold = segment.after(_denominator_before(segment, start), variant)
        fold = fold.closed(variant, self.place, self.position_and_head(), is_last & self.is_used())
        leads = is_last & (self.channel < CHUNK_CHANNELS) & (self.token < self.cut.tokens)
        address = merged.lse.address(*self.in_output())
        fold.lse.store(address, leads & (merged.lse.start != 0), merged.lse_words == 2)
        return fold

    def store(self, total: Total) -> None:
        params = self.params
        channels, row = (self.channel, range(CHANNELS)), self.position_and_head()
        values = without_negative_zeros(total.values)
        values = emit.output(params.variant, self.place, row, values, channels, total.factor)
        address = params.merged.out.address(*self.in_output()) + Int64(2 * self.channel)
        store_global(address, pack_all(values, self.dtype), self.is_wanted())


def _folder(dtype: str, params: FoldParams, request: Value, cut: Cut, chunk: Value) -> Folder:
    length = params.splits.keys.length(request)
    place = Place(request, cut.queries.length, length, length - cut.keys.length)
    row, in_row = params.chunks.divide(chunk)
    channel = in_row * CHUNK_CHANNELS + cute.arch.lane_idx() * CHANNELS
    return Folder(dtype, params, cut, place, *params.heads.divide(row), channel)


@cute.jit
def run(dtype: str, params: FoldParams) -> None:
    """The kernel's body. Round 0 warms up the instruction cache while the attention kernel runs.

    It folds a request past the last, which has no token, and so reads and writes no result.
    """
    cta = cute.arch.block_idx()[0]
    own, part = params.spread.divide(cta)
    first = part * WARPS + cute.arch.warp_idx()
    for round_idx in cutlass.range(select(cta < params.warming_ctas, 0, 1), 2, unroll=1):
        is_live = round_idx == 1
        if is_live:
            asm("griddepcontrol.wait;")
        request = select(is_live, own, params.splits.queries.batch + Sequences.MARGINS)
        cut = params.splits.cut(request)
        is_split = cut.partials > 0
        first_record = params.partial.lse.address(0, cut.first_row, 0)
        is_done = is_marked(first_record, is_split & params.reads_marks)
        chunks = select(is_split & ~is_done, cut.rows * params.chunks.value, 0)
        stop = select(is_live, chunks, first + 1)
        for chunk in cutlass.range(first, stop, params.spread.value * WARPS, unroll=1):
            _folder(dtype, params, request, cut, chunk).run()
