"""The warp that issues `O += P @ V`.

It is not the QK warp, so a block's stages are freed without waiting for the next block to land. A
ready P also says that O has been rescaled, or stored if a tile ended.
"""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.ptx import Value

from .config import CHUNK_BYTES, KEYS, WIDEST, chunks
from .worker import TensorWorker


class Pv(TensorWorker):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                accumulate = block != tile.last  # a tile's first PV overwrites O
                if self.rank() == 0:
                    if const_expr(self.config.splits_keys):
                        self.issue_pv_from_values(step, accumulate)
                    else:
                        self.issue_pv_from_latent(tile_idx, step, accumulate)
                elif const_expr(self.config.splits_keys):
                    self.relay(step)
                step += 1
            tile_idx += 1
            tile = self.receive(tile_idx)

    def issue_pv_from_latent(self, tile_idx: Value, step: Value, accumulate: Value) -> None:
        """`WIDEST` channels at a time, from the stages that QK read."""
        self.wait_for_p(step)
        size = self.config.own(WIDEST * self.config.key_element_bytes)
        for half in range(self.config.latent // WIDEST):
            part, start = divmod(half * size, self.config.part_bytes)
            item = self.latent_item(tile_idx + 1, step, part)
            values = self.values.buffer(item) + chunks(start) * CHUNK_BYTES
            self.issue_mma(half, values, range(self.config.tile_n), accumulate)
            if start + size == self.config.part_bytes:
                self.cores().commit(self.values.free(item))
        self.cores().commit(self.p.free(step))

    def issue_pv_from_values(self, step: Value, accumulate: Value) -> None:
        """Half of the keys at a time. Each CTA's stage has half of the channels."""
        self.wait_for_p(step)
        for i in range(self.config.ctas):
            item = step * self.config.ctas + i
            keys = range(i * KEYS, (i + 1) * KEYS)
            self.wait_loaded(self.values, item, self.config.gathers)
            for half in range(self.config.latent // WIDEST):
                values = self.values.buffer(item) + half * (self.values.place.stage_bytes // 2)
                self.issue_mma(half, values, keys, True if i else accumulate)
            self.cores().commit(self.values.free(item))
        # Last, since this is the signal that both CTAs wait for before they exit.
        self.cores().commit(self.p.free(step))

    def relay(self, step: Value) -> None:
        for i in range(self.config.ctas):
            self.wait_loaded(
                self.values, step * self.config.ctas + i, self.config.gathers, relays=True
            )

    def wait_for_p(self, step: Value) -> None:
        self.p.wait(step)
        fence_after_sync()

    def issue_mma(self, half: int, values: Value, keys: range, accumulate: Value) -> None:
        result = self.column("output") + half * WIDEST // 2
        self.cores().mma_ss_nn(result, self.p.buffer(0), values, WIDEST, keys, accumulate)
