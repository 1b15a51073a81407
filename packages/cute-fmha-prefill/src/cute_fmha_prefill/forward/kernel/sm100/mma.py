"""The warp that issues every matrix product: each item's scores, then the item before's output.

Products run in the order of issue. That is why an item's scores may overwrite the weights of the
item two before it without a barrier. The order runs on across tiles.
"""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute, range_constexpr

from cute_core.device.sm100.tcgen05 import TensorCores, fence_after_sync
from cute_core.ptx import Value

from ...params import Tile
from .worker import TensorWorker


class Mma(TensorWorker):
    @cute.jit
    def run(self) -> None:
        number, step, accumulating = Int32(0), Int32(0), Boolean(False)
        relayed, tile = Int32(0), self.receive(number)
        while tile.active:
            self.tiles.done(number)
            if self.rank() == 0:
                for block in cutlass.range(tile.blocks.last, tile.blocks.first - 1, -1, unroll=1):
                    self.landed(self.k, step)
                    self.multiply_scores(tile, number, block, step, 0)
                    if step > 0:
                        self.multiply_output(step - 1, self.config.q_tiles - 1, accumulating)
                    # The first product of a tile or segment must not add to what the last left.
                    accumulating = (block != tile.blocks.last) & ~self.config.ends_segment(
                        block + 1
                    )
                    for q_tile in range_constexpr(1, self.config.q_tiles):
                        self.multiply_scores(tile, number, block, step, q_tile)
                        self.multiply_output(step, q_tile - 1, accumulating)
                    step += 1
            if const_expr(self.k.place.relays):
                relayed = self.relay(tile, relayed)
            number += 1
            tile = self.receive(number)
        if step > 0:
            self.multiply_output(step - 1, self.config.q_tiles - 1, accumulating, is_last=True)

    @cute.jit
    def relay(self, tile: Tile, step: Value) -> Value:
        """A pair's second CTA tells the first what it has gathered."""
        if self.rank() > 0:
            for _block in cutlass.range(tile.blocks.last - tile.blocks.first + 1, unroll=1):
                self.landed(self.k, step)
                self.k.relay(step)
                self.landed(self.v, step)
                self.v.relay(step)
                step += 1
        return step

    @cute.jit
    def multiply_scores(
        self, tile: Tile, number: Value, block: Value, step: Value, q_tile: int
    ) -> None:
        config = self.config
        cores, item = TensorCores(config.dtype, config.ctas), step * config.q_tiles + q_tile
        queries = number * self.config.q_tiles + q_tile
        if block == tile.blocks.last:
            self.q.wait(queries)
        q, k = self.q.buffer(queries), self.k.buffer(step)
        cores.times_transposed(
            self.scores_at(item), q, k, config.tile_n, config.channels(config.qk_dim)
        )
        cores.signal(self.scores.ready(item))
        if const_expr(q_tile == self.config.q_tiles - 1):
            cores.signal(self.k.free(step))
        if block == tile.blocks.first:
            cores.signal(self.q.free(queries))

    def multiply_output(
        self, step: Value, q_tile: int, accumulating: Value, is_last: bool = False
    ) -> None:
        config, item = self.config, step * self.config.q_tiles + q_tile
        cores = TensorCores(config.dtype, config.ctas, a_dtype=config.p_dtype)
        if q_tile == 0:
            self.landed(self.v, step)
        self.output.acquire(item)
        operands = (
            self.output_at(q_tile),
            self.scores_at(item),
            self.v.buffer(step),
            config.tile_n,
            self.config.v_dim,
        )
        self.early_p.wait(item)
        fence_after_sync()
        cores.add_product(*operands, range(config.early_keys), accumulating)
        self.late_p.wait(item)
        fence_after_sync()
        cores.add_product(*operands, range(config.early_keys, config.tile_n), True)
        if q_tile == self.config.q_tiles - 1 and not is_last:
            cores.signal(self.v.free(step))
        # Last, since this is the signal that both CTAs wait for before they exit.
        cores.signal(self.output.ready(item))
