"""The warp that issues every MMA: an item's QK, then the PV of the item before.

MMAs run in the order of issue. That is why an item's S may overwrite the P of the item two before
it without a barrier. The order runs on across tiles.
"""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute, range_constexpr

from cute_core.device.sm100.tcgen05 import TensorCores, fence_after_sync
from cute_core.ptx import Value

from ...params import Tile
from .worker import TensorWorker


class Mma(TensorWorker):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        accumulating = Boolean(False)
        relayed = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            if self.rank() == 0:
                last_seen = self.last_block_of_first(tile)
                for block in cutlass.range(tile.blocks.last, tile.blocks.first - 1, -1, unroll=1):
                    is_seen = block <= last_seen if const_expr(self.config.skips_hidden) else True
                    self.wait_loaded(self.k, step)
                    self.issue_qk(tile, tile_idx, block, step, 0, is_seen)
                    if step > 0:
                        self.issue_pv(step - 1, self.config.q_tiles - 1, accumulating)
                    # The first PV of a tile or segment overwrites O.
                    accumulating = (block != tile.blocks.last) & ~self.config.ends_segment(
                        block + 1
                    )
                    for q_tile in range_constexpr(1, self.config.q_tiles):
                        self.issue_qk(tile, tile_idx, block, step, q_tile)
                        adds = accumulating & (block != last_seen)
                        self.issue_pv(step, q_tile - 1, adds, is_seen)
                    step += 1
            if const_expr(self.k.place.relays):
                relayed = self.relay(tile, relayed)
            tile_idx += 1
            tile = self.receive(tile_idx)
        if step > 0:
            self.issue_pv(step - 1, self.config.q_tiles - 1, accumulating, is_last=True)

    @cute.jit
    def relay(self, tile: Tile, step: Value) -> Value:
        """In a pair's second CTA: tell the first when this one's `cp.async` loads have landed."""
        if self.rank() > 0:
            for _block in cutlass.range(tile.blocks.last - tile.blocks.first + 1, unroll=1):
                self.wait_loaded(self.k, step)
                self.k.relay(step)
                self.wait_loaded(self.v, step)
                self.v.relay(step)
                step += 1
        return step

    @cute.jit
    def issue_qk(
        self,
        tile: Tile,
        tile_idx: Value,
        block: Value,
        step: Value,
        q_tile: int,
        is_seen: Value = True,
    ) -> None:
        """`S = Q @ K.T`."""
        config = self.config
        cores = TensorCores(config.dtype, config.ctas)
        item = step * config.q_tiles + q_tile
        queries = tile_idx * self.config.q_tiles + q_tile
        if block == tile.blocks.last:
            self.q.wait(queries)
        q, k = self.q.buffer(queries), self.k.buffer(step)
        if is_seen:
            channels = config.channels(config.qk_dim)
            cores.mma_ss_nt(self.scores_at(item), q, k, config.tile_n, channels)
        cores.commit(self.scores.ready(item))
        if const_expr(q_tile == self.config.q_tiles - 1):
            cores.commit(self.k.free(step))
        if block == tile.blocks.first:
            cores.commit(self.q.free(queries))

    @cute.jit
    def issue_pv(
        self,
        step: Value,
        q_tile: cutlass.Constexpr[int],
        accumulating: Value,
        is_seen: Value = True,
        is_last: cutlass.Constexpr[bool] = False,
    ) -> None:
        """`O += P @ V`, in two parts, so that it starts before the softmax has finished."""
        config = self.config
        item = step * self.config.q_tiles + q_tile
        cores = TensorCores(
            config.dtype, config.ctas, a_dtype=config.p_dtype, b_swizzle=config.v_swizzle
        )
        if const_expr(q_tile == 0):
            self.wait_loaded(self.v, step)
        self.output.acquire(item)
        operands = (
            self.output_at(q_tile),
            self.scores_at(item),
            self.v.buffer(step),
            config.tile_n,
            config.pv_columns,
        )
        self.early_p.wait(item)
        if is_seen:
            fence_after_sync()
            cores.mma_ts_nn(*operands, range(config.early_keys), accumulating)
            self.late_p.wait(item)
            fence_after_sync()
            cores.mma_ts_nn(*operands, range(config.early_keys, config.tile_n), accumulate=True)
        if const_expr(q_tile == self.config.q_tiles - 1 and not is_last):
            cores.commit(self.v.free(step))
        # Last, since this is the signal that both CTAs wait for before they exit.
        cores.commit(self.output.ready(item))
