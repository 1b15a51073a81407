"""The fold kernel: merges a split request's partial results, in the order that one CTA would.

A thread takes four channels of one row through all the segments.
"""

import math

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ...fast_math import maximum, select
from ...ptx import Value, asm, load_global, pack_all, store_global
from ...record import Record, Static
from ..lse import Lse
from ..sequences import Sequences
from ..variants import emit
from ..variants.arguments import Place
from .fold import Fold, add_earlier, is_marked, scaled
from .params import CHANNELS, THREADS, FoldParams
from .segments import Cut

_IN_FLIGHT = 12  # partial results that a thread loads before it uses the first


class Total(Record):
    lse: Lse
    factor: float  # of the last step, for the variant's output hook
    values: tuple[float, ...]


class Folder(Record):
    """One thread's channels."""

    dtype: Static[str]
    params: FoldParams
    cut: Cut
    place: Place
    token: int
    head: int
    group: int

    @cute.jit
    def run(self) -> None:
        sink = self.params.sink.read(self.head, self.is_used(), -math.inf)
        total = Total(Lse(sink, Float32(0.0)), Float32(0.0), (Float32(0.0),) * CHANNELS)
        first = Int32(0)
        while first < maximum(self.steps(), 1):
            total = self.add_partials(total, first)
            first += _IN_FLIGHT
        self.store(total)

    def is_used(self) -> Value:
        return self.token < self.cut.queries.length

    def steps(self) -> Value:
        return self.cut.partials + self.params.closing_steps

    def position_and_head(self) -> tuple[Value, Value]:
        return self.cut.keys.length - self.cut.queries.length + self.token, self.head

    def add_partials(self, total: Total, first: Value) -> Total:
        params, cut = self.params, self.cut
        packs, head = params.pack.divide(self.head)
        row = cut.first_row + (packs * cut.tokens + self.token) * params.pack.value + head
        out, lse = params.partial.out, params.partial.lse
        at = 0, row + first * cut.rows, 0
        start, record = out.address(*at) + Int64(4 * CHANNELS * self.group), lse.address(*at)
        count = select(self.is_used(), cut.partials - first, 0)
        loaded = []
        for i in range(_IN_FLIGHT):
            values = load_global(start, [Float32(0.0)] * CHANNELS, i < count)
            loaded.append((first + i, Fold.load(record, i < count), values))
            start += out.token_stride * cut.rows
            record += lse.token_stride * cut.rows
        for index, segment, values in loaded:
            is_last = (index == self.steps() - 1) & self.is_used()
            fold = segment.after(total.lse, params.variant)
            fold = fold.closed(params.variant, self.place, self.position_and_head(), is_last)
            sums = tuple(
                add_earlier(scaled(own, fold.factor), earlier, fold.earlier_factor)
                for own, earlier in zip(values, total.values, strict=True)
            )
            total = Total(fold.lse, select(is_last, fold.factor, total.factor), sums)
        return total

    def store(self, total: Total) -> None:
        params, queries = self.params, self.cut.queries
        merged = params.merged
        channels = self.group * CHANNELS, range(CHANNELS)
        row = self.position_and_head()
        values = emit.output(params.variant, self.place, row, total.values, channels, total.factor)
        where = queries.batch, queries.offset + self.token, self.head
        start = merged.out.address(*where) + Int64(2 * CHANNELS * self.group)
        wanted = self.token < self.cut.tokens
        store_global(start, pack_all(values, self.dtype), wanted)
        has_lse = wanted & (self.group == 0) & (merged.lse.start != 0)
        total.lse.store(merged.lse.address(*where), has_lse, merged.lse_words == 2)


def _folder(dtype: str, params: FoldParams, request: Value, cut: Cut, vector: Value) -> Folder:
    length = params.splits.keys.length(request)
    place = Place(request, cut.queries.length, length, length - cut.keys.length)
    row, group = params.groups.divide(vector)
    return Folder(dtype, params, cut, place, *params.heads.divide(row), group)


@cute.jit
def run(dtype: str, params: FoldParams) -> None:
    """The kernel's body. Round 0 warms up the instruction cache while the attention kernel runs.

    It folds a request past the last, which has no token, and so reads and writes no result.
    """
    cta = cute.arch.block_idx()[0]
    own, part = params.spread.divide(cta)
    first = part * THREADS + cute.arch.thread_idx()[0]
    for round_idx in cutlass.range(select(cta < params.warming_ctas, 0, 1), 2, unroll=1):
        is_live = round_idx == 1
        if is_live:
            asm("griddepcontrol.wait;")
        request = select(is_live, own, params.splits.queries.batch + Sequences.MARGINS)
        cut = params.splits.cut(request)
        is_split = cut.partials > 0
        first_record = params.partial.lse.address(0, cut.first_row, 0)
        is_done = is_marked(first_record, is_split & params.reads_marks)
        vectors = select(is_split & ~is_done, cut.rows * params.groups.value, 0)
        stop = select(is_live, vectors, first + 1)
        for vector in cutlass.range(first, stop, params.spread.value * THREADS, unroll=1):
            _folder(dtype, params, request, cut, vector).run()
