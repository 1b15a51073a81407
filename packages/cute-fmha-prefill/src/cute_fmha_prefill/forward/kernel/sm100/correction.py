"""The correction warp group: rescales outputs in tensor memory, and normalises finished ones."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr

from cute_core.attention.sm100.segments import SegmentSum
from cute_core.attention.variants import emit
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.device.tma import CHUNK, ROW_BYTES
from cute_core.fast_math import divide, select
from cute_core.ptx import Value, asm, operands, pack_all, store_global

from ...params import Tile
from .worker import TensorWorker

_COLUMNS_AT_ONCE = 32  # channels in registers at a time; unrolled, the loops over them would spill


class Correction(TensorWorker):
    @cute.jit
    def run(self) -> None:
        config = self.config
        segment_sums = SegmentSum.reserve(self.config.q_tiles, self.config.v_dim)
        tile_idx = Int32(0)
        item = Int32(0)
        chunk = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            # One counter for blocks and Q tiles, and a flag, are all that fits the registers.
            first = (tile.blocks.first + 1) * config.q_tiles
            last = (tile.blocks.last + 1) * config.q_tiles - 1
            has_sum = Boolean(False)
            for position in cutlass.range(last, first - 1, -1, unroll=1):
                block = divide(position, config.q_tiles)[0]
                q_tile = item & (config.q_tiles - 1)
                factor = self.take_factor(item)
                if config.ends_segment(block):
                    segment_sums.of_row(q_tile).flush(self.own_output(item), factor, has_sum)
                    has_sum |= q_tile == config.q_tiles - 1
                    cute.arch.sync_warp()
                elif cute.arch.vote_any_sync(factor != 1.0):
                    segment_sums.of_row(q_tile).rescale(factor, has_sum)
                    self.rescale(item, factor)
                self.output.release(item)
                item += 1
            for own in cutlass.range(config.q_tiles, unroll=1):
                inverse = self.take_factor(item)
                if has_sum:
                    segment_sums.of_row(own).restore(self.own_output(item))
                chunk = self.finish(self.q_tile_of(tile, own), item, inverse, chunk)
                item += 1
            tile_idx += 1
            tile = self.receive(tile_idx)
        self.finished.broadcast(0, config.ctas)

    def take_factor(self, item: Value) -> Value:
        """The row's factor, once the PV that it applies to is complete."""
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
        columns = _COLUMNS_AT_ONCE // 2  # the loop over key blocks keeps registers of its own
        for channel in cutlass.range(0, self.config.v_dim, columns, unroll=1):
            address = self.own_output(item) + channel
            tmem.store(address, tmem.load_scaled(address, columns, factor))
        tmem.finish_stores()
        cute.arch.sync_warp()

    @cute.jit
    def finish(self, tile: Tile, item: Value, factor: Value, chunk: Value) -> Value:
        if const_expr(not self.config.split_kv):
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
        for channel in cutlass.range(0, self.config.v_dim, _COLUMNS_AT_ONCE, unroll=1):
            values = tmem.load_scaled(self.own_output(item) + channel, _COLUMNS_AT_ONCE, factor)
            for i in range_constexpr(0, _COLUMNS_AT_ONCE, 4):
                kept = [select(factor == 0.0, 0.0, value) for value in values[i : i + 4]]
                store_global(start + Int64(4 * channel) + 4 * i, kept, wanted)
        fence_before_sync()
        self.output.done(item)

    @cute.jit
    def stage(self, tile: Tile, item: Value, factor: Value, chunk: Value) -> Value:
        """Pass a finished O to the epilogue, a chunk at a time. Returns the next `chunk`."""
        for channel in cutlass.range(0, self.config.v_dim, _COLUMNS_AT_ONCE, unroll=1):
            values = tmem.load_scaled(self.own_output(item) + channel, _COLUMNS_AT_ONCE, factor)
            within = channel & (CHUNK - 1)
            is_last = channel + _COLUMNS_AT_ONCE == self.config.v_dim
            if is_last:
                fence_before_sync()
                self.output.done(item)
            if within == 0:
                self.staging.acquire(chunk)
            values = self.apply_output_hook(tile, values, channel, factor)
            self.write(values, factor == 0.0, self.staging.buffer(chunk), within)
            if is_last | (within + _COLUMNS_AT_ONCE == CHUNK):
                cute.arch.fence_proxy("async.shared", space="cta")
                self.staging.publish(chunk)
                chunk += 1
        return chunk

    def apply_output_hook(
        self, tile: Tile, values: list[Value], channel: Value, factor: Value
    ) -> list[Value]:
        row = self.place(tile, self.row())
        channels = (channel, range(_COLUMNS_AT_ONCE))
        return emit.output(self.params.variant, tile.place, row, values, channels, factor)

    def write(self, values: list[Value], clear: Value, chunk: Value, channel: Value) -> None:
        """Round the row's values into a swizzled chunk, or `clear` them, as 0 * NaN is NaN."""
        row = self.row()
        words = [select(clear, 0, w) for w in pack_all(values, self.config.out_dtype)]
        for i in range(_COLUMNS_AT_ONCE // 8):
            address = chunk + row * ROW_BYTES + (((channel >> 3) + i) ^ (row & 7)) * 16
            asm(f"st.shared.v4.b32 [$0], {operands(1, 4)};", address, *words[4 * i : 4 * i + 4])
