"""Swap-AB PV, for few rows and for FP8 values: two warp groups, with half of the channels each.

They compute `O.T += V.T @ P.T`. That puts the query rows on the N axis, which can be as short as
they are, and makes V the A operand, which for FP8 can be transposed in registers. Each block's
result is then added to O by ordinary additions: the tensor cores' own truncate, and for FP8 keep
only about 14 bits. `pv_upconverting` is the exception.
"""

import operator
from collections.abc import Iterator
from itertools import islice

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core.attention.invariant.fold import add_earlier
from cute_core.attention.lse import rounded_product
from cute_core.device.sm90 import transposed, wgmma
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import select
from cute_core.ptx import Value, load_global, load_shared, pack_all, pin, store_global

from ...params import Tile
from .config import CHUNK_BYTES, KEYS
from .upconvert import value_operand
from .worker import GroupWorker

Registers = tuple[Value, ...]
Parts = tuple[Registers, ...]  # accumulators; each has two of a thread's channels

_FRESH_REGISTERS = 32  # for the MMAs in flight
_MMA_ROWS = 32  # with more in one MMA, the assembler spills


class PvSwapAB(GroupWorker):
    group: int

    @property
    def channels(self) -> int:
        return self.config.latent // 2

    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        parts = self.channels // transposed.CHANNELS
        size = self.config.tile_m // 2
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            self.prepare_queries(tile_idx)
            out = tuple([(Float32(0.0),) * size for i in range(parts)])
            end = step + tile.last - tile.first + 1
            out = self.add_blocks(out, tile_idx, step, end)
            self.row_outputs.wait(tile_idx)
            self.store_tile(tile, out, tile_idx)
            self.row_outputs.done(tile_idx)
            tile_idx += 1
            step = end
            tile = self.receive(tile_idx)

    def prepare_queries(self, tile_idx: Value) -> None:
        """Nothing, unless these groups convert Q."""

    @cute.jit
    def add_blocks(self, out: Parts, tile_idx: Value, first: Value, end: Value) -> Parts:
        for step in cutlass.range(first, end, unroll=1):
            out = self.take_step(out, tile_idx, step)
        return out

    @cute.jit
    def take_step(self, out: Parts, tile_idx: Value, step: Value) -> Parts:
        self.p.wait(step)
        if self.any_factor(step):
            out = self.rescaled(out, step)
        return self.add_block(out, self.item(tile_idx, step))

    def any_factor(self, step: Value) -> Value:
        row = 2 * cute.arch.lane_idx() & (self.config.tile_m - 1)
        even, odd = load_shared(self.p.buffer(step) + 4 * row, [Float32] * 2)
        return cute.arch.vote_any_sync((even != 1.0) | (odd != 1.0))

    def rescaled(self, out: Parts, step: Value) -> Parts:
        factors = [self.factor(step, row) for row in transposed.rows(self.config.tile_m)]
        times = rounded_product if self.config.invariant else operator.mul
        return tuple(
            tuple(times(value, factors[transposed.row_of(i)]) for i, value in enumerate(part))
            for part in out
        )

    def add_block(self, out: Parts, item: Value) -> Parts:
        old = sum(out, ())
        mmas = self.issue_mmas(item)
        sums: list[Value] = []
        at_once = _FRESH_REGISTERS // min(len(out[0]), _MMA_ROWS // 2)
        while len(sums) < len(old):
            fresh = wgmma.wait(sum(islice(mmas, at_once), ()))
            if len(sums) + len(fresh) == len(old):
                self.keys.done(item)
            sums += pin(tuple(map(operator.add, old[len(sums) :], fresh)))
        return tuple(tuple(sums[i : i + len(out[0])]) for i in range(0, len(sums), len(out[0])))

    def values_at(self, item: Value) -> Value:
        return self.keys.buffer(item) + self.group * (self.config.latent_bytes // 2)

    def upconverted_values(self, item: Value, part: int) -> Registers:
        return value_operand(self.values_at(item) + part // 2 * CHUNK_BYTES, part % 2, self.warp())

    def issue_mmas(self, item: Value) -> Iterator[Registers]:
        config = self.config
        rows = min(self.config.tile_m, _MMA_ROWS)
        values = self.values_at(item)
        for part in range(self.channels // transposed.CHANNELS):
            if config.upconverts:
                p, held = self.p_at(item), self.upconverted_values(item, part)
                yield wgmma.mma_nt(p, 0, p, rows, KEYS, "float16", held)
                continue
            if not config.fp8:
                chunk = values + part * CHUNK_BYTES
                yield wgmma.mma_ss_tt(chunk, KEYS, self.p_at(item), rows, config.dtype)
                continue
            chunk = values + part // 2 * CHUNK_BYTES
            held = transposed.fp8_operand(chunk, part % 2, self.warp(), KEYS)
            for row in range(0, config.tile_m, rows):
                p = self.p_at(item) + row * ROW_BYTES
                yield wgmma.mma_nt(p, 0, p, rows, KEYS // 2, config.dtype, held)

    def with_earlier(
        self, pair: list[Value], tile: Tile, row: Value, channel: Value, factor: Value
    ) -> list[Value]:
        """Two channels, folded into the tile's earlier segments."""
        start = self.params.partial.out.address(tile.earlier, row, 0) + Int64(4 * channel)
        earlier = load_global(start, [Float32(0.0)] * 2, factor != 0.0)
        return [add_earlier(own, old, factor) for own, old in zip(pair, earlier, strict=True)]

    @cute.jit
    def store_tile(self, tile: Tile, out: Parts, tile_idx: Value) -> None:
        if tile.slot >= 0:
            self.store(tile, out, tile_idx, "float32")
        else:
            self.store(tile, out, tile_idx, self.config.out_dtype)

    def store(self, tile: Tile, out: Parts, tile_idx: Value, dtype: str) -> None:
        size = 4 if dtype == "float32" else 2
        fp8 = self.config.key_element_bytes == 1
        channel = self.group * self.channels + transposed.first_channel(self.warp(), fp8)
        for index, row in enumerate(transposed.rows(self.config.tile_m)):
            row_output = self.read_row_output(tile_idx, row)
            factor = row_output.factor
            address = row_output.address
            start = address + Int64(channel * size)
            for i, part in enumerate(out):
                pair = transposed.channel_pair(part, index, fp8)
                words = [select(factor == 0.0, 0.0, value * factor) for value in pair]
                if self.config.invariant:
                    at = channel + i * transposed.CHANNELS
                    words = self.with_earlier(words, tile, row, at, row_output.earlier_factor)
                if dtype != "float32":
                    channels = channel + i * transposed.CHANNELS, (0, 1)
                    words = self.apply_output_hook(tile, row, words, channels, row_output.factor)
                    words = pack_all(words, dtype)
                store_global(start + i * transposed.CHANNELS * size, words, address != 0)
