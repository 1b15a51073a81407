"""The warp that issues the output products.

It is not the warp of the score products, so a block's stages are freed without waiting for the
next block to land. Ready weights also say that the output is rescaled, or stored if a tile ended.
"""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.ptx import Value

from ...sizes import LATENT
from .config import CHUNK_BYTES, KEYS, PART_BYTES, WIDEST, chunks
from .worker import TensorWorker

_HALVES = range(LATENT // WIDEST)


class Output(TensorWorker):
    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                adds = block != tile.last  # not to what the last tile left
                if const_expr(self.config.ctas == 1):
                    self.multiply_alone(number, step, adds)
                elif self.rank() == 0:
                    self.multiply_paired(step, adds)
                else:
                    self.relay(step)
                step += 1
            number += 1
            tile = self.receive(number)

    def multiply_alone(self, number: Value, step: Value, adds: Value) -> None:
        """Half of the channels at a time, from the stages that the scores were made of."""
        self.await_weights(step)
        size = WIDEST * self.config.element_bytes
        for half in _HALVES:
            part, start = divmod(half * size, PART_BYTES)
            item = self.latent_item(number + 1, step, part)
            values = self.values.buffer(item) + chunks(start) * CHUNK_BYTES
            self.add(half, values, range(KEYS), adds)
            if start + size == PART_BYTES:
                self.cores().signal(self.values.free(item))
        self.cores().signal(self.weights.free(step))

    def multiply_paired(self, step: Value, adds: Value) -> None:
        """Half of the keys at a time; each CTA's stage has half of every product's channels."""
        self.await_weights(step)
        for i in range(self.config.ctas):
            item, keys = step * self.config.ctas + i, range(i * KEYS, (i + 1) * KEYS)
            self.take(self.values, item, self.config.gathers)
            for half in _HALVES:
                values = self.values.buffer(item) + half * (self.values.place.stage_bytes // 2)
                self.add(half, values, keys, True if i else adds)
            self.cores().signal(self.values.free(item))
        # Last, since this is the signal that both CTAs wait for before they exit.
        self.cores().signal(self.weights.free(step))

    def relay(self, step: Value) -> None:
        for i in range(self.config.ctas):
            self.take(self.values, step * self.config.ctas + i, self.config.gathers, relays=True)

    def await_weights(self, step: Value) -> None:
        self.weights.wait(step)
        fence_after_sync()

    def add(self, half: int, values: Value, keys: range, adds: Value) -> None:
        result = self.column("output") + half * WIDEST // 2
        self.cores().add_shared_product(result, self.weights.buffer(0), values, WIDEST, keys, adds)
