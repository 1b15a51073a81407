"""Loading warps that are sent slots. Each gathers some of a stage's rows."""

from collections.abc import Callable

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from cute_core.device.gather import Part, gather_parts
from cute_core.device.pipeline import Pipeline
from cute_core.device.rows import Rows
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import WARP_SIZE
from cute_core.ptx import Value, asm, load_global, load_shared

from ...params import Tile
from ..addresses import query_address
from ..key_slots import read_slots, slot_address
from .config import CHUNK_BYTES, KEYS, ROWS, chunks
from .worker import TensorWorker


class SlotLoader(TensorWorker):
    @cute.jit
    def load_latent(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            self.stage_queries(tile, tile_idx, step)
            self.load_blocks(tile, tile_idx, step)
            step += tile.last - tile.first + 1
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    @cute.jit
    def load_blocks(self, tile: Tile, tile_idx: Value, first_step: Value) -> None:
        for step in cutlass.range(first_step, first_step + tile.last - tile.first + 1, unroll=1):
            self._load_latent(tile_idx, step)

    def load_rotary(self) -> None:
        self.for_each_block(self._load_rotary)
        asm("cp.async.wait_all;")

    @cute.jit
    def for_each_block(self, action: cutlass.Constexpr[Callable[[Value], None]]) -> None:
        """The main loop of a warp that needs nothing of a tile but its steps."""
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            for _block in cutlass.range(tile.last - tile.first + 1, unroll=1):
                action(step)
                step += 1
            tile_idx += 1
            tile = self.receive(tile_idx)

    @cute.jit
    def load_queries_and_values(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            blocks = tile.last - tile.first + 1
            if const_expr(self.config.pair_holds_q):
                self._hold_queries(tile, tile_idx, step)
            else:
                self._load_queries(tile, tile_idx)
            if const_expr(self.config.splits_keys):
                for own in cutlass.range(step, step + blocks, unroll=1):
                    self._load_values(own)
            step += blocks
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    def own_rows(self, role: str) -> tuple[Value, int]:
        """The first of this warp's rows of a stage, and how many they are."""
        own = self.config.warp_layout.role(role)
        warps = len(own.warps) // own.groups
        return (cute.arch.warp_idx() & (warps - 1)) * (KEYS // warps), KEYS // warps

    def _query(self, rows: Rows, tile: Tile, first: Value) -> Value:
        row = self.rank() * ROWS + first + cute.arch.lane_idx()
        return query_address(self.params, rows, tile, row)

    def stage_queries(self, tile: Tile, tile_idx: Value, step: Value) -> None:
        item = self.latent_item(tile_idx, step, 0)
        for part in range(self.config.q_items):
            self.stage_query_part(tile, item, part)

    def stage_query_part(self, tile: Tile, first_item: Value, part: Value) -> None:
        size = self.config.part_bytes
        address = self._query(self.params.q_latent, tile, self.own_rows("latent")[0])
        self._copy(
            "latent", self.latent, first_item + part, Part(address, range(size), part * size, 0)
        )

    def _load_queries(self, tile: Tile, tile_idx: Value) -> None:
        """Load the part of Q that stays in shared memory."""
        config = self.config
        first, count = self.own_rows("queries")
        latent, *rotary = (self._query(q, tile, first) for q in self.params.q_parts)
        target = self.q.buffer(0) + first * ROW_BYTES
        rest = config.latent_bytes - config.held_bytes
        parts = [Part(latent, range(rest), config.held_bytes, target)] if rest else []
        target += chunks(rest) * CHUNK_BYTES
        parts += [Part(address, range(config.rotary_bytes), 0, target) for address in rotary]
        self.q.acquire(tile_idx)
        if parts:
            gather_parts(tuple(parts), CHUNK_BYTES, count)
        self.q.publish_copies(tile_idx)

    def _hold_queries(self, tile: Tile, tile_idx: Value, step: Value) -> None:
        """Copy Q to tensor memory. Each half of the lanes gets the channels that one CTA has."""
        config = self.config
        half = cute.arch.warp_idx() >> 1 & 1 if config.splits_channels else 0
        rotary = self._rotary_queries(tile, half) if config.rotary else []
        item = self.latent_item(tile_idx, step, 0) + half
        target = tmem.own_lanes(self.column("queries"))
        self.q.acquire(tile_idx)  # so every earlier item has been ready, and no MMA reads Q
        fence_after_sync()
        tmem.store(target + config.part_bytes // 4, rotary)
        self.latent.wait(item)
        self._hold_part(self.latent.buffer(item), target)
        tmem.finish_stores()
        self.q.publish(tile_idx)

    def _rotary_queries(self, tile: Tile, half: Value) -> list[Value]:
        """They are few enough to wait in registers."""
        size = self.config.own(self.config.rotary_bytes)
        row = self._query(self.params.q_rotary, tile, (cute.arch.warp_idx() & 1) * WARP_SIZE)
        addresses = (row + Int64(half * size + offset) for offset in range(0, size, 16))
        return [x for address in addresses for x in load_global(address, [Int32(0)] * 4, row != 0)]

    @cute.jit
    def _hold_part(self, stage: Value, target: Value) -> None:
        for chunk in cutlass.range(chunks(self.config.part_bytes), unroll=1):
            _hold_chunk(stage + chunk * CHUNK_BYTES, target + chunk * (ROW_BYTES // 4))

    def _first_key(self) -> Value:
        """Of this CTA's keys in a block."""
        return self.rank() * KEYS if self.config.splits_keys else 0

    def _keys(self, part: str, slot: Value, size: int, skipped: Value) -> Part:
        address = slot_address(self.params, part, slot)
        return Part(address, range(size), skipped, 0, policy=self.key_policy())

    def _load_latent(self, tile_idx: Value, step: Value) -> None:
        config = self.config
        first, count = self.own_rows("latent")
        (slot,) = read_slots(self.key_slots, step, [self._first_key() + first], count)
        for part in range(config.parts):
            skipped = (self.rank() if config.splits_channels else part) * config.part_bytes
            keys = self._keys("latent", slot, config.part_bytes, skipped)
            self._copy("latent", self.latent, self.latent_item(tile_idx + 1, step, part), keys)

    def _load_values(self, step: Value) -> None:
        size = self.config.latent_bytes // 2
        first, count = self.own_rows("queries")
        for i, slot in enumerate(read_slots(self.key_slots, step, [first, KEYS + first], count)):
            values = self._keys("latent", slot, size, self.rank() * size)
            self._copy("queries", self.values, 2 * step + i, values)

    def _load_rotary(self, step: Value) -> None:
        size = self.config.own(self.config.rotary_bytes)
        skipped = self.rank() * size if self.config.splits_channels else 0
        firsts = range(0, KEYS, WARP_SIZE)
        slots = read_slots(self.key_slots, step, [self._first_key() + x for x in firsts], WARP_SIZE)
        self.rotary.acquire(step)
        for first, slot in zip(firsts, slots, strict=True):
            target = self.rotary.buffer(step) + first * ROW_BYTES
            keys = self._keys("rotary", slot, size, skipped).replace(target=target)
            gather_parts((keys,), CHUNK_BYTES, WARP_SIZE)
        self.rotary.publish_copies(step)

    def _copy(self, role: str, pipeline: Pipeline, item: Value, part: Part) -> None:
        """Gather this warp's rows of an item. It sets the part's target."""
        first, count = self.own_rows(role)
        pipeline.acquire(item)
        target = pipeline.buffer(item) + first * ROW_BYTES
        gather_parts((part.replace(target=target),), CHUNK_BYTES, count)
        pipeline.publish_copies(item)


def _hold_chunk(chunk: Value, target: Value) -> None:
    row = cute.arch.thread_idx()[0] & (ROWS - 1)
    start = chunk + row * ROW_BYTES
    vectors = (start + ((vector ^ (row & 7)) << 4) for vector in range(ROW_BYTES // 16))
    tmem.store(target, [x for address in vectors for x in load_shared(address, [Int32] * 4)])
