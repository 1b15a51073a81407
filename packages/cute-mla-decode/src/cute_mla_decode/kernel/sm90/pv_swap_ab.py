"""Swap-AB PV, for few rows and for FP8 values: two warp groups, with half of the channels each.

They compute `O.T += V.T @ P.T`. That puts the query rows on the N axis, which can be as short as
they are, and makes V the A operand, which for FP8 can be transposed in registers. Each block's
result is then added to O by ordinary additions: the tensor cores' own truncate, and for FP8 keep
only about 14 bits. Only 64 rows over upconverted values leave no registers for that.
"""

import operator
from collections.abc import Iterator
from itertools import islice

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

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
            out = tuple([(Float32(0.0),) * size for i in range(parts)])
            end = step + tile.last - tile.first + 1
            for own in cutlass.range(step, end, unroll=1):
                self.p.wait(own)
                if self.any_factor(own):
                    out = self.rescaled(out, own)
                out = self.add_block(out, self.item(tile_idx, own))
            self.row_outputs.wait(tile_idx)
            if const_expr(self.config.segment_blocks):  # noqa: SIM102 (the DSL needs both)
                if tile.earlier >= 0:
                    out = self.joined(out, tile, tile_idx)
            if tile.slot >= 0:
                self.store(tile, out, tile_idx, "float32")
            else:
                self.store(tile, out, tile_idx, self.config.out_dtype)
            self.row_outputs.done(tile_idx)
            tile_idx += 1
            step = end
            tile = self.receive(tile_idx)

    def any_factor(self, step: Value) -> Value:
        row = 2 * cute.arch.lane_idx() & (self.config.tile_m - 1)
        even, odd = load_shared(self.p.buffer(step) + 4 * row, [Float32] * 2)
        return cute.arch.vote_any_sync((even != 1.0) | (odd != 1.0))

    def rescaled(self, out: tuple[Registers, ...], step: Value) -> tuple[Registers, ...]:
        factors = [self.factor(step, row) for row in transposed.rows(self.config.tile_m)]
        times = rounded_product if self.config.invariant else operator.mul
        return tuple(
            tuple(times(value, factors[transposed.row_of(i)]) for i, value in enumerate(part))
            for part in out
        )

    def add_block(self, out: tuple[Registers, ...], item: Value) -> tuple[Registers, ...]:
        if self.config.upconverts and self.config.tile_m > _MMA_ROWS:
            return self.accumulate(out, item)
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

    def accumulate(self, out: tuple[Registers, ...], item: Value) -> tuple[Registers, ...]:
        """`add_block` in the tensor cores, as no register is left for a fresh sum."""
        sums = []
        for part, total in enumerate(out):
            held = self.upconverted_values(item, part)
            total = wgmma.mma_rs_nt(
                pin(total), held, self.p_at(item), self.config.tile_m, "float16"
            )
            sums.append(wgmma.wait(total))
        self.keys.done(item)
        return tuple(sums)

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

    def joined(
        self, out: tuple[Registers, ...], tile: Tile, tile_idx: Value
    ) -> tuple[Registers, ...]:
        """O over FP8 values, normalised and added to the tile's earlier segments."""
        assert self.config.key_element_bytes == 1, "a thread must hold adjacent channels"
        first = self.group * self.channels + transposed.first_channel(self.warp(), fp8=True)
        parts = [list(part) for part in out]
        for index, row in enumerate(transposed.rows(self.config.tile_m)):
            own = self.read_row_output(tile_idx, row)
            low, high = (i for i in range(len(out[0])) if transposed.row_of(i) == index)
            for i, part in enumerate(parts):
                pair = [select(own.factor == 0.0, 0.0, part[x] * own.factor) for x in (low, high)]
                channel = first + i * transposed.CHANNELS
                pair = self.with_earlier(pair, tile, row, channel, own.earlier_factor)
                part[low], part[high] = pin(pair)
        return tuple(map(tuple, parts))

    def store(self, tile: Tile, out: tuple[Registers, ...], tile_idx: Value, dtype: str) -> None:
        size = 4 if dtype == "float32" else 2
        fp8 = self.config.key_element_bytes == 1
        channel = self.group * self.channels + transposed.first_channel(self.warp(), fp8)
        for index, row in enumerate(transposed.rows(self.config.tile_m)):
            row_output = self.read_row_output(tile_idx, row)
            factor = row_output.factor
            if self.config.segment_blocks:  # `joined` has applied it
                factor = select(tile.earlier >= 0, 1.0, factor)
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
