"""The compute warp groups: 64 query rows each.

Every step starts two products, the scores of one key block and the output of the block before,
and starts the softmax as soon as the first is done. The steps run on across tiles: the last output
product of a tile is paired with the first scores of the next, so the tensor cores never drain.
Key blocks go from last to first, which puts a causal tile's masked block at its start.
"""

import math

from cutlass import Float32, Int32, cute

from cute_core import Static
from cute_core.fast_math import select
from cute_core.pipeline import Turns
from cute_core.ptx import Value, pin, store_global
from cute_core.scores import ScoreTile, apply_mask
from cute_core.sm90 import fragments, wgmma
from cute_core.sm90.subtotal import Subtotal
from cute_core.softmax import Arithmetic, Shifted, Softmax
from cute_core.tma import ROW_BYTES

from ..params import Tile
from ..rows import finish_row
from ..worker import Worker
from .spec import PrefillSm90

Registers = tuple[Value, ...]


class Compute(Worker):
    """`number` counts the CTA's tiles; `step` is the key block whose weights, `p`, are at hand."""

    spec: Static[PrefillSm90]
    warp: int  # among the compute warps

    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        subtotal = Subtotal.reserve(self.spec.v_dim // 2)
        tile = self.receive(number)
        if tile.active:
            softmax, p = self.first_weights(tile)
            while tile.active:
                out = tuple([Float32(0.0) for i in range(self.spec.v_dim // 2)])
                block = tile.blocks.last - 1
                while block >= tile.blocks.first:
                    scores, out = self.start_step(tile, number, block, step, p, out)
                    softmax, shifted, rescale = softmax.advance(scores)
                    softmax, p, out = self.finish_step(step, softmax, shifted, out)
                    if rescale.needed:
                        out = fragments.scale_rows(out, rescale.factors)
                    block, step = block - 1, step + 1

                finished, tile = softmax, self.receive(number + 1)
                if tile.active:
                    self.q.wait(number + 1)
                    scores, out = self.start_step(tile, number + 1, tile.blocks.last, step, p, out)
                    softmax, shifted = self.start_softmax(scores)
                    softmax, p, out = self.finish_step(step, softmax, shifted, out)
                else:
                    out = wgmma.wait(self.start_output(step, p, out))
                self.store(number, finished, out, subtotal)
                number, step = number + 1, step + 1
            self.turns().close()

    def start_softmax(self, scores: ScoreTile) -> tuple[Softmax, Shifted]:
        return Softmax.start(scores, self.params.scale, Arithmetic().for_weights(self.spec.dtype))

    def turns(self) -> Turns:
        return Turns(self.warp >> 2, self.spec.groups)

    def first_weights(self, tile: Tile) -> tuple[Softmax, Registers]:
        """The CTA's very first block has no output product to run beside."""
        zero = Int32(0)
        self.turns().open()
        self.q.wait(zero)
        scores = self.start_scores(zero, zero)
        self.turns().pass_on()
        masked = self.masked(tile, zero, tile.blocks.last, zero, wgmma.wait(scores))
        softmax, shifted = self.start_softmax(masked)
        softmax, weights = softmax.weigh(shifted)
        return softmax, fragments.as_operand(weights, self.spec.dtype)

    def start_scores(self, number: Value, step: Value) -> Registers:
        spec, q = self.spec, self.q.buffer(number) + (self.warp >> 2) * (wgmma.ROWS * ROW_BYTES)
        self.landed(self.k, step)
        self.turns().take()
        k = self.k.buffer(step)
        return wgmma.times_transposed(
            q, spec.slab_rows, k, spec.block_keys, spec.qk_dim, spec.dtype
        )

    def start_output(self, step: Value, p: Registers, out: Registers) -> Registers:
        self.landed(self.v, step)
        return wgmma.add_product(out, p, self.v.buffer(step), self.spec.dtype)

    def start_step(
        self, tile: Tile, number: Value, block: Value, step: Value, p: Registers, out: Registers
    ) -> tuple[ScoreTile, Registers]:
        """The masked scores of `block`, which is step `step + 1`, and the unfinished output."""
        out = pin(out)
        scores = self.start_scores(number, step + 1)
        out = self.start_output(step, p, out)
        self.turns().pass_on()
        return self.masked(tile, number, block, step + 1, wgmma.wait(scores, later=1)), out

    def masked(
        self, tile: Tile, number: Value, block: Value, step: Value, scores: Registers
    ) -> ScoreTile:
        """Free the operands of finished scores, and mask them."""
        self.k.release(step)
        self.q.release(number, when=block == tile.blocks.first)
        positions = [tile.position + token for token, _ in self.rows()]
        mask, size = self.params.keys.mask, self.spec.block_keys
        return apply_mask(fragments.as_scores(scores), mask, positions, tile.blocks, block, size)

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
        return softmax, pin(fragments.as_operand(weights, self.spec.dtype)), out

    def rows(self) -> list[tuple[Value, Value]]:
        """The (token, head) of the thread's rows, within a tile."""
        return [self.params.pack.divide(row) for row in fragments.rows_of(self.warp)]

    def store(self, number: Value, softmax: Softmax, out: Registers, subtotal: Subtotal) -> None:
        tile = self.reread(number)
        self.tiles.done(number)
        softmax, out = subtotal.merge(softmax, out, tile.segment)
        store = self.store_served if self.spec.serves else self.store_final
        store(tile, out, *softmax.finish())

    def store_final(self, tile: Tile, out: Registers, inverses: list, lses: list) -> None:
        params, factors, addresses, wanted = self.params, [], [], []
        for (token, head), inverse, lse in zip(self.rows(), inverses, lses, strict=True):
            where = tile.batch, tile.token + token, tile.head + head
            used = token < tile.used
            factors.append(select(used, inverse, 0.0))
            addresses.append(params.out.address(*where))
            wanted.append(token < tile.room)
            has_lse = wanted[-1] & fragments.leads_row() & (params.lse.start != 0)
            store_global(params.lse.address(*where), [select(used, lse, -math.inf)], has_lse)
        out = fragments.normalise_rows(out, factors)
        fragments.store_rows(out, addresses, wanted, params.value_dim, self.spec.dtype)

    def store_served(self, tile: Tile, out: Registers, inverses: list, lses: list) -> None:
        """With a sink, and perhaps as a partial result."""
        rows = zip(fragments.rows_of(self.warp), inverses, lses, strict=True)
        totals = [
            finish_row(self.params, tile, r, inverse, lse, fragments.leads_row())
            for r, inverse, lse in rows
        ]
        out = fragments.normalise_rows(out, [factor for factor, _ in totals])
        self.write_either(tile, out, [wanted for _, wanted in totals])

    def write(self, tile: Tile, out: Registers, wanted: list[Value]) -> None:
        places = ((tile.batch, tile.token + token, tile.head + head) for token, head in self.rows())
        addresses = [self.params.out.address(*place) for place in places]
        fragments.store_rows(out, addresses, wanted, self.params.value_dim, self.spec.dtype)

    @cute.jit
    def write_either(self, tile: Tile, out: tuple, wanted: list) -> None:
        if tile.slot >= 0:
            partial, rows = self.params.scheduler.partial.out, fragments.rows_of(self.warp)
            addresses = [partial.address(0, tile.slot + row, 0) for row in rows]
            fragments.store_float_rows(out, addresses, wanted)
        else:
            self.write(tile, out, wanted)
