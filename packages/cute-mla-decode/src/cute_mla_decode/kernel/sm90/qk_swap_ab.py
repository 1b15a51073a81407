"""The score warp group for few rows of 16 bits: keys lie on the M axis, and rows on the N axis.

That shortens the product and spreads the softmax over all four warps. They share every row, but
only exchange values when a reference moves, and at the end.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_core import Record
from cute_core.attention.softmax import Rescale, Softmax
from cute_core.device.pipeline import shared_start
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import transposed, wgmma
from cute_core.ptx import Value, asm, load_shared, store_shared

from ..rows import finish_row, score_scale
from ..topk_slots import screened
from .config import EXCHANGE_BYTES, KEYS
from .worker import GroupWorker, meet, to_tensor_cores


class Exchange(Record):
    """A float for each row and warp, in shared memory."""

    start: int

    def write(self, values: Sequence[Value]) -> None:
        own = self.start + 4 * (cute.arch.warp_idx() & 3)
        for row, value in zip(transposed.rows(4 * len(values)), values, strict=True):
            store_shared(own + 16 * row, [value], cute.arch.lane_idx() < 4)

    def read(self, row: Value) -> tuple[Value, ...]:
        return load_shared(self.start + 16 * row, [Float32] * 4)


class GroupSoftmax(Softmax):
    exchange: Exchange = Exchange(0)

    def _any_sharer(self, flags: Sequence[Value]) -> Value:
        """This also waits until no warp's product reads the rotary chunk."""
        flag = Boolean(reduce(operator.or_, flags))
        return asm("bar.red.or.pred $0, 1, 128, $1;", flag, returns=[Boolean])[0]

    def _row_peaks(self, peaks: Sequence[Value]) -> list[Value]:
        self.exchange.write([transposed.across_lanes(peak, cute.arch.fmax) for peak in peaks])
        meet()
        rows = transposed.rows(4 * len(peaks))
        return [reduce(cute.arch.fmax, self.exchange.read(row)) for row in rows]


class QkSwapAB(GroupWorker):
    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            scale, rows = score_scale(self.params, tile), self.config.tile_m // 4
            softmax = self.empty_softmax(GroupSoftmax, rows, scale, 1)
            softmax = softmax.replace(exchange=self.exchange(0))
            self.queries.wait(number)
            to_tensor_cores()
            block, tops = tile.last, self.no_tops(rows)
            last_whole = self.last_whole(tile, scale)
            while block >= tile.first:
                valid = self.valid_keys(step, (self.warp() & 2) << 4, 1)
                scores = self.multiply(number, step, block, scale)
                if const_expr(self.config.sparse):
                    scores, tops = screened(scores, valid, softmax, tops)
                elif block > last_whole:
                    scores = self.masked(scores, number, block, last_whole)
                softmax, shifted, rescale = softmax.advance(scores)
                softmax, weights = softmax.weigh(shifted)
                self.send_weights(weights, rescale, step)
                block, step = block - 1, step + 1
            self.queries.done(number)
            missing = self.missing.receive_flag(number)
            self.report(number, transposed.rows(self.config.tile_m), tops, missing)
            self.finish(softmax, number, missing)
            number += 1
            tile = self.receive(number)

    def exchange(self, index: int) -> Exchange:
        return Exchange(
            shared_start() + self.config.warp_layout.spare + index * (EXCHANGE_BYTES // 3)
        )

    def multiply(self, number: Value, step: Value, block: Value, scale: Value) -> ScoreTile:
        config, q, k = self.config, self.queries.buffer(number), self.keys.buffer(step)
        change = self.scorer(self.reread(number), transposed.rows(config.tile_m), scale, block)
        self.keys.wait(step)
        if config.gathers:
            to_tensor_cores()
        scores = wgmma.times_transposed(k, KEYS, q, config.tile_m, config.channels, config.dtype)
        return change(transposed.as_scores(wgmma.wait(scores), self.warp()))

    def masked(
        self, scores: ScoreTile, number: Value, block: Value, last_whole: Value
    ) -> ScoreTile:
        ends = self.key_ends(number, block, transposed.rows(self.config.tile_m))
        return self.before(scores, ends, last_whole)

    def send_weights(self, weights: ScoreTile, rescale: Rescale, step: Value) -> None:
        transposed.store_weights(self.weights_at(step), self.warp(), weights, self.config.dtype)
        leads = (self.warp() == 0) & (cute.arch.lane_idx() < 4)
        for i, row in list(enumerate(transposed.rows(self.config.tile_m)))[::2]:
            store_shared(self.weights.buffer(step) + 4 * row, rescale.factors[i : i + 2], leads)
        to_tensor_cores()
        self.weights.publish(step)

    def finish(self, softmax: Softmax, number: Value, missing: Value) -> None:
        """Each row goes to one lane of the first warp; the other warps repeat that, unheard."""
        tile, row = self.reread(number), cute.arch.lane_idx() & (self.config.tile_m - 1)
        sums, references = self.exchange(1), self.exchange(2)
        self.tiles.done(number)
        sums.write([transposed.across_lanes(total, operator.add) for total in softmax.sums])
        references.write(softmax.references)
        meet()
        total = reduce(operator.add, sums.read(row))
        own = softmax.replace(references=references.read(row)[:1], sums=(total,))
        (inverse,), (lse,) = own.finish()
        leads = (self.warp() == 0) & (cute.arch.lane_idx() == row)
        total = finish_row(self.params, tile, row, inverse, lse, leads, missing)
        self.totals.acquire(number)
        self.write_total(number, row, total, leads)
        self.totals.publish(number)
