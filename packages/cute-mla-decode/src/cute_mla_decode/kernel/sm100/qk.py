"""The warp that issues `S = Q @ K.T`: each latent part of a block's keys, then the rotary part."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value

from .config import CHUNK_BYTES, chunks
from .worker import TensorWorker


class Qk(TensorWorker):
    @cute.jit
    def run(self) -> None:
        if self.rank() == 0:
            self.work(relays=False)
        else:
            self.work(relays=True)

    @cute.jit
    def work(self, relays: cutlass.Constexpr[bool]) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            self.wait_for_q(tile_idx, step, relays)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                if const_expr(relays):
                    self.relay(tile_idx, step)
                else:
                    self.issue_qk(tile_idx, step)
                    if block == tile.first:
                        self.free_q(tile_idx)
                    # Last, since this is the signal that both CTAs wait for before they exit.
                    self.cores().commit(self.scores.ready(step))
                step += 1
            tile_idx += 1
            tile = self.receive(tile_idx)

    def wait_for_q(self, tile_idx: Value, step: Value, relays: bool) -> None:
        config = self.config
        if not config.pair_holds_q:
            if config.q_items:
                self.copy_q_to_tmem(tile_idx, step)
            # Queries are always gathered. If the keys are too, their fence serves for both.
            return self.wait_loaded(self.q, tile_idx, not config.gathers, relays)
        # The `queries` warps copy it from the latent stages, which are free once both CTAs' have.
        items = [self.latent_item(tile_idx, step, i) for i in range(config.q_items)]
        for item in items if relays else ():
            self.wait_loaded(self.latent, item, gathered=False, relays=True)
        self.wait_loaded(self.q, tile_idx, gathered=False, relays=relays)
        for item in () if relays else items:
            self.cores().commit(self.latent.free(item))

    def free_q(self, tile_idx: Value) -> None:
        self.cores().commit(self.q.free(tile_idx))

    def copy_q_to_tmem(self, tile_idx: Value, step: Value) -> None:
        cores = self.cores()
        self.scores.acquire(step)  # so that no MMA reads the last tile's Q any more
        fence_after_sync()
        for part, start in enumerate(range(0, self.config.held_bytes, self.config.part_bytes)):
            item = self.latent_item(tile_idx, step, part)
            size = self._held(part)
            self.wait_loaded(self.latent, item, gathered=True)
            cores.copy_to_tmem(
                self.column("queries") + start // 4, self.latent.buffer(item), size // 2
            )
            cores.commit(self.latent.free(item))

    def relay(self, tile_idx: Value, step: Value) -> None:
        for part in range(self.config.parts):
            item = self.latent_item(tile_idx + 1, step, part)
            self.wait_loaded(self.latent, item, self.config.gathers, relays=True)
        if self.config.rotary:
            self.wait_loaded(self.rotary, step, self.config.gathers, relays=True)

    def issue_qk(self, tile_idx: Value, step: Value) -> None:
        config = self.config
        cores = self.cores()
        result = self.scores_at(step)
        self.scores.acquire(step)
        fence_after_sync()
        for part in range(config.parts):
            item = self.latent_item(tile_idx + 1, step, part)
            self.wait_loaded(self.latent, item, config.gathers)
            self.issue_qk_part(result, self.latent.buffer(item), part, step)
            if config.splits_keys:
                cores.commit(self.latent.free(item))
        if not config.rotary:
            return
        self.wait_loaded(self.rotary, step, config.gathers)
        keys = self.rotary.buffer(step)
        cores = cores.replace(b_swizzle=config.rotary_swizzle)
        channels = config.own(config.rotary_bytes) // 2
        if config.holds_all_q:
            q = self.column("queries") + config.part_bytes // 4
            cores.mma_ts_nt(result, q, keys, config.qk_columns, channels, accumulate=True)
        else:
            q = self._shared_queries(config.latent_bytes, step)
            cores.mma_ss_nt(result, q, keys, config.qk_columns, channels, accumulate=True)
        cores.commit(self.rotary.free(step))

    def issue_qk_part(self, result: Value, keys: Value, part: int, step: Value) -> None:
        cores = self.cores()
        rows = self.config.qk_columns
        start = part * self.config.part_bytes
        held = self._held(part)
        if held:
            q = self.column("queries") + start // 4
            cores.mma_ts_nt(result, q, keys, rows, held // 2, accumulate=start > 0)
        if rest := self.config.part_bytes - held:
            q = self._shared_queries(start + held, step)
            keys = keys + chunks(held) * CHUNK_BYTES
            cores.mma_ss_nt(result, q, keys, rows, rest // 2, accumulate=start + held > 0)

    def _held(self, part: int) -> int:
        """How many of the part's bytes have their Q in tensor memory."""
        size = self.config.part_bytes
        return min(max(self.config.held_bytes - part * size, 0), size)

    def _shared_queries(self, byte: int, step: Value) -> Value:
        start = self.q.buffer(0) + (byte - self.config.held_bytes) // ROW_BYTES * CHUNK_BYTES
        # The assembler would keep every descriptor in registers, of which many loading
        # warps leave too few. It cannot know that this term is zero.
        return start + (step >> 31) if self.config.sends_slots else start
