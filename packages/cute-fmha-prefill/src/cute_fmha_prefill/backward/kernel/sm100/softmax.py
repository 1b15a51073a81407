"""The two warp groups between the products. A thread has one key, and half of a step's queries."""

from cutlass import Float32, Int32, cute

from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value, load_shared, pack_all, store_shared

from ...params import Step
from ..worker import Position
from .config import GROUP_QUERIES, QUERIES
from .worker import TensorWorker


class SoftmaxWarps(TensorWorker):
    @cute.jit
    def run(self) -> None:
        number, count = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            step = tile.first_step()
            while step.head < tile.end_head:
                self.write_grad_scores(count, self.write_weights(number, step, count))
                step, count = tile.after(step), count + 1
            self.tiles.done(number)
            number += 1
            tile = self.receive(number)

    def first_query(self) -> Value:
        return (cute.arch.warp_idx() >> 2) * GROUP_QUERIES

    def own(self, name: str) -> Value:
        return tmem.own_lanes(self.columns(name)) + self.first_query()

    def read(self, name: str, pipeline: Pipeline, count: Value) -> ScoreTile:
        pipeline.wait(count)
        fence_after_sync()
        return ScoreTile((tmem.load(self.own(name), GROUP_QUERIES),), self.first_query(), sharers=1)

    def of_queries(self, count: Value, statistic: int) -> list[Value]:
        start = self.statistics.buffer(count) + 4 * (statistic * QUERIES + self.first_query())
        fours = range(0, GROUP_QUERIES, 4)
        return [x for i in fours for x in load_shared(start + 4 * i, [Float32] * 4)]

    def write_weights(self, number: Value, step: Step, count: Value) -> ScoreTile:
        """Returns their slopes."""
        self.statistics.wait(count)
        has_large_lse = self.has_large_lse(count)
        products = self.read("scores", self.scores, count)
        found = self.weigh(Position(number, step, count), [self.lane()], products, has_large_lse)
        tmem.store(self.own("scores"), pack_all(found[0].values[0], self.config.dtype))
        tmem.finish_stores()
        self.weights.publish(count)
        return found[-1]

    def write_grad_scores(self, count: Value, slopes: ScoreTile) -> None:
        """Into a swizzled chunk with a row for each key, which two products read."""
        gradients = self.read("dp", self.dp, count)
        fence_before_sync()
        ds = self.differentiate(slopes, gradients, self.of_queries(count, 1))
        words, row = pack_all(ds.values[0], self.config.dtype), self.lane()
        start = self.grad_scores.buffer(count) + row * ROW_BYTES
        self.grad_scores.acquire(count)
        for i in range(len(words) // 4):
            piece = ((self.first_query() >> 3) + i) ^ (row & 7)
            store_shared(start + 16 * piece, words[4 * i : 4 * i + 4])
        cute.arch.fence_proxy("async.shared", space="cta")
        self.grad_scores.publish(count)
