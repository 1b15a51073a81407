"""The correction warp group: rescales outputs in tensor memory, and normalises finished ones."""

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute, range_constexpr

from cute_core.fast_math import divide, select
from cute_core.ptx import Value, asm, operands, pack_all, store_global
from cute_core.sm100 import tmem
from cute_core.sm100.subtotal import Subtotal
from cute_core.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.tma import CHUNK, ROW_BYTES
from cute_core.variants import emit

from ..params import Tile
from .worker import TensorWorker

_PIECE = 32  # channels in registers at a time; unrolled, the loops over them would spill


class Correction(TensorWorker):
    @cute.jit
    def run(self) -> None:
        spec, subtotals = self.spec, Subtotal.reserve(self.spec.slabs, self.spec.v_dim)
        number, item, chunk = Int32(0), Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            first, last = tile.blocks.first, tile.blocks.last
            for earlier in cutlass.range((last - first) * spec.slabs, unroll=1):
                block, slab = last - divide(earlier, spec.slabs)[0], item & (spec.slabs - 1)
                factor = self.take_factor(item)
                if spec.ends_segment(block):
                    exists = spec.has_subtotal(block, last)
                    subtotals.of_row(slab).take(self.own_output(item), factor, exists)
                    cute.arch.sync_warp()
                elif cute.arch.vote_any_sync(factor != 1.0):
                    subtotals.of_row(slab).rescale(factor, spec.has_subtotal(block, last))
                    self.rescale(item, factor)
                self.output.release(item)
                item += 1
            for own in cutlass.range(spec.slabs, unroll=1):
                inverse = self.take_factor(item)
                if spec.has_subtotal(first, last):
                    subtotals.of_row(own).give_back(self.own_output(item))
                chunk = self.finish(self.slab_of(tile, own), item, inverse, chunk)
                item += 1
            number += 1
            tile = self.receive(number)
        self.finished.broadcast(0, spec.ctas)

    def take_factor(self, item: Value) -> Value:
        """The row's factor, once the output that it applies to is complete."""
        self.factors.wait(item)
        address = self.factors.buffer(item) + 4 * self.row()
        (factor,) = asm("ld.shared.b32 $0, [$1];", address, returns=[Float32])
        self.output.wait(item)
        fence_after_sync()
        return factor

    def own_output(self, item: Value) -> Value:
        return tmem.own_lanes(self.output_at(item & (self.spec.slabs - 1)))

    @cute.jit
    def rescale(self, item: Value, factor: Value) -> None:
        for channel in cutlass.range(0, self.spec.v_dim, _PIECE, unroll=1):
            address = self.own_output(item) + channel
            tmem.store(address, tmem.load_scaled(address, _PIECE, factor))
        tmem.finish_stores()
        cute.arch.sync_warp()

    @cute.jit
    def finish(self, tile: Tile, item: Value, factor: Value, chunk: Value) -> Value:
        if const_expr(not self.spec.serves):
            return self.stage(tile, item, factor, chunk)
        if tile.slot >= 0:
            self.write_partial(tile, item, factor)
        else:
            chunk = self.stage(tile, item, factor, chunk)
        return chunk

    @cute.jit
    def write_partial(self, tile: Tile, item: Value, factor: Value) -> None:
        start = self.params.scheduler.partial.out.address(0, tile.slot + self.row(), 0)
        wanted = self.row() < tile.room * self.params.pack.value
        for channel in cutlass.range(0, self.spec.v_dim, _PIECE, unroll=1):
            values = tmem.load_scaled(self.own_output(item) + channel, _PIECE, factor)
            for i in range_constexpr(0, _PIECE, 4):
                kept = [select(factor == 0.0, 0.0, value) for value in values[i : i + 4]]
                store_global(start + Int64(4 * channel) + 4 * i, kept, wanted)
        fence_before_sync()
        self.output.done(item)

    @cute.jit
    def stage(self, tile: Tile, item: Value, factor: Value, chunk: Value) -> Value:
        """Pass a finished output to the epilogue in chunks; returns the next chunk's number."""
        for channel in cutlass.range(0, self.spec.v_dim, _PIECE, unroll=1):
            values = tmem.load_scaled(self.own_output(item) + channel, _PIECE, factor)
            within, is_last = channel & (CHUNK - 1), channel + _PIECE == self.spec.v_dim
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
            [select(clear, 0, w) for w in pack_all(values, self.spec.out_dtype)],
        )
        for i in range(_PIECE // 8):
            address = chunk + row * ROW_BYTES + (((channel >> 3) + i) ^ (row & 7)) * 16
            asm(f"st.shared.v4.b32 [$0], {operands(1, 4)};", address, *words[4 * i : 4 * i + 4])
