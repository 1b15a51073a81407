"""The dQ reduce warps: they add each step's dQ to the dQ accumulator in global memory."""

import cutlass
from cutlass import Boolean, Int32, const_expr, cute, range_constexpr

from cute_core.device.tma import CHUNK
from cute_core.fast_math import WARP_SIZE, divide, minimum
from cute_core.ptx import Value, asm, store_global

from ...params import Step, Tile
from ...scratch import DQ_ACCUM_BYTES, MARK_ROWS
from ..semaphore import end_turn, wait_for_turn
from .config import DqSlice
from .row_marks import RowMarks
from .worker import WorkerSm90

_TO_GLOBAL = "global.shared::cta.bulk_group"


class DqReducer(WorkerSm90):
    reducer: int

    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step_idx = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            step = self.params.first_step(tile)
            while step.head < tile.end_head:
                self.add_step(tile, step, step_idx)
                step = self.params.step_after(tile, step)
                step_idx += 1
            tile_idx += 1
            tile = self.receive(tile_idx)
        cute.arch.cp_async_bulk_wait_group(0)

    @cute.jit
    def add_step(self, tile: Tile, step: Step, step_idx: Value) -> None:
        config = self.config
        scratch = self.params.scratch
        dq_slices = self.config.dq_slices(self.reducer)
        query = step.block * config.tile_m
        deterministic = scratch.semaphores > 0
        semaphore = scratch.semaphore_at(step.head, tile.semaphore + step.block, self.reducer)
        if deterministic:
            wait_for_turn(semaphore, self.params.semaphore_value(tile, step, query, config.tile_n))
        own = dq_slices[0]
        row = tile.row + query + own.query
        rows = minimum(tile.queries.length - (query + own.query), own.rows)
        marks = RowMarks.of(scratch, step.head, row, rows, own.chunk)
        is_first = Boolean(False)
        if const_expr(config.can_skip_clearing):
            is_first = self.claim(marks, step.head, row, step_idx)
        for i in range_constexpr(len(dq_slices)):
            item = self.dq_item(step_idx, i, self.reducer)
            self.add_slice(tile, step.head, query, dq_slices[i], item, is_first)
        if is_first:
            marks.publish(marks.bits)
        if deterministic:
            end_turn(semaphore)

    @cute.jit
    def claim(self, marks: RowMarks, head: Value, row: Value, step_idx: Value) -> Value:
        """Whether this warp must store its slice. If not, they are ready to be added to."""
        is_first = Boolean(False)
        is_ready = Boolean(self.params.scratch.is_cleared)
        if ~is_ready:
            is_ready = marks.are_written()
        if ~is_ready:
            # Until its dQ is here, this step may depend on the other reducer, and so on other CTAs.
            self.dq_accum.wait(self.dq_item(step_idx, 0, self.reducer))
            claimed = marks.claim()
            is_first = marks.cover(claimed)
            if ~is_first:
                if cute.arch.vote_any_sync(claimed != 0):
                    self.clear(head, row, claimed)
                    marks.publish(claimed)
                marks.wait()
        return is_first

    @cute.jit
    def clear(self, head: Value, first: Value, claimed: Value) -> None:
        """Zero the `claimed` rows of a slice whose other rows another warp has.

        That is rare: both must claim at the same time. Rows that bad offsets give to two requests
        come here too.
        """
        scratch = self.params.scratch
        (part,) = self.config.dq_slices(self.reducer)
        lane_bytes = cute.arch.lane_idx() * (DQ_ACCUM_BYTES // WARP_SIZE)
        for row in cutlass.range(first, first + part.rows, unroll=1):
            lane, bit = divide(row - (first & -MARK_ROWS), MARK_ROWS)
            is_own = cute.arch.shuffle_sync(claimed, lane) >> bit & 1 != 0
            target = scratch.dq_accum_at(head, part.chunk, row) + lane_bytes
            store_global(target, [Int32(0)] * 2, is_own & (part.chunk < scratch.chunks))

    @cute.jit
    def add_slice(
        self, tile: Tile, head: Value, query: Value, part: DqSlice, item: Value, is_first: Value
    ) -> None:
        scratch = self.params.scratch
        chunk = divide(self.first_channel, CHUNK)[0] + part.chunk
        rows = tile.queries.length - (query + part.query)
        target = scratch.dq_accum_at(head, chunk, tile.row + query + part.query)
        size = minimum(rows, part.rows) * DQ_ACCUM_BYTES
        self.dq_accum.wait(item)
        # For the compute warps' stores: they would wait 200 cycles for a fence of their own.
        cute.arch.fence_proxy("async.shared", space="cta")
        if (rows > 0) & (chunk < scratch.chunks):
            with cute.arch.elect_one():
                operands = target, self.dq_accum.buffer(item), size
                if is_first:
                    asm(f"cp.async.bulk.{_TO_GLOBAL} [$0], [$1], $2;", *operands)
                else:
                    asm(f"cp.reduce.async.bulk.{_TO_GLOBAL}.add.f32 [$0], [$1], $2;", *operands)
                cute.arch.cp_async_bulk_commit_group()
                cute.arch.cp_async_bulk_wait_group(0, read=True)
        self.dq_accum.done(item)
