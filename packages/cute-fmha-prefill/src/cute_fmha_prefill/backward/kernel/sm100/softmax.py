"""The two warp groups that compute P and dS. A thread has one key, and half of a step's queries."""

from cutlass import Float32, Int32, cute

from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value, load_shared, pack_all, store_shared

from ...params import Step
from ..worker import DELTA, Position
from .config import GROUP_QUERIES, QUERIES
from .worker import TensorWorker


class SoftmaxWarps(TensorWorker):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step_idx = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            step = tile.first_step()
            while step.head < tile.end_head:
                self.write_ds(step_idx, self.write_p(tile_idx, step, step_idx))
                step = tile.after(step)
                step_idx += 1
            self.tiles.done(tile_idx)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def first_query(self) -> Value:
        return (cute.arch.warp_idx() >> 2) * GROUP_QUERIES

    def own(self, name: str) -> Value:
        return tmem.own_lanes(self.columns(name)) + self.first_query()

    def read(self, name: str, pipeline: Pipeline, step_idx: Value) -> ScoreTile:
        pipeline.wait(step_idx)
        fence_after_sync()
        return ScoreTile(
            (tmem.load(self.own(name), GROUP_QUERIES),), self.first_query(), lanes_per_row=1
        )

    def query_statistics(self, step_idx: Value, statistic: int) -> list[Value]:
        start = self.statistics.buffer(step_idx) + 4 * (statistic * QUERIES + self.first_query())
        fours = range(0, GROUP_QUERIES, 4)
        return [x for i in fours for x in load_shared(start + 4 * i, [Float32] * 4)]

    def write_p(self, tile_idx: Value, step: Step, step_idx: Value) -> ScoreTile:
        """Write P over S in tensor memory. Returns the derivative of P by S."""
        self.statistics.wait(step_idx)
        has_large_lse = self.has_large_lse(step_idx)
        qk = self.read("scores", self.scores, step_idx)
        p_and_slopes = self.compute_p(
            Position(tile_idx, step, step_idx), [self.lane()], qk, has_large_lse
        )
        tmem.store(self.own("scores"), pack_all(p_and_slopes[0].values[0], self.config.dtype))
        tmem.finish_stores()
        self.p.publish(step_idx)
        return p_and_slopes[-1]

    def write_ds(self, step_idx: Value, slopes: ScoreTile) -> None:
        """Write dS into a swizzled chunk with a row for each key, for the dK and dQ MMAs."""
        grad_p = self.read("dp", self.dp, step_idx)
        fence_before_sync()
        ds = self.compute_ds(slopes, grad_p, self.query_statistics(step_idx, DELTA))
        words = pack_all(ds.values[0], self.config.dtype)
        row = self.lane()
        start = self.ds.buffer(step_idx) + row * ROW_BYTES
        self.ds.acquire(step_idx)
        for i in range(len(words) // 4):
            vector = ((self.first_query() >> 3) + i) ^ (row & 7)
            store_shared(start + 16 * vector, words[4 * i : 4 * i + 4])
        cute.arch.fence_proxy("async.shared", space="cta")
        self.ds.publish(step_idx)
