"""The softmax warp groups, one for each slab. A thread owns a whole row, so nothing is shuffled."""

from cutlass import Int32, cute

from cute_core.pipeline import Ring
from cute_core.ptx import Value, asm, pack_all, pin
from cute_core.scores import ScoreTile
from cute_core.sm100 import tmem
from cute_core.sm100.tcgen05 import fence_after_sync
from cute_core.softmax import Arithmetic, Shifted, Softmax

from ..params import Tile
from ..rows import finish_row
from .worker import TensorWorker

# At dim 128, exp would take as long as both products, so 20 of a block's 128 go to the FMA units:
# none from the late weights, which the tensor cores are waiting for.
_ARITHMETIC = Arithmetic(packed=True, by_polynomial=frozenset(range(0, 80, 8)))


class SoftmaxWarps(TensorWorker):
    @cute.jit
    def run(self) -> None:
        slab, slabs = cute.arch.warp_idx() >> 2, self.spec.slabs
        number, item = Int32(0), slab
        tile = self.receive(number)
        while tile.active:
            own = self.slab_of(tile, slab)
            softmax = Softmax.empty(1, self.softmax_scale(tile), 1, self.arithmetic(_ARITHMETIC))
            block = tile.blocks.last
            while block >= tile.blocks.first:
                scores = self.read_scores(own, block, item)
                softmax, shifted, rescale = softmax.advance(scores)
                if block != tile.blocks.last:
                    self.send_factor(item - slabs, rescale.factors[0])
                softmax = self.write_weights(softmax, shifted, item)
                block, item = block - 1, item + slabs
            self.finish(softmax, number, slab, item - slabs)
            number += 1
            tile = self.receive(number)

    def read_scores(self, tile: Tile, block: Value, item: Value) -> ScoreTile:
        finish = self.finisher(tile, [self.row()])
        self.scores.wait(item)
        fence_after_sync()
        values = tmem.load(tmem.own_lanes(self.scores_at(item)), self.spec.block_keys)
        return finish(ScoreTile((values,), Int32(0), sharers=1), block)

    def send_factor(self, item: Value, factor: Value) -> None:
        asm("st.shared.b32 [$0], $1;", self.factors.buffer(item) + 4 * self.row(), factor)
        self.factors.publish(item)

    def write_weights(self, softmax: Softmax, shifted: Shifted, item: Value) -> Softmax:
        early, late = range(self.spec.early_keys), range(self.spec.early_keys, self.spec.block_keys)
        softmax = self.write_piece(softmax, shifted, item, early, self.early_weights)
        # This passes at once, but the assembler moves no later exponential above a wait.
        self.scores.wait(item)
        shifted = shifted.replace(shifts=pin(shifted.shifts))
        return self.write_piece(softmax, shifted, item, late, self.late_weights)

    def write_piece(
        self, softmax: Softmax, shifted: Shifted, item: Value, keys: range, ring: Ring
    ) -> Softmax:
        softmax, weights = softmax.weigh(shifted, keys)
        words = pack_all(weights.values[0], self.spec.weight_dtype)
        tmem.store(
            tmem.own_lanes(self.scores_at(item)) + self.spec.channels(keys.start) // 2, words
        )
        tmem.finish_stores()
        ring.publish(item)
        return softmax.replace(sums=pin(softmax.sums))

    def finish(self, softmax: Softmax, number: Value, slab: Value, item: Value) -> None:
        """The factor of a tile's last item normalises the output."""
        whole, missing = self.finished_tile(number)
        tile = self.slab_of(whole, slab)
        (inverse,), (lse,) = softmax.finish()
        factor, _ = finish_row(self.params, tile, self.row(), inverse, lse, True, missing)
        self.send_factor(item, factor)
