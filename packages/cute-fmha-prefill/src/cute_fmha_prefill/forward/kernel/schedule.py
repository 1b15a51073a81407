"""The warp that finds the CTA's tiles, announces them and loads their keys.

K's pipeline holds it back, so it asks for a tile a few key blocks before one is due. That is early
enough to hide the tile's loads, and late enough to keep the CTAs balanced. Where another warp loads
the keys, that warp signals `next_tile_due`.
"""

from typing import Any

from cutlass import Boolean, Int32, Int64, const_expr, cute

from cute_core.attention.combine.kernel import write_task
from cute_core.attention.combine.params import CombineTask
from cute_core.attention.variants.program import parse
from cute_core.fast_math import clamp, divide, select
from cute_core.ptx import Value, asm
from cute_schedulers import Cursor, Piece, WorkTile, tickets
from cute_schedulers.balanced import NO_PIECE
from cute_schedulers.combine_tasks import clear_tasks
from cute_schedulers.mixed import MixedLine, MixedQueue
from cute_schedulers.tiles import BEFORE_FIRST, START

from ..params import Tile, any_tile
from . import lone_request
from .load import Loader


class Schedule(Loader):
    def run(self, warms_up: Value = False) -> None:
        """With `warms_up`, only warm up the instruction cache, and announce nothing.

        The scheduler's code comes from DRAM more slowly than it runs. A warm-up skips its first
        stage or two, depending on the CTA, so the stages are fetched side by side.
        """
        if self.config.split_kv:
            self.run_split_kv(Int32(select(warms_up, 1 + (cute.arch.block_idx()[0] & 1), 0)))
        else:
            self.run_plain()

    def tile(self, work: WorkTile, covered: Value) -> Tile:
        return self.params.tile(work, covered, self.config)

    def tile_at(self, cursor: Cursor) -> Tile:
        job = self.params.scheduler.order.job(cursor) if self.config.block_sparse else None
        return self.params.tile(cursor.tile, cursor.covered, self.config, job)

    @cute.jit
    def run_plain(self) -> None:
        """The plain kernel's loop. It is flat, as a nested one would leave the uniform datapath."""
        tile_idx = Int32(0)
        step = Int32(0)
        cursor = BEFORE_FIRST
        rest = any_tile(self.config)
        if const_expr(self.config.serves_lone_request):  # noqa: SIM102 (only this test is static)
            if lone_request.is_lone(self.params):
                rest = lone_request.first_tile(self.config, self.params)
                cursor = cursor.replace(round=select(rest.active, START.round, cursor.round))
        running = Boolean(True)
        while running:
            tile = rest
            if not rest.active:
                cursor = self.params.scheduler.step(cursor)
                tile = any_tile(self.config)
                if cursor.active:
                    tile = self.tile_at(cursor)
            running = tile.active
            tile, rest = self.send_segment(tile, tile_idx)
            if running:
                step = self.load_keys(tile, step)
            tile_idx += 1
        if const_expr(self.config.gathers):
            asm("cp.async.wait_all;")
        if const_expr(self.config.follows_decode):
            # The stream's next kernel waits only for this one. The other CTAs free their SMs.
            is_last = cute.arch.block_idx()[0] == cute.arch.grid_dim()[0] - 1
            asm("griddepcontrol.wait;", when=is_last)

    @cute.jit
    def run_split_kv(self, skipped: Value) -> None:
        """The loop of a split-KV kernel: its stream-K range, then the queue.

        A warm-up has `skipped` 1 or 2 stages of the search.
        """
        scheduler = self.params.scheduler
        worker = divide(cute.arch.block_idx()[0], self.config.ctas)[0]
        tile_idx = Int32(0)
        step = Int32(0)
        is_first = Boolean(True)
        # With the very same values, the compiler reads a request once for the piece and its tile.
        line = scheduler.line.replace(queries=self.params.queries, spans=self.params.keys, fewest=0)
        piece = NO_PIECE
        if skipped < 1:
            line, piece = line.begin(worker, scheduler.queue.size > 0, self.counter() != 0)
        while piece.active | is_first:
            if skipped < 2:
                piece = line.find(piece)
            piece = line.cut(piece)
            tile = self.piece_tile(line, piece)
            if piece.valid:
                tile_idx, step = self.announce(tile, tile_idx, step)
            if is_first & (skipped == 0):  # only now, as the first tile is urgent
                self.clear_combine_tasks(line, piece)
            self.write_combine_task(piece, tile)
            is_first = Boolean(False)
        if skipped == 0:
            self.tiles.send(self.run_queue(line, worker, tile_idx, step), any_tile(self.config))
            if const_expr(self.config.gathers):
                asm("cp.async.wait_all;")

    @cute.jit
    def run_queue(self, line: MixedLine, worker: Value, tile_idx: Value, step: Value) -> Value:
        """Work through the queue. Returns how many tiles the CTA has had in all."""
        queue = self.params.scheduler.queue.replace(most=line.most)
        if queue.may_have_tiles():
            cursor = self.next_in_queue(queue, START, worker, tile_idx)
            while cursor.active:
                tile_idx, step = self.announce(
                    self.tile(queue.work(cursor), cursor.covered), tile_idx, step
                )
                cursor = self.next_in_queue(queue, cursor, worker, tile_idx)
        return tile_idx

    def counter(self) -> Value:
        """The queue's counter; null for a CTA pair, whose two CTAs could not agree on a ticket."""
        return self.params.scheduler.counter if self.config.ctas == 1 else Int64(0)

    def next_in_queue(
        self, queue: MixedQueue, cursor: Cursor, worker: Value, tile_idx: Value
    ) -> Cursor:
        """The queue's next tile: by the counter, or without one by a static zigzag schedule."""
        if self.config.schedules_apart:
            self.wait_until_due(tile_idx)
        counter = self.counter()
        workers = self.params.scheduler.line.workers
        round_idx = cursor.round
        static_index = round_idx * workers + select(
            round_idx & 1 == 1, workers - 1 - worker, worker
        )
        ticket = tickets.draw(counter)
        index = select(counter != 0, tickets.index_of(ticket), static_index)
        cursor = queue.locate(index, cursor.replace(round=round_idx + 1))
        tickets.leave(counter, ticket, workers, when=~cursor.active)
        return cursor

    @cute.jit
    def wait_until_due(self, tile_idx: Value) -> None:
        if tile_idx > 0:
            self.next_tile_due.wait(tile_idx - 1)

    def piece_tile(self, line: MixedLine, piece: Piece) -> Tile:
        block, head = line.place(piece)
        tile = self.tile(WorkTile(block, head, piece.request, 0, piece.valid), piece.covered)
        first = clamp(tile.blocks.first, piece.first, piece.stop - 1)
        last = clamp(tile.blocks.last, first, piece.stop - 1)
        return tile.replace(
            blocks=tile.blocks.replace(first=first, last=last),
            slot=select(piece.count > 1, piece.slot * self.config.tile_rows, -1),
            has_sink=piece.index == 0,
            streams=line.rows(piece.queries) * self.params.packs.value == line.pack,
        )

    def clear_combine_tasks(self, line: MixedLine, piece: Piece) -> None:
        clear_tasks(self.params.scheduler.tasks, line, piece, self.rank() == 0)

    def write_combine_task(self, piece: Piece, tile: Any) -> None:
        """Write the piece's combine task, if its tile is split."""
        first, rest = (slot * self.config.tile_rows for slot in (piece.first_slot, piece.rest_slot))
        task = CombineTask(
            piece.count,
            piece.index,
            first,
            rest,
            batch=tile.batch,
            token=tile.token,
            row=0,
            rows=tile.capacity * self.params.pack.value,
            head=tile.head,
        )
        if parse(self.config.variant).changes_merging:
            task = task.replace(place=tile.place.moved(tile.position))
        writes = piece.valid & (piece.count > 1) & (cute.arch.lane_idx() == 0) & (self.rank() == 0)
        write_task(self.params.scheduler.tasks, piece.slot, task, writes)
