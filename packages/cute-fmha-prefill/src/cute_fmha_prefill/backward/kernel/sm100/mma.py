"""The warp that issues every MMA. The next step's S and dP go in among this step's other three.

MMAs run in the order of issue. That is why a step's S may overwrite the P of the step before
without a barrier.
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
        tile_idx = Int32(0)
        step_idx = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            self.k.wait(tile_idx)
            self.v.wait(tile_idx)
            if tile.steps > 0:
                self.issue_s(tile_idx, step_idx)
                self.issue_dp(tile_idx, step_idx)
            self.dkv.acquire(tile_idx)
            for step in cutlass.range(tile.steps, unroll=1):
                self.issue_dv(step_idx, step > 0)
                if step + 1 < tile.steps:
                    self.issue_s(tile_idx, step_idx + 1)
                self.ds.wait(step_idx)
                fence_after_sync()
                if step + 1 < tile.steps:
                    self.issue_dp(tile_idx, step_idx + 1)
                self.issue_dk_and_dq(tile_idx, step_idx, step > 0)
                step_idx += 1
            self.finish(tile_idx)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def cores(self) -> TensorCores:
        return TensorCores(self.config.dtype, 1)

    def issue_s(self, tile_idx: Value, step_idx: Value) -> None:
        """`S = K @ Q.T`."""
        self.q.wait(step_idx)
        operands = self.k.buffer(tile_idx), self.q.buffer(step_idx), QUERIES, self.config.qk_dim
        self.cores().mma_ss_nt(self.columns("scores"), *operands)
        self.cores().commit(self.scores.ready(step_idx))

    def issue_dp(self, tile_idx: Value, step_idx: Value) -> None:
        """`dP = V @ dO.T`."""
        self.grad_out.wait(step_idx)
        operands = (
            self.v.buffer(tile_idx),
            self.grad_out.buffer(step_idx),
            QUERIES,
            self.config.v_dim,
        )
        self.cores().mma_ss_nt(self.columns("dp"), *operands)
        self.cores().commit(self.dp.ready(step_idx))

    def issue_dv(self, step_idx: Value, accumulate: Value) -> None:
        """`dV += P @ dO`. Each softmax group's P lies at the start of its own S."""
        self.p.wait(step_idx)
        fence_after_sync()
        for first in range(0, QUERIES, GROUP_QUERIES):
            p = self.columns("scores") + first // 2
            rows = range(first, first + GROUP_QUERIES)
            operands = p, self.grad_out.buffer(step_idx), QUERIES, self.config.v_dim
            self.cores().mma_ts_nn(self.columns("grad_v"), *operands, rows, first > 0 or accumulate)
        self.cores().commit(self.grad_out.free(step_idx))

    def issue_dk_and_dq(self, tile_idx: Value, step_idx: Value, accumulate: Value) -> None:
        """`dK += dS @ Q` and `dQ.T = K.T @ dS`."""
        cores = self.cores()
        ds = self.ds.buffer(step_idx)
        operands = ds, self.q.buffer(step_idx), self.config.qk_dim, range(QUERIES)
        cores.mma_ss_nn(self.columns("grad_k"), *operands, accumulate)
        cores.commit(self.q.free(step_idx))
        for i, chunk in enumerate(self.config.first_chunks):
            self.grad_q.acquire(item := self.dq_mma_item(step_idx, i))
            fence_after_sync()
            k = self.k.buffer(tile_idx) + chunk * tile_bytes(KEYS, CHUNK)
            cores.mma_ss_tn(self.columns("grad_q"), k, ds, KEYS, QUERIES)
            cores.commit(self.grad_q.ready(item))
        cores.commit(self.ds.free(step_idx))

    def finish(self, tile_idx: Value) -> None:
        """Free K and V. `dkv` comes last, since the CTA waits for that signal before it exits."""
        for barrier in (self.v.free(tile_idx), self.k.free(tile_idx), self.dkv.ready(tile_idx)):
            self.cores().commit(barrier)
