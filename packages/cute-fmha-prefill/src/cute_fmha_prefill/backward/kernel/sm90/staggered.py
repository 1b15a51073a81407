"""The steps up to head dim 192: each group has 64 keys, and their dK and dV.

The groups take *turns* to write dS, so one's exponentials run under the other's MMAs. Group 0
leads. As dQ needs the dS of both, it computes its half one step late, and catches up at the
end of a tile.
"""

from functools import partial

from cutlass import Int32, cute

from cute_core.device.sm90 import fragments, wgmma
from cute_core.ptx import Value, asm, pin

from ..worker import Position
from .compute import GROUP_THREADS, Compute, Registers, signal, sync_groups, zeros

#: The first of two named barriers each, one for a group.
_TURN, _OWN_DS = 1, 3


class Staggered(Compute):
    @cute.jit
    def run(self) -> None:
        config = self.config
        tile_idx = Int32(0)
        step_idx = Int32(0)
        leads = self.group() == 0
        tile = self.receive(tile_idx)
        while tile.active:
            worker = self.replace(tile=tile)
            grad_k, grad_v = zeros(config.dk_dim), zeros(config.dv_dim)
            self.v.wait(tile_idx)
            self.k.wait(tile_idx)
            first_idx = step_idx
            step = self.first_step(tile)
            while step.head < tile.end_head:
                at = Position(tile_idx, step, step_idx)
                p, ds = worker.p_and_ds(at)
                has_dq = ~leads | (step_idx > first_idx)
                grad_k, grad_v = worker.accumulate(at, has_dq, p, ds, grad_k, grad_v)
                step = self.step_after(tile, step)
                step_idx += 1
            self.v.release(tile_idx)
            self.k.release(tile_idx, when=~leads)
            self.store(tile_idx, grad_k, grad_v)  # group 0's runs under group 1's last step
            if leads & (step_idx > first_idx):
                worker.last_dq(tile_idx, step_idx - 1)
            self.k.release(tile_idx, when=leads)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def p_and_ds(self, at: Position) -> tuple[Registers, Registers]:
        """As A operands."""
        scores = self.issue_s(at)
        dp = self.issue_dp(at)
        p_and_slopes = self.finish_p(scores, pending=1)
        ds = self.finish_ds(scores.at, p_and_slopes, wgmma.wait(dp))
        return pin(fragments.as_operand(p_and_slopes[0], self.config.dtype)), pin(ds)

    def accumulate(
        self,
        at: Position,
        has_dq: Value,
        p: Registers,
        ds: Registers,
        grad_k: Registers,
        grad_v: Registers,
    ) -> tuple[Registers, Registers]:
        """dV, dQ and dK, in this group's turn. The turn also says that the other's dS is written.

        Without `has_dq`, the turn is this group's already, and dQ is computed but dropped.
        """
        config = self.config
        tile_idx, step_idx, group = at.tile_idx, at.step_idx, self.group()
        dq_idx = step_idx - 1 + group
        first, *others = config.dq_slices(group)
        sync_groups(_TURN + group, when=has_dq)
        grad_v = self.add_product(grad_v, p, self.grad_out.buffer(step_idx))
        self.write_ds(self.shared_ds(step_idx), ds)
        if config.early_dk:
            grad_k = self.add_product(grad_k, ds, self.q.buffer(step_idx))
        cute.arch.fence_proxy("async.shared", space="cta")
        asm(f"bar.sync $0, {GROUP_THREADS};", _OWN_DS + group)
        issue_dq = partial(self.issue_dq, tile_idx, self.shared_ds(dq_idx))
        if config.early_dk:
            grad_v = wgmma.wait(grad_v, pending=1)
            self.grad_out.release(step_idx)
            dq_slice = issue_dq(first)
            signal(_TURN + 1 - group)
            grad_k = wgmma.wait(grad_k, pending=1)
            self.q.release(step_idx)
            self.send_dq_if(has_dq, dq_idx, 0, wgmma.wait(dq_slice))
            return grad_k, grad_v
        slices = [issue_dq(first)]
        grad_v = wgmma.wait(grad_v, pending=1)  # which frees P's registers
        self.grad_out.release(step_idx)
        slices += map(issue_dq, others)
        grad_k = self.add_product(grad_k, ds, self.q.buffer(step_idx))
        signal(_TURN + 1 - group)
        for i, x in enumerate(slices):
            self.send_dq_if(has_dq, dq_idx, i, wgmma.wait(x, pending=len(slices) - i))
        grad_k = wgmma.wait(grad_k)
        self.q.release(step_idx)
        return grad_k, grad_v

    @cute.jit
    def send_dq_if(self, when: Value, step_idx: Value, index: int, dq_slice: Registers) -> None:
        if when:
            self.send_dq(step_idx, index, dq_slice)

    def last_dq(self, tile_idx: Value, step_idx: Value) -> None:
        """Group 0's. It keeps the turn for the next tile's first step."""
        sync_groups(_TURN)
        for i, part in enumerate(self.config.dq_slices(0)):
            dq_slice = self.issue_dq(tile_idx, self.shared_ds(step_idx), part)
            self.send_dq(step_idx, i, wgmma.wait(dq_slice))

    def store(self, tile_idx: Value, grad_k: Registers, grad_v: Registers) -> None:
        tile = self.reread(tile_idx)
        self.tiles.done(tile_idx)
        self.store_dv(tile, grad_v)
        self.store_dk(tile, grad_k)
