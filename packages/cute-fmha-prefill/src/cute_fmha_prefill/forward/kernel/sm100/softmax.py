"""The softmax warp groups, one for each Q tile. A thread owns a row, so nothing is shuffled."""

from typing import Any

from cutlass import Int32, const_expr, cute

from cute_core.attention.softmax import Arithmetic, Shifted, Softmax
from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.fast_math import select
from cute_core.ptx import Value, asm, pack_all, pin

from ...params import Tile
from ..rows import finish_row
from .worker import TensorWorker


class SoftmaxWarps(TensorWorker):
    @cute.jit
    def run(self) -> None:
        q_tile = cute.arch.warp_idx() >> 2
        q_tiles = self.config.q_tiles
        tile_idx = Int32(0)
        item = q_tile
        kept = self.reserve_kept()
        tile = self.receive(tile_idx)
        while tile.active:
            own = self.q_tile_of(tile, q_tile)
            softmax = Softmax.empty(
                rows=1,
                scale=self.softmax_scale(tile),
                lanes_per_row=1,
                arithmetic=self.arithmetic(
                    Arithmetic(packed=True, by_polynomial=self.config.emulated_exp2)
                ),
            )
            last, item = self.pass_hidden(tile, q_tile, item)
            block = last
            while block >= tile.blocks.first:
                scores = self.read_scores(own, block, item)
                softmax, shifted, rescale = softmax.update_max(scores)
                if block != tile.blocks.last:  # a hidden item leaves nothing to rescale
                    self.send_factor(item - q_tiles, select(block == last, 1.0, rescale.factors[0]))
                softmax = self.write_p(softmax, shifted, item)
                block -= 1
                item += q_tiles
            self.finish(softmax, tile_idx, q_tile, item - q_tiles, kept)
            tile_idx += 1
            tile = self.receive(tile_idx)

    @cute.jit
    def pass_hidden(self, tile: Tile, q_tile: Value, item: Value) -> tuple[Value, Value]:
        """Returns the first block that has scores, and its item."""
        last = tile.blocks.last
        if const_expr(not self.config.skips_hidden):
            return last, item
        if (q_tile == 0) & (self.last_block_of_first(tile) < last):
            self.scores.wait(item)
            self.late_p.publish(item)  # first, as the MMA warp waits only for the other
            self.early_p.publish(item)
            last -= 1
            item += self.config.q_tiles
        return last, item

    def read_scores(self, tile: Tile, block: Value, item: Value) -> ScoreTile:
        to_scores = self.score_function(tile, [self.row()], block)
        self.scores.wait(item)
        fence_after_sync()
        values = tmem.load(tmem.own_lanes(self.scores_at(item)), self.config.tile_n)
        return to_scores(ScoreTile((values,), Int32(0), lanes_per_row=1))

    def send_factor(self, item: Value, factor: Value) -> None:
        asm("st.shared.b32 [$0], $1;", self.factors.buffer(item) + 4 * self.row(), factor)
        self.factors.publish(item)

    def write_p(self, softmax: Softmax, shifted: Shifted, item: Value) -> Softmax:
        early = range(self.config.early_keys)
        late = range(self.config.early_keys, self.config.tile_n)
        softmax = self.write_p_columns(softmax, shifted, item, early, self.early_p)
        # This passes at once, but the assembler moves no later exponential above a wait.
        self.scores.wait(item)
        shifted = shifted.replace(shifts=pin(shifted.shifts))
        return self.write_p_columns(softmax, shifted, item, late, self.late_p)

    def write_p_columns(
        self, softmax: Softmax, shifted: Shifted, item: Value, keys: range, pipeline: Pipeline
    ) -> Softmax:
        softmax, p = softmax.probabilities(shifted, keys)
        words = pack_all(p.values[0], self.config.p_dtype)
        tmem.store(
            tmem.own_lanes(self.scores_at(item)) + self.config.channels(keys.start) // 2, words
        )
        tmem.finish_stores()
        pipeline.publish(item)
        return softmax.replace(row_sum=pin(softmax.row_sum))

    def reserve_kept(self) -> Any:
        """Memory for what `finish` keeps from one tile to the next; here, nothing."""
        return None

    def finish(
        self, softmax: Softmax, tile_idx: Value, q_tile: Value, item: Value, kept: Any
    ) -> None:
        """Write the LSE, and send `1 / row_sum` as the factor of the tile's last item."""
        whole, missing = self.finished_tile(tile_idx)
        tile = self.q_tile_of(whole, q_tile)
        (inverse,), (lse,) = softmax.finish()
        factor, _ = finish_row(
            self.params, tile, self.row(), inverse, lse, writes=True, missing=missing
        )
        self.send_factor(item, factor)
