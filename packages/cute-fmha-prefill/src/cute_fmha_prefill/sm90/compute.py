"""The compute warp groups: 64 query rows each.

Every step starts two products, the scores of one key block and the output of the block before,
and runs the softmax of the first under the second. The steps run on across tiles: the last output
product of a tile is paired with the first scores of the next, so the tensor cores never drain.
Key blocks go from last to first, which puts a causal tile's masked block at its start.
"""

import math
from typing import Any

from cutlass import Float32, Int32, cute

from cute_core import Static
from cute_core.fast_math import select
from cute_core.pipeline import Turns
from cute_core.ptx import Value, pin, store_global
from cute_core.scores import ScoreTile, apply_mask
from cute_core.sm90 import fragments, wgmma
from cute_core.softmax import Shifted, Softmax
from cute_core.tma import ROW_BYTES

from ..params import ANY_TILE, Tile
from ..worker import Worker
from .spec import PrefillSm90

Registers = tuple[Value, ...]


class Compute(Worker):
    spec: Static[PrefillSm90]
    warp: int  # among the compute warps

    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)  # of the tile, and of the block whose weights are at hand
        tile = self.receive(number)
        if tile.active:
            self.turns().open()
            q = self.queries(number)
            self.turns().take()
            scores = self.start_scores(q, step)
            self.turns().pass_on()
            softmax, shifted = Softmax.start(
                self.masked(wgmma.wait(scores), tile, number, tile.blocks.last, step),
                self.params.scale,
            )
            softmax, weights = softmax.weigh(shifted)
            p = fragments.as_operand(weights, self.spec.dtype)
            while tile.active:
                out = tuple([Float32(0.0) for i in range(self.spec.v_dim // 2)])
                block = tile.blocks.last - 1
                while block >= tile.blocks.first:
                    scores, out = self.start_both(q, p, out, step)
                    masked = self.masked(scores, tile, number, block, step + 1)
                    softmax, shifted, rescale = softmax.advance(masked)
                    softmax, p, out = self.finish_both(softmax, shifted, out, step)
                    if rescale.needed:
                        out = fragments.scale_rows(out, rescale.factors)
                    block, step = block - 1, step + 1

                finished, tile = softmax, self.receive(number + 1)
                if tile.active:
                    q = self.queries(number + 1)
                    scores, out = self.start_both(q, p, out, step)
                    masked = self.masked(scores, tile, number + 1, tile.blocks.last, step + 1)
                    softmax, shifted = Softmax.start(masked, self.params.scale)
                    softmax, p, out = self.finish_both(softmax, shifted, out, step)
                else:
                    out = wgmma.wait(self.start_output(p, out, step))
                self.store(out, finished, number)
                number, step = number + 1, step + 1
            self.turns().close()

    def turns(self) -> Turns:
        return Turns(self.warp >> 2, self.spec.groups if self.spec.turns else 1)

    def queries(self, number: Value) -> Any:
        """This group's rows of tile `number`'s queries, as an operand."""
        self.q.wait(number)
        if not self.spec.q_in_registers:
            return self.q.buffer(number) + (self.warp >> 2) * (wgmma.ROWS * ROW_BYTES)
        q = fragments.load_operand(
            self.q.buffer(number), self.spec.slab_rows, self.warp, self.spec.qk_dim
        )
        self.q.done(number)
        return q

    def start_scores(self, q: Any, step: Value) -> Registers:
        spec = self.spec
        self.k.wait(step)
        return wgmma.times_transposed(
            q, spec.slab_rows, self.k.buffer(step), spec.block_keys, spec.qk_dim, spec.dtype
        )

    def start_output(self, p: Registers, out: Registers, step: Value) -> Registers:
        self.v.wait(step)
        return wgmma.add_product(out, p, self.v.buffer(step), self.spec.dtype)

    def start_both(self, q: Any, p: Registers, out: Registers, step: Value) -> tuple[Any, Any]:
        """The next block's scores, and the output, which is still being computed."""
        spec = self.spec
        out = pin(out)
        self.k.wait(step + 1)
        self.turns().take()
        scores = wgmma.times_transposed(
            q, spec.slab_rows, self.k.buffer(step + 1), spec.block_keys, spec.qk_dim, spec.dtype
        )
        out = self.start_output(p, out, step)
        self.turns().pass_on()
        return wgmma.wait(scores, later=1), out

    def masked(
        self, scores: Registers, tile: Tile, number: Value, block: Value, step: Value
    ) -> ScoreTile:
        """Free the operands of finished scores, and mask them."""
        self.k.release(step)
        if not self.spec.q_in_registers:
            self.q.release(number, when=block == tile.blocks.first)
        positions = [tile.position + token for token, _ in self.rows()]
        return apply_mask(
            fragments.as_scores(scores),
            self.params.mask,
            positions,
            tile.blocks,
            block,
            self.spec.block_keys,
        )

    def finish_both(
        self, softmax: Softmax, shifted: Shifted, out: Registers, step: Value
    ) -> tuple[Softmax, Registers, Registers]:
        """The next block's weights as an operand, and the finished output."""
        softmax, weights = softmax.weigh(shifted)
        weights = weights.replace(values=tuple(map(pin, weights.values)))
        softmax = softmax.replace(sums=pin(softmax.sums))
        if self.spec.late:
            self.v.wait(step)
        out = wgmma.wait(out)
        self.v.release(step)
        weights = weights.replace(values=tuple(map(pin, weights.values)))
        return softmax, pin(fragments.as_operand(weights, self.spec.dtype)), out

    def rows(self) -> list[tuple[Value, Value]]:
        """The (token, head) of the thread's rows, within a tile."""
        return [self.params.pack.divide(row) for row in fragments.rows_of(self.warp)]

    def store(self, out: Registers, softmax: Softmax, number: Value) -> None:
        params = self.params
        tile = self.tiles.read(number, ANY_TILE)  # again, to keep no register for it till now
        self.tiles.done(number)
        inverses, lses = softmax.finish()
        factors, addresses, wanted = [], [], []
        for (token, head), inverse, lse in zip(self.rows(), inverses, lses, strict=True):
            where = tile.batch, tile.token + token, tile.head + head
            used = token < tile.used
            factors.append(select(used, inverse, 0.0))
            addresses.append(params.out.address(*where))
            wanted.append(token < tile.room)
            has_lse = wanted[-1] & fragments.leads_row() & (params.lse.start != 0)
            store_global(params.lse.address(*where), [select(used, lse, -math.inf)], has_lse)
        out = fragments.normalise_rows(out, factors)
        fragments.store_rows(
            out, addresses, wanted, params.value_dim, self.spec.dtype, self.spec.store_width
        )
