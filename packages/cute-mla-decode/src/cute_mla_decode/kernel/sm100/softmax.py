"""The softmax warp group. It has time to spare, so it also rescales and stores the output.

Results are folded: a thread has half of a row, and its twin two warps away has the other half.
"""

import cutlass
from cutlass import Float32, Int32, cute

from cute_core.attention.softmax import Softmax
from cute_core.device.pipeline import shared_start
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.fast_math import select
from cute_core.ptx import Value, asm, load_shared, pack_all, store_shared

from ...params import Tile
from ...sizes import LATENT
from ..rows import finish_row, score_scale
from ..topk_slots import screened
from .config import EXCHANGE_BYTES, ROWS
from .epilogue import PIECE, Epilogue


class SoftmaxWarps(Epilogue):
    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            scale = score_scale(self.params, tile)
            softmax = self.empty_softmax(Softmax, 1, scale, 1, packed=True)
            block, tops = tile.last, self.no_tops(1)
            last_whole = self.last_whole(tile, scale)
            while block >= tile.first:
                valid = self.valid_keys(
                    step, self.fold() * (self.config.tile_n // 2), self.config.ctas
                )
                scores = self.read_scores(tile, step, block, scale)
                if cutlass.const_expr(self.config.sparse):
                    scores, tops = screened(scores, valid, softmax, tops)
                elif block > last_whole:
                    scores = self.masked(scores, tile, block, last_whole)
                (peak,) = softmax.peaks(scores)
                peak = cute.arch.fmax(peak, self.twins(peak, step + number))
                softmax, shifted, rescale = softmax.advance_to(scores, [peak])
                softmax, weights = softmax.weigh(shifted)
                words = pack_all(weights.values[0], self.config.dtype)
                self.weights.acquire(step)  # so the output holds every earlier block
                self.write_weights(words)
                if rescale.needed & (block != tile.last):
                    self.rescale(rescale.factors[0])
                self.weights.publish(step)
                block, step = block - 1, step + 1
            missing = self.missing.receive_flag(number)
            self.report(number, [self.row_in_tile()], tops, missing)
            self.finish(softmax, number, step, missing)
            number += 1
            tile = self.receive(number)
        self.finished.broadcast(0, self.config.ctas)

    def read_scores(self, tile: Tile, step: Value, block: Value, scale: Value) -> ScoreTile:
        columns = self.config.tile_n // 2
        change = self.scorer(tile, [self.row_in_tile()], scale, block)
        self.scores.wait(step)
        fence_after_sync()
        values = tmem.load(tmem.own_lanes(self.scores_at(step)), columns)
        fence_before_sync()
        self.scores.done(step)
        return change(ScoreTile((values,), self.fold() * columns, sharers=1))

    def masked(self, scores: ScoreTile, tile: Tile, block: Value, last_whole: Value) -> ScoreTile:
        token = self.params.heads.divide(tile.row + self.row_in_tile())[0]
        end = self.params.mask.last_key(tile.position + token, tile.key_count) + 1
        return self.before(scores, [end - block * self.config.tile_n], last_whole)

    def twins(self, value: Value, turn: Value) -> Value:
        """The twin's `value`. Turns alternate between two buffers, so one barrier is enough."""
        thread = cute.arch.thread_idx()[0]
        buffer = shared_start() + self.config.warp_layout.spare + (turn & 1) * (EXCHANGE_BYTES // 2)
        store_shared(buffer + 4 * thread, [value])
        asm(f"bar.sync $0, {ROWS};", 1 + (cute.arch.warp_idx() & 1))
        return load_shared(buffer + 4 * (thread ^ ROWS), [Float32])[0]

    def write_weights(self, words: list[Value]) -> None:
        first = self.fold() * (len(words) // 4)
        for i in range(len(words) // 4):
            store_shared(self.in_weights(self.row(), first + i), words[4 * i : 4 * i + 4])
        cute.arch.fence_proxy("async.shared", space="cta")

    @cute.jit
    def rescale(self, factor: Value) -> None:
        if cute.arch.vote_any_sync(factor != 1.0):
            fence_after_sync()
            for column in cutlass.range(0, LATENT // 2, PIECE, unroll=1):
                address = tmem.own_lanes(self.column("output")) + column
                tmem.store(address, tmem.load_scaled(address, PIECE, factor))
            tmem.finish_stores()

    def finish(self, softmax: Softmax, number: Value, step: Value, missing: Value) -> None:
        (own,), turn, leads = softmax.sums, step + number, self.fold() == 0
        (inverse,), (lse,) = softmax.replace(sums=(own + self.twins(own, turn),)).finish()
        tile = self.reread(number)
        self.tiles.done(number)
        total = finish_row(self.params, tile, self.row_in_tile(), inverse, lse, leads, missing)
        # The leading twin may have replaced the earlier segments' LSE before the other read it.
        factor = select(leads, total.factor, self.twins(total.factor, turn + 1))
        kept = select(leads, total.kept, self.twins(total.kept, turn))
        self.weights.acquire(step)
        fence_after_sync()
        self.store(tile, total.replace(factor=factor, kept=kept))
