"""The compute warp groups: 64 query rows each.

Every step issues two MMAs, the QK of one key block and the PV of the block before, and starts the
softmax as soon as QK is done. The steps run on across tiles: a tile's last PV goes with the next
tile's first QK, so the tensor cores never drain. Key blocks go from last to first, which puts a
causal tile's masked block at its start.
"""

from typing import Any

from cutlass import Float32, Int32, const_expr, cute

from cute_core.attention.sm90.fp8_softmax import Fp8Softmax
from cute_core.attention.softmax import Arithmetic, Rescale, Shifted, Softmax
from cute_core.device.pipeline import PingPongBarrier
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import fp8_values, fragments, wgmma
from cute_core.device.tma import ROW_BYTES, tile_bytes
from cute_core.fast_math import divide
from cute_core.ptx import Value, asm, pin, store_shared

from ...params import Tile
from .config import ONES_ROWS
from .epilogue import Epilogue, Registers
from .query import QFactors, to_fp16


class Compute(Epilogue):
    """`tile_idx` counts the CTA's tiles; `step` is the key block whose P, `p`, is at hand."""

    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        segment_sum = self.reserve_segment_sum()
        if const_expr(self.config.sums_by_mma):
            self.write_ones()
        tile = self.next_tile(tile_idx)
        if tile.active:
            tile = self.wait_for_q(tile, tile_idx)
            softmax, p = self.first_p(tile)
            while tile.active:
                out = self.empty_output()
                block = tile.blocks.last - 1
                if const_expr(self.config.paged):
                    block, step = self.skip_if_idle(tile, tile_idx, block, step)
                while block >= tile.blocks.first:
                    scores, out = self.start_step(tile, tile_idx, block, step, p, out)
                    done = tile.blocks.last - block
                    softmax, shifted, rescale = self.update_max(softmax, scores, done)
                    softmax, p, out = self.finish_step(step, softmax, shifted, out)
                    softmax, out, sums = self.take_sums(softmax, out, rescale.factors)
                    if rescale.needed:
                        out = fragments.scale_rows(out, rescale.factors)
                        if const_expr(self.config.promotion_blocks):
                            out = self.promote(softmax, out, done)
                    out = out + sums
                    block -= 1
                    step += 1

                finished = softmax
                tile = self.next_tile(tile_idx + 1)
                if tile.active:
                    tile = self.wait_for_q(tile, tile_idx + 1)
                    scores, out = self.start_step(
                        tile, tile_idx + 1, tile.blocks.last, step, p, out
                    )
                    softmax, shifted = self.start_softmax(tile, scores)
                    softmax, p, out = self.finish_step(step, softmax, shifted, out)
                else:
                    self.wait_loaded(self.v, step)
                    out = wgmma.wait(self.issue_pv(step, p, out))
                finished, out, _ = self.take_sums(finished, out, (1.0, 1.0))
                self.store(tile_idx, finished, out, segment_sum)
                tile_idx += 1
                step += 1
            self.ping_pong().close()

    def write_ones(self) -> None:
        """After each stage of V.T, in e4m3."""
        config = self.config
        size = ONES_ROWS * ROW_BYTES
        for stage in range(config.kv_stages):
            address = self.v.buffer(stage) + config.v_dim * ROW_BYTES + 4 * self.thread()
            store_shared(address, [Int32(0x38383838)], 4 * self.thread() < size)
        cute.arch.fence_proxy("async.shared", space="cta")
        asm(f"bar.sync {1 + config.groups}, {128 * config.groups};")  # after the ping-pong's

    def empty_output(self) -> Registers:
        columns = self.config.own_channels + ONES_ROWS * self.config.sums_by_mma
        return (Float32(0.0),) * (columns // 2)

    def take_sums(
        self, softmax: Any, out: Registers, factors: tuple[Value, ...]
    ) -> tuple[Softmax, Registers, Registers]:
        """Move P's sums out of the accumulator, which would truncate them if they grew.

        Returns O and the sums' registers apart. With zeros that it can see, the assembler would
        wait after every MMA.
        """
        if not self.config.sums_by_mma:
            return softmax, out, ()
        first, first_spare, second, second_spare = out[-4:]
        softmax = softmax.add_to_rounded_sum((first, second), factors)
        return softmax, out[:-4], (first * 0.0, first_spare, second * 0.0, second_spare)

    def next_tile(self, tile_idx: Value) -> Tile:
        tile = self.receive(tile_idx)
        is_converted = self.config.mma_dtype != self.config.dtype
        return tile.replace(q_factors=QFactors()) if is_converted else tile

    def wait_for_q(self, tile: Tile, tile_idx: Value) -> Tile:
        config = self.config
        self.q.wait(tile_idx)
        if tile.q_factors is None:
            return tile
        factors = to_fp16(self.q.buffer(tile_idx), config.tile_m, config.qk_dim, self.rows())
        cute.arch.fence_proxy("async.shared", space="cta")
        asm("bar.sync $0, 128;", 1 + config.groups + (self.warp >> 2))  # after the ping-pong's
        return tile.replace(q_factors=factors)

    @cute.jit
    def skip_if_idle(
        self, tile: Tile, tile_idx: Value, block: Value, step: Value
    ) -> tuple[Value, Value]:
        """If this group has no rows, as in a decode step, only pass the barriers on."""
        while (block >= tile.blocks.first) & self.is_idle(tile):
            self.k.wait(step + 1)
            self.ping_pong().take()
            self.ping_pong().pass_on()
            self.free_operands(tile, tile_idx, block, step + 1)
            self.v.wait(step)
            self.v.release(step)
            block -= 1
            step += 1
        return block, step

    @cute.jit
    def promote(self, softmax: Softmax, out: Registers, blocks: Value) -> Registers:
        """Promote the accumulator if it is due, after so many of the tile's `blocks`."""
        if self.ends_period(blocks):
            out = self.promotion().flush(softmax, out, blocks > self.config.promotion_blocks)
        return out

    def ends_period(self, blocks: Value) -> Value:
        return divide(blocks, self.config.promotion_blocks)[1] == 0

    def start_softmax(self, tile: Tile, scores: ScoreTile) -> tuple[Softmax, Shifted]:
        arguments = scores, self.softmax_scale(tile), self.arithmetic(Arithmetic())
        if not self.config.promotion_blocks:
            return Softmax.start(*arguments)
        softmax, shifted = Fp8Softmax.start(*arguments)
        return softmax.with_first_period(self.config.sums_by_mma, self.config.has_lse), shifted

    def update_max(
        self, softmax: Softmax, scores: ScoreTile, blocks: Value
    ) -> tuple[Softmax, Shifted, Rescale]:
        if isinstance(softmax, Fp8Softmax):
            return softmax.update_in_period(scores, self.ends_period(blocks))
        return softmax.update_max(scores)

    def ping_pong(self) -> PingPongBarrier:
        return PingPongBarrier(self.warp >> 2, self.config.groups, self.config.ping_pongs)

    def first_p(self, tile: Tile) -> tuple[Softmax, Registers]:
        """The softmax and P of the CTA's very first block, which has no PV to run beside."""
        zero = Int32(0)
        self.ping_pong().open()
        scores = self.issue_qk(zero, zero)
        self.ping_pong().pass_on()
        masked = self.masked(tile, zero, tile.blocks.last, zero, scores, pending=0)
        softmax, shifted = self.start_softmax(tile, masked)
        softmax, p = softmax.probabilities(shifted)
        return softmax, fragments.as_operand(p, self.config.p_dtype)

    def issue_qk(self, tile_idx: Value, step: Value) -> Registers:
        """Start `S = Q @ K.T`."""
        config = self.config
        q = self.q.buffer(tile_idx) + self.first_row() * ROW_BYTES
        self.wait_loaded(self.k, step)
        self.ping_pong().take()
        k = self.k.buffer(step)
        channels = config.channels(config.qk_dim)
        return wgmma.mma_nt(q, config.tile_m, k, config.tile_n, channels, config.mma_dtype)

    def issue_pv(self, step: Value, p: Registers, out: Registers) -> Registers:
        """Start `O += P @ V`."""
        config = self.config
        v = self.v.buffer(step)
        if config.fp8:
            return wgmma.mma_rs_nt(out, p, v, fp8_values.SIDE, config.dtype)
        v += self.value_part() * tile_bytes(config.tile_n, config.own_channels)
        return wgmma.mma_rs_nn(out, p, v, config.mma_dtype)

    def start_step(
        self, tile: Tile, tile_idx: Value, block: Value, step: Value, p: Registers, out: Registers
    ) -> tuple[ScoreTile, Registers]:
        """Issue the QK of `block` (`step + 1`) and the PV of `step`. Returns S, and O in flight."""
        out = pin(out)
        if self.config.gathers:  # the proxy fence after the keys then covers the values too
            self.v.wait(step)
        scores = self.issue_qk(tile_idx, step + 1)
        if not self.config.gathers:
            self.v.wait(step)
        out = self.issue_pv(step, p, out)
        self.ping_pong().pass_on()
        return self.masked(tile, tile_idx, block, step + 1, scores, pending=1), out

    def masked(
        self, tile: Tile, tile_idx: Value, block: Value, step: Value, qk: Registers, pending: int
    ) -> ScoreTile:
        """Wait for QK, but not for the `pending` MMAs after it; apply the variant and the mask."""
        to_scores = self.score_function(tile, self.rows(), block)
        qk = wgmma.wait(qk, pending=pending)
        self.free_operands(tile, tile_idx, block, step)
        products = fragments.as_scores(qk)
        if tile.q_factors is not None:
            products = tile.q_factors.apply(products)
        return to_scores(products)

    def free_operands(self, tile: Tile, tile_idx: Value, block: Value, step: Value) -> None:
        self.k.release(step)
        self.q.release(tile_idx, when=block == tile.blocks.first)

    def finish_step(
        self, step: Value, softmax: Softmax, shifted: Shifted, out: Registers
    ) -> tuple[Softmax, Registers, Registers]:
        """Compute the next P, as an A operand, and wait for PV.

        The assembler moves most of the exponentials below the wait. Holding them above is slower.
        """
        softmax, p = softmax.probabilities(shifted)
        p = p.replace(values=tuple(map(pin, p.values)))
        if self.config.has_lse:
            softmax = softmax.replace(row_sum=pin(softmax.row_sum))
        out = wgmma.wait(out)
        self.v.release(step)
        # Only now are the last P's registers free for the next.
        p = p.replace(values=tuple(map(pin, p.values)))
        return softmax, pin(fragments.as_operand(p, self.config.p_dtype)), out
