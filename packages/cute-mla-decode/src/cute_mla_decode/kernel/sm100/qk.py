"""The warp that issues the score products: each part of a block's keys, then the rotary one."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value

from .config import CHUNK_BYTES, PART_BYTES, chunks
from .worker import TensorWorker


class Scores(TensorWorker):
    @cute.jit
    def run(self) -> None:
        if self.rank() == 0:
            self.work(relays=False)
        else:
            self.work(relays=True)

    @cute.jit
    def work(self, relays: cutlass.Constexpr[bool]) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            if const_expr(self.config.held_bytes):
                self.hold_queries(number, step)
            # Queries are always gathered. If the keys are too, their fence serves for both.
            self.take(self.q, number, not self.config.gathers, relays)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                if const_expr(relays):
                    self.relay(number, step)
                else:
                    self.multiply(number, step)
                    if block == tile.first:
                        self.cores().signal(self.q.free(number))
                    # Last, since this is the signal that both CTAs wait for before they exit.
                    self.cores().signal(self.scores.ready(step))
                step += 1
            number += 1
            tile = self.receive(number)

    def hold_queries(self, number: Value, step: Value) -> None:
        cores = self.cores()
        self.scores.acquire(step)  # so no product reads the last tile's queries any more
        fence_after_sync()
        for part, start in enumerate(range(0, self.config.held_bytes, PART_BYTES)):
            item, size = self.latent_item(number, step, part), self._held(part)
            self.take(self.latent, item, gathered=True)
            cores.hold(self.column("queries") + start // 4, self.latent.buffer(item), size // 2)
            cores.signal(self.latent.free(item))

    def relay(self, number: Value, step: Value) -> None:
        for part in range(self.config.parts):
            self.take(self.latent, self.latent_item(number, step, part), self.config.gathers, True)
        self.take(self.rotary, step, self.config.gathers, True)

    def multiply(self, number: Value, step: Value) -> None:
        config, cores, result = self.config, self.cores(), self.scores_at(step)
        self.scores.acquire(step)
        fence_after_sync()
        for part in range(config.parts):
            item = self.latent_item(number + 1, step, part)
            self.take(self.latent, item, config.gathers)
            self.multiply_part(result, self.latent.buffer(item), part, step)
            if config.ctas > 1:
                cores.signal(self.latent.free(item))
        self.take(self.rotary, step, config.gathers)
        q, keys = self._shared_queries(config.latent_bytes, step), self.rotary.buffer(step)
        cores.times_transposed(result, q, keys, config.tile_n, config.rotary_bytes // 2, adds=True)
        cores.signal(self.rotary.free(step))

    def multiply_part(self, result: Value, keys: Value, part: int, step: Value) -> None:
        cores, rows = self.cores(), self.config.tile_n
        start, held = part * PART_BYTES, self._held(part)
        if held:
            q = self.column("queries") + start // 4
            cores.held_times_transposed(result, q, keys, rows, held // 2, adds=start > 0)
        if rest := PART_BYTES - held:
            q, keys = self._shared_queries(start + held, step), keys + chunks(held) * CHUNK_BYTES
            cores.times_transposed(result, q, keys, rows, rest // 2, adds=start + held > 0)

    def _held(self, part: int) -> int:
        """The part's bytes whose queries are in tensor memory."""
        return min(max(self.config.held_bytes - part * PART_BYTES, 0), PART_BYTES)

    def _shared_queries(self, byte: int, step: Value) -> Value:
        start = self.q.buffer(0) + (byte - self.config.held_bytes) // ROW_BYTES * CHUNK_BYTES
        # The assembler would keep every descriptor in registers, of which a sparse kernel's many
        # warps leave too few. It cannot know that this term is zero.
        return start + (step >> 31) if self.config.sparse else start
