"""Loading warps for a quantised cache. Keys go from global memory through registers to a stage.

Two groups of warps take the blocks in turn, so one's loads are in flight while the other
dequantises, and no load waits for a stage. One warp could not overlap the two: the assembler puts
the loads that cross a loop's end on one scoreboard, so to wait for any is to wait for all.
"""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.pipeline import Pipeline
from cute_core.device.tma import CHUNK, ROW_BYTES
from cute_core.fast_math import clamp, divide
from cute_core.ptx import Value, load_shared, store_shared

from ...cache_formats import CacheFormat
from ...params import Tile
from .config import CHUNK_BYTES
from .quantised_keys import Piece, load_key, part_descales, quarter, stages_of, widened
from .slot_load import SlotLoader

_ROUND = 8  # keys in a warp's load


def _row() -> Value:
    """Eight lanes take two rows that differ in bits 0 and 2, which avoids bank conflicts."""
    lane = cute.arch.lane_idx()
    return (lane >> 3) ^ (lane >> 2 & 1) * 5


class DequantisingLoader(SlotLoader):
    def _turns_until(self, item: Value) -> Value:
        """0 if a latent item is this warp's group's, else 1.

        Q takes turns too, so a stage is always filled by one group, which sees each of its phases.
        """
        role = self.config.warp_layout.role("latent")
        group = divide(cute.arch.warp_idx() - role.warps.start, len(role.warps) // role.groups)[0]
        return (divide(item, self.config.parts)[0] ^ group) & 1

    @cute.jit
    def stage_queries(self, tile: Tile, tile_idx: Value, step: Value) -> None:
        item = self.latent_item(tile_idx, step, 0)
        for part in cutlass.range(self.config.q_items, unroll=1):
            if self._turns_until(item + part) == 0:
                self.stage_query_part(tile, item, part)

    @cute.jit
    def load_blocks(self, tile: Tile, tile_idx: Value, first_step: Value) -> None:
        config = self.config
        blocks = tile.last - tile.first + 1
        end = first_step + blocks
        if const_expr(config.mixes_formats):  # blocks go backwards, so the second cache's are first
            extra = clamp(tile.last + 1 - divide(tile.key_offset, config.tile_n)[0], 0, blocks)
            self.load_steps(config.extra_format, tile_idx, first_step, first_step + extra)
            first_step += extra
        self.load_steps(config.cache_format, tile_idx, first_step, end)

    @cute.jit
    def load_steps(
        self,
        cache_format: cutlass.Constexpr[CacheFormat],
        tile_idx: Value,
        first: Value,
        end: Value,
    ) -> None:
        first += self._turns_until(self.latent_item(tile_idx + 1, first, 0))
        for step in cutlass.range(first, end, 2, unroll=1):
            # The halves of a packed key may differ in kind, so each CTA of a pair has its own code.
            if self.rank() == 0:
                self._load_block(cache_format, 0, tile_idx, step)
            elif const_expr(self.config.ctas > 1):
                self._load_block(cache_format, 1, tile_idx, step)

    def _load_block(
        self, cache_format: CacheFormat, rank: int, tile_idx: Value, step: Value
    ) -> None:
        stages = stages_of(self.config, cache_format, rank)
        first, count = self.own_rows("latent")
        rows = [first + _row() + i for i in range(0, count, _ROUND)]
        self.key_slots.wait(step)
        slots = [load_shared(self.key_slots.buffer(step) + 4 * row, [Int32])[0] for row in rows]
        self.key_slots.done(step)
        pieces = [piece for stage in stages for piece in stage]
        keys = [load_key(self, cache_format, pieces, slot) for slot in slots]
        descales = part_descales(self.params)
        places = [self._stage(part, tile_idx, step) for part in range(len(stages))]
        for pipeline, item in places:  # all at once: waits between the stores make it spill
            pipeline.acquire(item)
        for stage, (pipeline, item) in zip(stages, places, strict=True):
            for piece in stage:
                for row, key in zip(rows, keys, strict=True):
                    words = widened(cache_format, key, piece, descales, self.config.dtype)
                    _store(pipeline.buffer(item) + row * ROW_BYTES, piece, words)
            pipeline.publish(item)  # as after `cp.async`, the QK warp has the proxy fence

    def _stage(self, part: int, tile_idx: Value, step: Value) -> tuple[Pipeline, Value]:
        if part == self.config.parts:
            return self.rotary, step
        return self.latent, self.latent_item(tile_idx + 1, step, part)


def _store(row_start: Value, piece: Piece, words: list[Value]) -> None:
    row = _row()
    chunk, column = divmod(piece.column, CHUNK)
    vectors = len(words) // 4
    for i in range(vectors):
        vector = column // 8 + vectors * quarter() + i
        address = row_start + ((vector ^ row) << 4) + chunk * CHUNK_BYTES
        store_shared(address, words[4 * i : 4 * i + 4])
