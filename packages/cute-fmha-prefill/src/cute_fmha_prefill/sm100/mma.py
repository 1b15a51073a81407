"""The warp that issues every matrix product: each item's scores, then the item before's output.

Products run in the order of issue. That is why an item's scores may overwrite the weights of the
item two before it without a barrier. The order runs on across tiles.
"""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute, range_constexpr

from cute_core.ptx import Value
from cute_core.sm100.tcgen05 import TensorCores, fence_after_sync

from ..params import Tile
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
                        self.multiply_output(step - 1, self.spec.slabs - 1, accumulating)
                    # The first product of a tile or segment must not add to what the last left.
                    accumulating = (block != tile.blocks.last) & ~self.spec.ends_segment(block + 1)
                    for slab in range_constexpr(1, self.spec.slabs):
                        self.multiply_scores(tile, number, block, step, slab)
                        self.multiply_output(step, slab - 1, accumulating)
                    step += 1
            if const_expr(self.k.place.relays):
                relayed = self.relay(tile, relayed)
            number += 1
            tile = self.receive(number)
        if step > 0:
            self.multiply_output(step - 1, self.spec.slabs - 1, accumulating, is_last=True)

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
        self, tile: Tile, number: Value, block: Value, step: Value, slab: int
    ) -> None:
        spec = self.spec
        cores, item = TensorCores(spec.dtype, spec.ctas), step * spec.slabs + slab
        queries = number * self.spec.slabs + slab
        if block == tile.blocks.last:
            self.q.wait(queries)
        q, k = self.q.buffer(queries), self.k.buffer(step)
        cores.times_transposed(
            self.scores_at(item), q, k, spec.block_keys, spec.channels(spec.qk_dim)
        )
        cores.signal(self.scores.ready(item))
        if const_expr(slab == self.spec.slabs - 1):
            cores.signal(self.k.free(step))
        if block == tile.blocks.first:
            cores.signal(self.q.free(queries))

    def multiply_output(
        self, step: Value, slab: int, accumulating: Value, is_last: bool = False
    ) -> None:
        spec, item = self.spec, step * self.spec.slabs + slab
        cores = TensorCores(spec.dtype, spec.ctas, a_dtype=spec.weight_dtype)
        if slab == 0:
            self.landed(self.v, step)
        self.output.acquire(item)
        operands = (
            self.output_at(slab),
            self.scores_at(item),
            self.v.buffer(step),
            spec.block_keys,
            self.spec.v_dim,
        )
        self.early_weights.wait(item)
        fence_after_sync()
        cores.add_product(*operands, range(spec.early_keys), accumulating)
        self.late_weights.wait(item)
        fence_after_sync()
        cores.add_product(*operands, range(spec.early_keys, spec.block_keys), True)
        if slab == self.spec.slabs - 1 and not is_last:
            cores.signal(self.v.free(step))
        # Last, since this is the signal that both CTAs wait for before they exit.
        cores.signal(self.output.ready(item))
