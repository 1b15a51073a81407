"""The warps that add each step's gradients of queries to their sums in global memory.

In a deterministic call, key blocks add to a block of queries in ascending order.
"""

from cutlass import Int32, cute, range_constexpr

from cute_core.fast_math import minimum
from cute_core.ptx import Value, asm

from ..params import Step, Tile
from ..scratch import DQ_ACCUM_BYTES
from .worker import Worker


class DqReducer(Worker):
    reducer: int

    @cute.jit
    def run(self) -> None:
        number, count = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            step = tile.first_step()
            while step.head < tile.end_head:
                self.add_step(tile, step, count)
                step, count = tile.after(step), count + 1
            number += 1
            tile = self.receive(number)
        cute.arch.cp_async_bulk_wait_group(0)

    @cute.jit
    def add_step(self, tile: Tile, step: Step, count: Value) -> None:
        config, scratch, dq_slices = (
            self.config,
            self.params.scratch,
            self.config.dq_slices(self.reducer),
        )
        query, in_turn = step.block * config.tile_m, scratch.slots > 0
        turn = scratch.turn_at(step.head, tile.slot + step.block, self.reducer)
        if in_turn:
            self.wait_for_turn(turn, self.params.turn(tile, query, config.tile_n))
        for i in range_constexpr(len(dq_slices)):
            item = self.piece_item(count, i, self.reducer)
            self.add_piece(tile, step.head, dq_slices[i][0], query + dq_slices[i][1], item)
        if in_turn:
            cute.arch.cp_async_bulk_wait_group(0)
            asm("fence.proxy.async.global;")
            cute.arch.sync_warp()
            asm("red.release.gpu.global.add.s32 [$0], 1;", turn, when=cute.arch.lane_idx() == 0)

    @cute.jit
    def wait_for_turn(self, address: Value, turn: Value) -> None:
        """Requests that overlap share a count, and must not wait for ever."""
        passed = Int32(0)
        while passed < turn:
            passed = asm("ld.acquire.gpu.global.s32 $0, [$1];", address, returns=[Int32])[0]
        asm("fence.proxy.async.global;")
        cute.arch.sync_warp()

    @cute.jit
    def add_piece(self, tile: Tile, head: Value, chunk: Value, query: Value, item: Value) -> None:
        scratch, rows = self.params.scratch, tile.queries.length - query
        target = scratch.dq_accum_at(head, chunk, tile.row + query)
        size = minimum(rows, self.config.dq_slice_rows) * DQ_ACCUM_BYTES
        self.dq_accum.wait(item)
        if (rows > 0) & (chunk < scratch.chunks):
            with cute.arch.elect_one():
                text = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;"
                asm(text, target, self.dq_accum.buffer(item), size)
                cute.arch.cp_async_bulk_commit_group()
                cute.arch.cp_async_bulk_wait_group(0, read=True)
        self.dq_accum.done(item)
