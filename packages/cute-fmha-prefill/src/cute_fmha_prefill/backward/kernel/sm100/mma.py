"""The warp that issues every product. The next step's first two go in among this step's others.

Products run in the order of issue. That is why a step's scores may overwrite the weights of the
step before without a barrier.
"""

import cutlass
from cutlass import Int32, cute

from cute_core.device.sm100.tcgen05 import TensorCores, fence_after_sync
from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.ptx import Value

from .config import GROUP_QUERIES, KEYS, QUERIES
from .worker import TensorWorker


class Mma(TensorWorker):
    @cute.jit
    def run(self) -> None:
        number, count = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            self.k.wait(number)
            self.v.wait(number)
            if tile.steps > 0:
                self.multiply_scores(number, count)
                self.multiply_grad_weights(number, count)
            self.totals.acquire(number)
            for step in cutlass.range(tile.steps, unroll=1):
                self.multiply_grad_v(count, step > 0)
                if step + 1 < tile.steps:
                    self.multiply_scores(number, count + 1)
                self.grad_scores.wait(count)
                fence_after_sync()
                if step + 1 < tile.steps:
                    self.multiply_grad_weights(number, count + 1)
                self.multiply_grad_k_and_q(number, count, step > 0)
                count += 1
            self.finish(number)
            number += 1
            tile = self.receive(number)

    def cores(self) -> TensorCores:
        return TensorCores(self.config.dtype, 1)

    def multiply_scores(self, number: Value, count: Value) -> None:
        self.q.wait(count)
        operands = self.k.buffer(number), self.q.buffer(count), QUERIES, self.config.qk_dim
        self.cores().times_transposed(self.columns("scores"), *operands)
        self.cores().signal(self.scores.ready(count))

    def multiply_grad_weights(self, number: Value, count: Value) -> None:
        self.grad_out.wait(count)
        operands = self.v.buffer(number), self.grad_out.buffer(count), QUERIES, self.config.v_dim
        self.cores().times_transposed(self.columns("dp"), *operands)
        self.cores().signal(self.dp.ready(count))

    def multiply_grad_v(self, count: Value, adds: Value) -> None:
        """Each group's weights lie at the start of its own scores."""
        self.weights.wait(count)
        fence_after_sync()
        for first in range(0, QUERIES, GROUP_QUERIES):
            weights, rows = self.columns("scores") + first // 2, range(first, first + GROUP_QUERIES)
            operands = weights, self.grad_out.buffer(count), QUERIES, self.config.v_dim
            self.cores().add_product(self.columns("grad_v"), *operands, rows, first > 0 or adds)
        self.cores().signal(self.grad_out.free(count))

    def multiply_grad_k_and_q(self, number: Value, count: Value, adds: Value) -> None:
        cores, ds = self.cores(), self.grad_scores.buffer(count)
        operands = ds, self.q.buffer(count), self.config.qk_dim, range(QUERIES)
        cores.add_shared_product(self.columns("grad_k"), *operands, adds)
        cores.signal(self.q.free(count))
        for i, chunk in enumerate(self.config.first_chunks):
            self.grad_q.acquire(item := self.product_item(count, i))
            fence_after_sync()
            k = self.k.buffer(number) + chunk * tile_bytes(KEYS, CHUNK)
            cores.transposed_product(self.columns("grad_q"), k, ds, KEYS, QUERIES)
            cores.signal(self.grad_q.ready(item))
        cores.signal(self.grad_scores.free(count))

    def finish(self, number: Value) -> None:
        """The totals come last, since the CTA waits for that signal before it exits."""
        for barrier in (self.v.free(number), self.k.free(number), self.totals.ready(number)):
            self.cores().signal(barrier)
