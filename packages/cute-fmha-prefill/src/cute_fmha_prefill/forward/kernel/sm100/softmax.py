"""The softmax warp groups, one for each slab. A thread owns a whole row, so nothing is shuffled."""

from cutlass import Int32, cute

from cute_core.attention.softmax import Arithmetic, Shifted, Softmax
from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.ptx import Value, asm, pack_all, pin

from ...params import Tile
from ..rows import finish_row
from .worker import TensorWorker

# At dim 128, exp would take as long as both products, so 20 of a block's 128 go to the FMA units:
# none from the late weights, which the tensor cores are waiting for.
_ARITHMETIC = Arithmetic(packed=True, by_polynomial=frozenset(range(0, 80, 8)))


class SoftmaxWarps(TensorWorker):
    @cute.jit
    def run(self) -> None:
        q_tile, q_tiles = cute.arch.warp_idx() >> 2, self.config.q_tiles
        number, item = Int32(0), q_tile
        tile = self.receive(number)
        while tile.active:
            own = self.q_tile_of(tile, q_tile)
            softmax = Softmax.empty(1, self.softmax_scale(tile), 1, self.arithmetic(_ARITHMETIC))
            block = tile.blocks.last
            while block >= tile.blocks.first:
                scores = self.read_scores(own, block, item)
                softmax, shifted, rescale = softmax.advance(scores)
                if block != tile.blocks.last:
                    self.send_factor(item - q_tiles, rescale.factors[0])
                softmax = self.write_weights(softmax, shifted, item)
                block, item = block - 1, item + q_tiles
            self.finish(softmax, number, q_tile, item - q_tiles)
            number += 1
            tile = self.receive(number)

    def read_scores(self, tile: Tile, block: Value, item: Value) -> ScoreTile:
        finish = self.finisher(tile, [self.row()])
        self.scores.wait(item)
        fence_after_sync()
        values = tmem.load(tmem.own_lanes(self.scores_at(item)), self.config.tile_n)
        return finish(ScoreTile((values,), Int32(0), sharers=1), block)

    def send_factor(self, item: Value, factor: Value) -> None:
        asm("st.shared.b32 [$0], $1;", self.factors.buffer(item) + 4 * self.row(), factor)
        self.factors.publish(item)

    def write_weights(self, softmax: Softmax, shifted: Shifted, item: Value) -> Softmax:
        early, late = (
            range(self.config.early_keys),
            range(self.config.early_keys, self.config.tile_n),
        )
        softmax = self.write_piece(softmax, shifted, item, early, self.early_p)
        # This passes at once, but the assembler moves no later exponential above a wait.
        self.scores.wait(item)
        shifted = shifted.replace(shifts=pin(shifted.shifts))
        return self.write_piece(softmax, shifted, item, late, self.late_p)

    def write_piece(
        self, softmax: Softmax, shifted: Shifted, item: Value, keys: range, pipeline: Pipeline
    ) -> Softmax:
        softmax, weights = softmax.weigh(shifted, keys)
        words = pack_all(weights.values[0], self.config.p_dtype)
        tmem.store(
            tmem.own_lanes(self.scores_at(item)) + self.config.channels(keys.start) // 2, words
        )
        tmem.finish_stores()
        pipeline.publish(item)
        return softmax.replace(sums=pin(softmax.sums))

    def finish(self, softmax: Softmax, number: Value, q_tile: Value, item: Value) -> None:
        """The factor of a tile's last item normalises the output."""
        whole, missing = self.finished_tile(number)
        tile = self.q_tile_of(whole, q_tile)
        (inverse,), (lse,) = softmax.finish()
        factor, _ = finish_row(self.params, tile, self.row(), inverse, lse, True, missing)
        self.send_factor(item, factor)
