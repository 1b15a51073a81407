"""Loading warps for a quantised cache. Keys go from global memory through registers to a stage.

Two groups of warps take the blocks in turn, so one's loads are in flight while the other
dequantises, and no load waits for a stage. One warp could not overlap the two: the assembler puts
the loads that cross a loop's end on one scoreboard, so to wait for any is to wait for all.

Code times scale is computed in float32 and rounded once, as on Hopper.
"""

from itertools import pairwise
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, const_expr, cute

from cute_core.device.pipeline import Pipeline
from cute_core.device.tma import CHUNK, ROW_BYTES
from cute_core.device.upconvert import upconverted
from cute_core.fast_math import clamp, divide
from cute_core.ptx import (
    Value,
    asm,
    load_global,
    load_shared,
    operands,
    pack_all,
    store_shared,
    unpack,
)

from ...cache_formats import CacheFormat
from ...params import Tile
from ...sizes import FP8
from ..dequantise import e2m1_to_e4m3, key_addresses, scale_of
from .config import CHUNK_BYTES, KEYS, MlaSm100
from .slot_load import SlotLoader

_LANES = 4  # that share a key
_ROUND = 8  # keys in a warp's load


class Piece(NamedTuple):
    """Channels of a key that its lanes take in one load: 32 in bf16, or up to 64 codes."""

    channels: range
    column: int  # its first channel in the stage


class Key(NamedTuple):
    """A lane's share of a key, in registers."""

    words: dict[Piece, tuple[Value, ...]]
    scales: dict[int, Value]  # words, by their first byte among the key's scales


