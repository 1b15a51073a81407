"""The steps from head dim 256 on: both groups have the same 64 keys, one their dV, one their dK.

The first computes S and hands P over, in float32. The second computes dP, and then writes dS in
P's place: P fills both stages of dS, and dS takes the first. A variant's slopes (P's derivatives by
the scores) have no room there, so with one, the second computes S as well.
"""

from collections.abc import Callable

from cutlass import Float32, Int32, cute

from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import fragments, wgmma
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value, load_shared, pin, store_shared

from ...config import MOST_CHANNELS
from ..worker import DELTA, Position
from .compute import Compute, Registers, sync_groups, zeros
from .config import SCORE_STAGES

_DS_WRITTEN = 1  # a named barrier
_VECTOR = 4  # floats in 16 bytes


class Wide(Compute):
    #: Guards one place, which has P and then dS. Both groups read dS, so both release it.
    p: Pipeline

    @cute.jit
    def run(self) -> None:
        if self.group() == 0:
            self.run_tiles(Wide.step_of_dv, Wide.store_dv)
        else:
            self.run_tiles(Wide.step_of_dk, Wide.store_dk)

    @cute.jit
    def run_tiles(self, take_step: Callable, store: Callable) -> None:
        tile_idx = Int32(0)
        step_idx = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            total = zeros(MOST_CHANNELS)
            self.v.wait(tile_idx)
            self.k.wait(tile_idx)
            step = self.first_step(tile)
            while step.head < tile.end_head:
                at = Position(tile_idx, step, step_idx)
                total = take_step(self.replace(tile=tile), at, total)
                step = self.step_after(tile, step)
                step_idx += 1
            self.v.release(tile_idx)
            self.k.release(tile_idx)
            tile = self.reread(tile_idx)
            self.tiles.done(tile_idx)
            store(self, tile, total)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def step_of_dv(self, at: Position, grad_v: Registers) -> Registers:
        scores = self.issue_s(at)
        self.grad_out.wait(at.step_idx)
        p, *_ = self.finish_p(scores, pending=0)
        self.p.acquire(at.step_idx)
        if not self.config.has_slopes:
            values = [x for row in p.values for x in row]
            for i, address in enumerate(self.shared_p()):
                store_shared(address, values[_VECTOR * i : _VECTOR * (i + 1)])
        self.p.publish(at.step_idx)
        self.q.release(at.step_idx)
        operand = pin(fragments.as_operand(p, self.config.dtype))
        grad_v = self.add_product(grad_v, operand, self.grad_out.buffer(at.step_idx))
        return self.dq_after(at, grad_v, self.grad_out)

    def step_of_dk(self, at: Position, grad_k: Registers) -> Registers:
        self.p.publish(at.step_idx)  # with nothing to write: a pipe counts a role's every warp
        if self.config.has_slopes:
            scores = self.issue_s(at)
            dp = self.issue_dp(at)
            p_and_slopes = self.finish_p(scores, pending=1)
            at, dp, deltas = scores.at, wgmma.wait(dp), []
            self.p.wait(at.step_idx)
        else:
            dp = self.issue_dp(at)
            self.statistics.wait(at.step_idx)
            at = self.listed(at)
            deltas = self.query_statistics(at.step_idx, DELTA)
            self.q.wait(at.step_idx)
            dp = wgmma.wait(dp)
            self.p.wait(at.step_idx)
            p_and_slopes = (self.read_p(like=fragments.as_scores(dp)),)
        ds = pin(self.finish_ds(at, p_and_slopes, dp, deltas))
        self.grad_out.release(at.step_idx)
        cute.arch.sync_warp()  # dS takes the place of the other lanes' P
        self.write_ds(self.shared_ds(0), ds)
        grad_k = self.add_product(grad_k, ds, self.q.buffer(at.step_idx))
        cute.arch.fence_proxy("async.shared", space="cta")
        return self.dq_after(at, grad_k, self.q)

    def shared_p(self) -> list[Value]:
        """The thread's vectors of P. They fill its warp's columns in both stages of dS."""
        lane = cute.arch.lane_idx()
        vector = 2 * (self.warp & 3) + (lane >> 4)
        start = self.shared_ds(0) + (lane & 15) * ROW_BYTES + ((vector ^ (lane & 7)) << 4)
        return [start + row * ROW_BYTES for row in range(0, SCORE_STAGES * self.config.tile_m, 16)]

    def read_p(self, like: ScoreTile) -> ScoreTile:
        values = [x for at in self.shared_p() for x in load_shared(at, [Float32] * _VECTOR)]
        return like.map(lambda _, row, i: values[row * len(like.values[0]) + i])

    def dq_after(self, at: Position, total: Registers, operand: Pipeline) -> Registers:
        """This group's half of dQ. `total` is in flight, and reads a stage of `operand`."""
        sync_groups(_DS_WRITTEN)
        parts = self.config.dq_slices(self.group())
        first, second = (self.issue_dq(at.tile_idx, self.shared_ds(0), x) for x in parts)
        total = wgmma.wait(total, pending=2)
        operand.release(at.step_idx)
        self.send_dq(at.step_idx, 0, wgmma.wait(first, pending=1))
        second = wgmma.wait(second)
        self.p.release(at.step_idx)
        self.send_dq(at.step_idx, 1, second)
        return total
