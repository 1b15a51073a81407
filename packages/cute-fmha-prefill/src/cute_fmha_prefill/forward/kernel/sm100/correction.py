"""The correction warp group: rescales outputs in tensor memory, and normalises finished ones."""

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute, range_constexpr

from cute_core.attention.sm100.segments import SegmentSum
from cute_core.attention.variants import emit
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.device.tma import CHUNK, ROW_BYTES
from cute_core.fast_math import divide, select
from cute_core.ptx import Value, asm, operands, pack_all, store_global

from ...params import Tile
from .worker import TensorWorker

_PIECE = 32  # channels in registers at a time; unrolled, the loops over them would spill


class Correction(TensorWorker):
    @cute.jit
    def run(self) -> None:
        config, subtotals = self.config, SegmentSum.reserve(self.config.q_tiles, self.config.v_dim)
        number, item, chunk = Int32(0), Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            first, last = tile.blocks.first, tile.blocks.last
            for earlier in cutlass.range((last - first) * config.q_tiles, unroll=1):
                block, q_tile = (
                    last - divide(earlier, config.q_tiles)[0],
                    item & (config.q_tiles - 1),
                )
                factor = self.take_factor(item)
                if config.ends_segment(block):
                    exists = config.has_segment_sum(block, last)
                    subtotals.of_row(q_tile).take(self.own_output(item), factor, exists)
                    cute.arch.sync_warp()
                elif cute.arch.vote_any_sync(factor != 1.0):
                    subtotals.of_row(q_tile).rescale(factor, config.has_segment_sum(block, last))
                    self.rescale(item, factor)
                self.output.release(item)
                item += 1
            for own in cutlass.range(config.q_tiles, unroll=1):
                inverse = self.take_factor(item)
                if config.has_segment_sum(first, last):
                    subtotals.of_row(own).give_back(self.own_output(item))
                chunk = self.finish(self.q_tile_of(tile, own), item, inverse, chunk)
                item += 1
            number += 1
            tile = self.receive(number)
        self.finished.broadcast(0, config.ctas)

    def take_factor(self, item: Value) -> Value:
        """The row's factor, once the output that it applies to is complete."""
        self.factors.wait(item)
        address = self.factors.buffer(item) + 4 * self.row()
        (factor,) = asm("ld.shared.b32 $0, [$1];", address, returns=[Float32])
        self.output.wait(item)
        fence_after_sync()
        return factor

    def own_output(self, item: Value) -> Value:
        return tmem.own_lanes(self.output_at(item & (self.config.q_tiles - 1)))

    @cute.jit
    def rescale(self, item: Value, factor: Value) -> None:
        for channel in cutlass.range(0, self.config.v_dim, _PIECE, unroll=1):
            address = self.own_output(item) + channel
            tmem.store(address, tmem.load_scaled(address, _PIECE, factor))
        tmem.finish_stores()
        cute.arch.sync_warp()

    @cute.jit
    def finish(self, tile: Tile, item: Value, factor: Value, chunk: Value) -> Value:
        if const_expr(not self.config.serves):
            return self.stage(tile, item, factor, chunk)
        if tile.slot >= 0:
            self.write_partial(tile, item, factor)
        else:
            chunk = self.stage(tile, item, factor, chunk)
        return chunk

    @cute.jit
    def write_partial(self, tile: Tile, item: Value, factor: Value) -> None:
        start = self.params.scheduler.partial.out.address(0, tile.slot + self.row(), 0)
        wanted = self.row() < tile.capacity * self.params.pack.value
        for channel in cutlass.range(0, self.config.v_dim, _PIECE, unroll=1):
            values = tmem.load_scaled(self.own_output(item) + channel, _PIECE, factor)
            for i in range_constexpr(0, _PIECE, 4):
                kept = [select(factor == 0.0, 0.0, value) for value in values[i : i + 4]]
                store_global(start + Int64(4 * channel) + 4 * i, kept, wanted)
        fence_before_sync()
        self.output.done(item)

    @cute.jit
    def stage(self, tile: Tile, item: Value, factor: Value, chunk: Value) -> Value:
        """Pass a finished output to the epilogue in chunks; returns the next chunk's number."""
        for channel in cutlass.range(0, self.config.v_dim, _PIECE, unroll=1):
            values = tmem.load_scaled(self.own_output(item) + channel, _PIECE, factor)
            within, is_last = channel & (CHUNK - 1), channel + _PIECE == self.config.v_dim
            if is_last:
                fence_before_sync()
                self.output.done(item)
            if within == 0:
                self.staging.acquire(chunk)
            values = self.hooked(tile, values, channel, factor)
            self.write(values, factor == 0.0, self.staging.buffer(chunk), within)
            if is_last | (within + _PIECE == CHUNK):
                cute.arch.fence_proxy("async.shared", space="cta")
                self.staging.publish(chunk)
                chunk += 1
        return chunk

    def hooked(self, tile: Tile, values: list[Value], channel: Value, factor: Value) -> list[Value]:
        row, channels = self.place(tile, self.row()), (channel, range(_PIECE))
        return emit.output(self.params.variant, tile.place, row, values, channels, factor)

    def write(self, values: list[Value], clear: Value, chunk: Value, channel: Value) -> None:
        """Round the row's values into a swizzled chunk. Times zero, NaN would have stayed NaN."""
        row, words = (
            self.row(),
            [select(clear, 0, w) for w in pack_all(values, self.config.out_dtype)],
        )
        for i in range(_PIECE // 8):
            address = chunk + row * ROW_BYTES + (((channel >> 3) + i) ^ (row & 7)) * 16
            asm(f"st.shared.v4.b32 [$0], {operands(1, 4)};", address, *words[4 * i : 4 * i + 4])