def _stages(config: MlaSm100, cache_format: CacheFormat, rank: int) -> list[list[Piece]]:
    """The pieces of each of a CTA's latent stages, and then of any rotary one."""

    def pieces(first: int, size: int) -> list[Piece]:
        coded = max(min(cache_format.coded - first, size), 0)
        edges = [*range(0, coded, CHUNK), *range(coded, size, CHUNK // 2), size]
        return [Piece(range(first + start, first + stop), start) for start, stop in pairwise(edges)]

    size, rotary = config.part_bytes // 2, config.own(config.rotary)
    stages = [pieces((rank + part) * size, size) for part in range(config.parts)]
    return [*stages, pieces(config.latent + rank * rotary, rotary)] if rotary else stages


def _scale_byte(cache_format: CacheFormat, channel: int) -> int:
    return channel // cache_format.scale_group * (4 if cache_format.scales == "float32" else 1)


def _row_and_quarter() -> tuple[Value, Value]:
    """Eight lanes take two rows that differ in bits 0 and 2, which avoids bank conflicts."""
    lane = cute.arch.lane_idx()
    return (lane >> 3) ^ (lane >> 2 & 1) * 5, lane & (_LANES - 1)


class DequantisingLoader(SlotLoader):
    def _turns_until(self, item: Value) -> Value:
        """0 if a latent item is this warp's group's, else 1.

        Q takes turns too, so a stage is always filled by one group, which sees each of its phases.
        """
        role = self.config.warp_layout.role("latent")
        group = divide(cute.arch.warp_idx() - role.warps.start, len(role.warps) // role.groups)[0]
        return (divide(item, self.config.parts)[0] ^ group) & 1

    @cute.jit
    def stage_queries(self, tile: Tile, item: Value) -> None:
        for part in cutlass.range(self.config.q_items, unroll=1):
            if self._turns_until(item + part) == 0:
                self.stage_query_part(tile, item, part)

    @cute.jit
    def load_blocks(self, tile: Tile, tile_idx: Value, first_step: Value) -> None:
        config = self.config
        blocks = tile.last - tile.first + 1
        end = first_step + blocks
        if const_expr(config.mixes_formats):  # blocks go backwards, so the second cache's are first
            extra = clamp(tile.last + 1 - divide(tile.key_offset, KEYS)[0], 0, blocks)
            self._load_steps(config.extra_format, tile_idx, first_step, first_step + extra)
            first_step += extra
        self._load_steps(config.cache_format, tile_idx, first_step, end)

    @cute.jit
    def _load_steps(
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
        stages = _stages(self.config, cache_format, rank)
        first, count = self.own_rows("latent")
        rows = [first + _row_and_quarter()[0] + i for i in range(0, count, _ROUND)]
        self.key_slots.wait(step)
        slots = [load_shared(self.key_slots.buffer(step) + 4 * row, [Int32])[0] for row in rows]
        self.key_slots.done(step)
        pieces = [piece for stage in stages for piece in stage]
        keys = [self._load_key(cache_format, pieces, slot) for slot in slots]
        parts = self.params.part_descales or ()
        descales = [load_global(x.start, [Float32(1.0)], x.start != 0)[0] for x in parts]
        places = [self._stage(part, tile_idx, step) for part in range(len(stages))]
        for pipeline, item in places:  # all at once: waits between the stores make it spill
            pipeline.acquire(item)
        for stage, (pipeline, item) in zip(stages, places, strict=True):
            for piece in stage:
                for row, key in zip(rows, keys, strict=True):
                    words = _widened(cache_format, key, piece, descales, self.config.dtype)
                    _store(pipeline.buffer(item) + row * ROW_BYTES, piece, words)
            pipeline.publish(item)  # as after `cp.async`, the QK warp has the proxy fence

    def _stage(self, part: int, tile_idx: Value, step: Value) -> tuple[Pipeline, Value]:
        if part == self.config.parts:
            return self.rotary, step
        return self.latent, self.latent_item(tile_idx + 1, step, part)

    def _load_key(self, cache_format: CacheFormat, pieces: list[Piece], slot: Value) -> Key:
        """Start the loads. A key that is skipped gets zeros."""
        addresses = key_addresses(self.params, cache_format, slot)
        quarter, policy = _row_and_quarter()[1], self.key_policy()

        def load(address: Value, offset: int, size: int) -> tuple[Value, ...]:
            count = size // 4
            kind = f"v{count}.b32 {operands(0, count)}" if count > 1 else "b32 $0"
            text = f"ld.global.L2::cache_hint.{kind}, [${count} + {offset}], ${count + 1};"
            return asm(text, address, policy, updates=[Int32(0)] * count, when=slot >= 0)

        def words(channels: range) -> tuple[Value, ...]:
            address, first = addresses[0], channels.start
            if first >= cache_format.coded:
                offset = cache_format.tail_offset + 2 * (first - cache_format.coded)
                return load(address + 16 * quarter, offset, 16)
            if first >= cache_format.latent:
                address, first = addresses[1], first - cache_format.latent
            offset = first * cache_format.code_bytes // cache_format.coded
            size = len(channels) // _LANES * cache_format.code_bytes // cache_format.coded
            return load(address + size * quarter, offset, size)

        scales: dict[int, Value] = {}
        if cache_format.is_packed:
            size = self.config.own(cache_format.scale_bytes)
            first = _scale_byte(cache_format, pieces[0].channels.start)
            start = 0 if cache_format.scales_apart else cache_format.code_bytes
            for byte in range(first, first + size, 16):
                loaded = load(addresses[-1], start + byte, min(size, 16))
                scales |= {byte + 4 * i: word for i, word in enumerate(loaded)}
        return Key({piece: words(piece.channels) for piece in pieces}, scales)


def _widened(
    cache_format: CacheFormat, key: Key, piece: Piece, descales: list[Value], dtype: str
) -> list[Value]:
    """The lane's channels of a piece, in the query's dtype."""
    words, first = key.words[piece], piece.channels.start
    if first >= cache_format.coded:
        if dtype == "bfloat16":
            return list(words)
        return pack_all([x for word in words for x in unpack(word, "bfloat16")], dtype)
    if cache_format.is_packed:
        scale = _scale(cache_format, key, first)
    else:
        scale = descales[first >= cache_format.latent]
    if cache_format.codes == "e2m1":
        words = sum(map(e2m1_to_e4m3, words), ())
    pairs = (unpack(x, "float16") for word in words for x in upconverted(word, FP8, "float16"))
    products = [x for pair in pairs for x in cute.arch.mul_packed_f32x2(pair, (scale, scale))]
    return pack_all(products, dtype)


def _scale(cache_format: CacheFormat, key: Key, channel: int) -> Value:
    """That of the lane's 16 channels, in the piece that starts at `channel`."""
    byte = _scale_byte(cache_format, channel)
    word = key.scales[byte & -4]
    if cache_format.scales == "float32":
        return word.bitcast(Float32)
    place: Value = byte & 3
    if cache_format.scale_group < CHUNK:
        place += divide(_row_and_quarter()[1], cache_format.scale_group * _LANES // CHUNK)[0]
    return scale_of(word >> 8 * place & 0xFF, cache_format.scales)


def _store(row_start: Value, piece: Piece, words: list[Value]) -> None:
    row, quarter = _row_and_quarter()
    chunk, column = divmod(piece.column, CHUNK)
    vectors = len(words) // 4
    for i in range(vectors):
        vector = column // 8 + vectors * quarter + i
        address = row_start + ((vector ^ row) << 4) + chunk * CHUNK_BYTES
        store_shared(address, words[4 * i : 4 * i + 4])
