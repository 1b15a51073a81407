"""The compute warp groups: 64 query rows each.

Every step starts two products, the scores of one key block and the output of the block before,
and starts the softmax as soon as the first is done. The steps run on across tiles: the last output
product of a tile is paired with the first scores of the next, so the tensor cores never drain.
Key blocks go from last to first, which puts a causal tile's masked block at its start.
"""

from cutlass import Float32, Int32, const_expr, cute

from cute_core.attention.sm90.segments import SegmentSum
from cute_core.attention.softmax import Arithmetic, Shifted, Softmax
from cute_core.device.pipeline import PingPongBarrier
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import fp8_values, fragments, wgmma
from cute_core.device.tma import ROW_BYTES, tile_bytes
from cute_core.fast_math import divide
from cute_core.ptx import Value, pin

from ...params import Tile
from .epilogue import Epilogue, Registers


class Compute(Epilogue):
    """`number` counts the CTA's tiles; `step` is the key block whose weights, `p`, are at hand."""

    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        subtotal = SegmentSum.reserve(self.config.own_channels // 2)
        tile = self.receive(number)
        if tile.active:
            softmax, p = self.first_weights(tile)
            while tile.active:
                out = tuple([Float32(0.0) for i in range(self.config.own_channels // 2)])
                block = tile.blocks.last - 1
                if const_expr(self.config.serves):
                    block, step = self.sit_out(tile, number, block, step)
                while block >= tile.blocks.first:
                    scores, out = self.start_step(tile, number, block, step, p, out)
                    softmax, shifted, rescale = softmax.advance(scores)
                    softmax, p, out = self.finish_step(step, softmax, shifted, out)
                    if rescale.needed:
                        out = fragments.scale_rows(out, rescale.factors)
                    if const_expr(self.config.promotion_blocks):
                        out = self.promote(softmax, out, tile.blocks.last - block)
                    block, step = block - 1, step + 1

                finished, tile = softmax, self.receive(number + 1)
                if tile.active:
                    self.q.wait(number + 1)
                    scores, out = self.start_step(tile, number + 1, tile.blocks.last, step, p, out)
                    softmax, shifted = self.start_softmax(tile, scores)
                    softmax, p, out = self.finish_step(step, softmax, shifted, out)
                else:
                    out = wgmma.wait(self.start_output(step, p, out))
                self.store(number, finished, out, subtotal)
                number, step = number + 1, step + 1
            self.turns().close()

    @cute.jit
    def sit_out(self, tile: Tile, number: Value, block: Value, step: Value) -> tuple[Value, Value]:
        """A group that has no rows, as in a decode step, only keeps the others going."""
        while (block >= tile.blocks.first) & self.is_idle(tile):
            self.k.wait(step + 1)
            self.turns().take()
            self.turns().pass_on()
            self.free_operands(tile, number, block, step + 1)
            self.v.wait(step)
            self.v.release(step)
            block, step = block - 1, step + 1
        return block, step

    @cute.jit
    def promote(self, softmax: Softmax, out: Registers, blocks: Value) -> Registers:
        """`out` has the sum of so many of the tile's `blocks`."""
        if divide(blocks, self.config.promotion_blocks)[1] == 0:
            out = self.carry().take(softmax, out, blocks > self.config.promotion_blocks)
        return out

    def start_softmax(self, tile: Tile, scores: ScoreTile) -> tuple[Softmax, Shifted]:
        return Softmax.start(scores, self.softmax_scale(tile), self.arithmetic(Arithmetic()))

    def turns(self) -> PingPongBarrier:
        return PingPongBarrier(self.warp >> 2, self.config.groups, self.config.ping_pongs)

    def first_weights(self, tile: Tile) -> tuple[Softmax, Registers]:
        """The CTA's very first block has no output product to run beside."""
        zero = Int32(0)
        self.turns().open()
        self.q.wait(zero)
        scores = self.start_scores(zero, zero)
        self.turns().pass_on()
        masked = self.masked(tile, zero, tile.blocks.last, zero, scores, later=0)
        softmax, shifted = self.start_softmax(tile, masked)
        softmax, weights = softmax.weigh(shifted)
        return softmax, fragments.as_operand(weights, self.config.p_dtype)

    def start_scores(self, number: Value, step: Value) -> Registers:
        config, q = self.config, self.q.buffer(number) + self.first_row() * ROW_BYTES
        self.landed(self.k, step)
        self.turns().take()
        k, channels = self.k.buffer(step), config.channels(config.qk_dim)
        return wgmma.times_transposed(q, config.tile_m, k, config.tile_n, channels, config.dtype)

    def start_output(self, step: Value, p: Registers, out: Registers) -> Registers:
        config, v = self.config, self.v.buffer(step)
        self.landed(self.v, step)
        if config.fp8:
            return wgmma.add_transposed_product(out, p, v, fp8_values.SIDE, config.dtype)
        v += self.value_part() * tile_bytes(config.tile_n, config.own_channels)
        return wgmma.add_product(out, p, v, config.dtype)

    def start_step(
        self, tile: Tile, number: Value, block: Value, step: Value, p: Registers, out: Registers
    ) -> tuple[ScoreTile, Registers]:
        """The masked scores of `block`, which is step `step + 1`, and the unfinished output."""
        out = pin(out)
        scores = self.start_scores(number, step + 1)
        out = self.start_output(step, p, out)
        self.turns().pass_on()
        return self.masked(tile, number, block, step + 1, scores, later=1), out

    def masked(
        self, tile: Tile, number: Value, block: Value, step: Value, products: Registers, later: int
    ) -> ScoreTile:
        """Wait for the products, but not for `later` ones, and make scores of them."""
        finish = self.finisher(tile, self.rows())
        products = wgmma.wait(products, later=later)
        self.free_operands(tile, number, block, step)
        return finish(fragments.as_scores(products), block)

    def free_operands(self, tile: Tile, number: Value, block: Value, step: Value) -> None:
        self.k.release(step)
        self.q.release(number, when=block == tile.blocks.first)

    def finish_step(
        self, step: Value, softmax: Softmax, shifted: Shifted, out: Registers
    ) -> tuple[Softmax, Registers, Registers]:
        """The next block's weights as an operand, and the finished output.

        The assembler moves most of the exponentials below the wait. Holding them above is slower.
        """
        softmax, weights = softmax.weigh(shifted)
        weights = weights.replace(values=tuple(map(pin, weights.values)))
        softmax = softmax.replace(sums=pin(softmax.sums))
        out = wgmma.wait(out)
        self.v.release(step)
        # Only now are the registers of the last weights free for the next.
        weights = weights.replace(values=tuple(map(pin, weights.values)))
        return softmax, pin(fragments.as_operand(weights, self.config.p_dtype)), out
