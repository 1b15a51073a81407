"""The output for few rows, and for FP8: two warp groups, with half of the latent channels each.

They multiply the transposes, values by weights. That puts the query rows on the N axis, which can
be as short as they are, and makes the values the left operand, which for FP8 has to be transposed
in registers. Each block's product is then added to the output by ordinary additions: the tensor
cores' own truncate, and for FP8 keep only about 14 bits.
"""

import operator
from collections.abc import Iterator
from itertools import islice

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core.device.sm90 import transposed, wgmma
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import select
from cute_core.ptx import Value, load_shared, pack_all, pin, store_global

from ...params import Tile
from ...sizes import LATENT
from .config import CHUNK_BYTES, KEYS
from .worker import GroupWorker

Registers = tuple[Value, ...]

_CHANNELS = LATENT // 2
_FRESH_REGISTERS = 32  # for the products in flight
_PRODUCT_ROWS = 32  # with more in one product, the assembler spills


class PvSwapAB(GroupWorker):
    group: int

    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        parts, size = _CHANNELS // transposed.CHANNELS, self.config.tile_m // 2
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            out = tuple([(Float32(0.0),) * size for i in range(parts)])
            end = step + tile.last - tile.first + 1
            for own in cutlass.range(step, end, unroll=1):
                self.weights.wait(own)
                if self.any_factor(own):
                    out = self.rescaled(out, own)
                out = self.add_block(out, self.item(number, own))
            self.totals.wait(number)
            if tile.slot >= 0:
                self.store(tile, out, number, "float32")
            else:
                self.store(tile, out, number, self.config.out_dtype)
            self.totals.done(number)
            number, step = number + 1, end
            tile = self.receive(number)

    def any_factor(self, step: Value) -> Value:
        row = 2 * cute.arch.lane_idx() & (self.config.tile_m - 1)
        even, odd = load_shared(self.weights.buffer(step) + 4 * row, [Float32] * 2)
        return cute.arch.vote_any_sync((even != 1.0) | (odd != 1.0))

    def rescaled(self, out: tuple[Registers, ...], step: Value) -> tuple[Registers, ...]:
        factors = [self.factor(step, row) for row in transposed.rows(self.config.tile_m)]
        return tuple(
            tuple(value * factors[transposed.row_of(i)] for i, value in enumerate(part))
            for part in out
        )

    def add_block(self, out: tuple[Registers, ...], item: Value) -> tuple[Registers, ...]:
        old, products = sum(out, ()), self.start_products(item)
        sums: list[Value] = []
        at_once = _FRESH_REGISTERS // min(len(out[0]), _PRODUCT_ROWS // 2)
        while len(sums) < len(old):
            fresh = wgmma.wait(sum(islice(products, at_once), ()))
            if len(sums) + len(fresh) == len(old):
                self.keys.done(item)
            sums += pin(tuple(map(operator.add, old[len(sums) :], fresh)))
        return tuple(tuple(sums[i : i + len(out[0])]) for i in range(0, len(sums), len(out[0])))

    def start_products(self, item: Value) -> Iterator[Registers]:
        config, rows = self.config, min(self.config.tile_m, _PRODUCT_ROWS)
        values = self.keys.buffer(item) + self.group * (config.latent_bytes // 2)
        for part in range(_CHANNELS // transposed.CHANNELS):
            if not config.fp8:
                chunk = values + part * CHUNK_BYTES
                yield wgmma.transposed_product(
                    chunk, KEYS, self.weights_at(item), rows, config.dtype
                )
                continue
            chunk = values + part // 2 * CHUNK_BYTES
            held = transposed.fp8_operand(chunk, part % 2, self.warp(), KEYS)
            for row in range(0, config.tile_m, rows):
                weights = self.weights_at(item) + row * ROW_BYTES
                yield wgmma.times_transposed(
                    weights, 0, weights, rows, KEYS // 2, config.dtype, held
                )

    def store(self, tile: Tile, out: tuple[Registers, ...], number: Value, dtype: str) -> None:
        size, fp8 = 4 if dtype == "float32" else 2, self.config.fp8
        channel = self.group * _CHANNELS + transposed.first_channel(self.warp(), fp8)
        for index, row in enumerate(transposed.rows(self.config.tile_m)):
            total = self.read_total(number, row)
            factor, address = total.factor, total.address
            start = address + Int64(channel * size)
            for i, part in enumerate(out):
                pair = transposed.channel_pair(part, index, fp8)
                words = [select(factor == 0.0, 0.0, value * factor) for value in pair]
                if dtype != "float32":
                    channels = channel + i * transposed.CHANNELS, (0, 1)
                    words = pack_all(self.hooked(tile, row, words, channels, factor), dtype)
                store_global(start + i * transposed.CHANNELS * size, words, address != 0)
