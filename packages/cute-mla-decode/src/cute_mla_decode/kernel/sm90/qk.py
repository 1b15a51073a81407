"""The score warp group for 64 rows: a block's scores, its softmax and its weights."""

from cutlass import Float32, Int32, const_expr, cute

from cute_core.attention.softmax import Rescale, Softmax
from cute_core.device.descriptors import DEPTH
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import fragments, wgmma
from cute_core.ptx import Value, pin, store_shared

from ..rows import finish_row, score_scale
from ..topk_slots import screened
from .config import KEYS, ROWS
from .pv import store
from .worker import GroupWorker, meet, to_tensor_cores

Registers = tuple[Value, ...]


class Scores(GroupWorker):
    @cute.jit
    def run(self) -> None:
        config, number, step = self.config, Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            scale = score_scale(self.params, tile)
            softmax = self.empty_softmax(Softmax, 2, scale, 4)
            held = self.take_queries(number + step)
            out = tuple([Float32(0.0) for i in range(config.own_channels // 2)])
            block, tops = tile.last, self.no_tops(2)
            last_whole = self.last_whole(tile, scale)
            while block >= tile.first:
                product = self.start_scores(number, step, held)
                if block != tile.last:
                    self.publish(step - 1, late=True)
                valid = self.valid_keys(step, 0, 2)
                scores = self.take_scores(product, number, block, scale)
                if const_expr(config.sparse):
                    scores, tops = screened(scores, valid, softmax, tops)
                elif block > last_whole:
                    scores = self.masked(scores, number, block, last_whole)
                softmax, shifted, rescale = softmax.advance(scores)
                softmax, weights = softmax.weigh(shifted)
                words = fragments.as_operand(weights, config.dtype)
                self.write_weights(words, rescale, number, step)
                self.publish(step, late=False)
                if const_expr(config.own_channels):
                    if rescale.needed:
                        out = fragments.scale_rows(out, rescale.factors)
                    out = self.add_own(out, words, self.item(number, step))
                block, step = block - 1, step + 1
            self.publish(step - 1, late=True)
            missing = self.missing.receive_flag(number)
            self.report(number, fragments.rows_of(self.warp()), tops, missing)
            self.finish(softmax, number, out, missing)
            number += 1
            tile = self.receive(number)

    def publish(self, step: Value, late: bool) -> None:
        """Where the tensor cores are the limit, weights are announced after the next scores start.

        The output product then runs under the next softmax, and not beside the scores. Not with
        packed records: that group also dequantises, and has no time to wait.
        """
        if late == bool(self.config.own_channels and not self.config.packed):
            self.weights.publish(step)

    def take_queries(self, item: Value) -> Registers:
        """Move them out of their stage, and free it for both of the groups that free keys."""
        stage, warp, first = self.keys.buffer(item), self.warp(), self.config.held_channels // DEPTH
        self.keys.wait(item)
        for step in range(first, self.config.channels // DEPTH):
            words = fragments.load_operand(stage, warp, range(step, step + 1))
            fragments.store_operand(self.queries.buffer(0), warp, words, step - first)
        held = fragments.load_operand(stage, warp, range(first))
        to_tensor_cores()
        meet()
        for _ in range(2):
            self.keys.release(item)
        return held

    def start_scores(self, number: Value, step: Value, held: Registers) -> Registers:
        config, item = self.config, self.item(number, step)
        q, k = self.queries.buffer(0), self.keys.buffer(item)
        self.keys.wait(item)
        if config.output_dequantises:
            self.dequantised.wait(step)
        elif config.gathers:
            to_tensor_cores()
        return wgmma.times_transposed(q, ROWS, k, KEYS, config.channels, config.dtype, held)

    def take_scores(
        self, product: Registers, number: Value, block: Value, scale: Value
    ) -> ScoreTile:
        change = self.scorer(self.reread(number), fragments.rows_of(self.warp()), scale, block)
        return change(fragments.as_scores(wgmma.wait(product)))

    def masked(
        self, scores: ScoreTile, number: Value, block: Value, last_whole: Value
    ) -> ScoreTile:
        ends = self.key_ends(number, block, fragments.rows_of(self.warp()))
        return self.before(scores, ends, last_whole)

    def write_weights(self, words: Registers, rescale: Rescale, number: Value, step: Value) -> None:
        meet()  # until no warp's product reads the rotary chunk
        fragments.store_operand(self.weights_at(self.item(number, step)), self.warp(), words)
        for row, factor in zip(fragments.rows_of(self.warp()), rescale.factors, strict=True):
            store_shared(self.weights.buffer(step) + 4 * row, [factor], fragments.leads_row())
        to_tensor_cores()

    def add_own(self, out: Registers, words: Registers, item: Value) -> Registers:
        out = wgmma.add_product(pin(out), words, self.keys.buffer(item), self.config.dtype)
        out = wgmma.wait(out)
        self.keys.done(item)
        return out

    def finish(self, softmax: Softmax, number: Value, out: Registers, missing: Value) -> None:
        tile, leads = self.reread(number), fragments.leads_row()
        self.totals.acquire(number)
        rows = fragments.rows_of(self.warp())
        for row, inverse, lse in zip(rows, *softmax.finish(), strict=True):
            total = finish_row(self.params, tile, row, inverse, lse, leads, missing)
            self.write_total(number, row, total, leads)
        self.totals.publish(number)
        if out:
            self.totals.wait(number)
            store(self, number, out, 0)
        else:
            self.tiles.done(number)
