"""The warp that finds the CTA's tiles, announces them and loads their keys.

K's ring holds it back, so it asks for a tile a few key blocks before one is due. That is early
enough to hide the tile's loads, and late enough to keep the CTAs balanced. Where another
warp loads the keys, that one says when.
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
from cute_schedulers.tiles import START

from ..params import Tile, any_tile
from .load import Loader


class Schedule(Loader):
    def run(self, warms_up: Value = False) -> None:
        """A warp that `warms_up` skips a stage or two of finding a piece, and announces nothing.

        Their code comes from DRAM, more slowly than it runs. CTAs rehearse from different places,
        and so fetch it side by side.
        """
        if self.config.serves:
            self.serve(Int32(select(warms_up, 1 + (cute.arch.block_idx()[0] & 1), 0)))
        else:
            self.walk()

    def tile(self, work: WorkTile, covered: Value) -> Tile:
        return self.params.tile(work, covered, self.config)

    @cute.jit
    def walk(self) -> None:
        """One flat loop: the assembler takes a nested one off the uniform datapath."""
        number, step, cursor = Int32(0), Int32(0), self.params.scheduler.first()
        tile = self.tile(cursor.tile, cursor.covered).replace(active=cursor.active)
        while tile.active:
            tile, rest = self.send_segment(tile, number)
            step = self.load_keys(tile, step)
            number, tile = number + 1, rest
            if not tile.active:
                cursor = self.params.scheduler.next(cursor)
                tile = self.tile(cursor.tile, cursor.covered).replace(active=cursor.active)
        self.tiles.send(number, tile)

    @cute.jit
    def serve(self, skipped: Value) -> None:
        serving, worker = (
            self.params.scheduler,
            divide(cute.arch.block_idx()[0], self.config.ctas)[0],
        )
        number, step, is_first = Int32(0), Int32(0), Boolean(True)
        # With the very same values, the compiler reads a request once for the piece and its tile.
        line = serving.line.replace(queries=self.params.queries, spans=self.params.keys, fewest=0)
        piece = NO_PIECE
        if skipped < 1:
            line, piece = line.begin(worker, serving.queue.size > 0, self.counter() != 0)
        while piece.active | is_first:
            if skipped < 2:
                piece = line.find(piece)
            piece = line.cut(piece)
            tile = self.piece_tile(line, piece)
            if piece.valid:
                number, step = self.announce(tile, number, step)
            if is_first & (skipped == 0):  # only now, as the first tile is urgent
                clear_tasks(serving.tasks, line, piece, self.rank() == 0)
            self.leave_task(piece, tile)
            is_first = Boolean(False)
        if skipped == 0:
            self.tiles.send(self.take_queue(line, worker, number, step), any_tile(self.config))
            if const_expr(self.config.gathers):
                asm("cp.async.wait_all;")

    @cute.jit
    def take_queue(self, line: MixedLine, worker: Value, number: Value, step: Value) -> Value:
        """Returns how many tiles the CTA has had in all."""
        if self.params.scheduler.queue.size > 0:
            queue = self.params.scheduler.queue.replace(most=line.most)
            cursor = self.take(queue, START, worker, number)
            while cursor.active:
                number, step = self.announce(
                    self.tile(queue.work(cursor), cursor.covered), number, step
                )
                cursor = self.take(queue, cursor, worker, number)
        return number

    def counter(self) -> Value:
        """None for a pair, whose CTAs could not agree on a ticket."""
        return self.params.scheduler.counter if self.config.ctas == 1 else Int64(0)

    def take(self, queue: MixedQueue, cursor: Cursor, worker: Value, number: Value) -> Cursor:
        """The queue's next tile: by the counter, or without one, dealt back and forth."""
        if self.config.schedules_apart:
            self.wait_until_wanted(number)
        counter, workers, turn = self.counter(), self.params.scheduler.line.workers, cursor.round
        dealt = turn * workers + select(turn & 1 == 1, workers - 1 - worker, worker)
        ticket = tickets.draw(counter)
        index = select(counter != 0, tickets.index_of(ticket), dealt)
        cursor = queue.locate(index, cursor.replace(round=turn + 1))
        tickets.leave(counter, ticket, workers, when=~cursor.active)
        return cursor

    @cute.jit
    def wait_until_wanted(self, number: Value) -> None:
        if number > 0:
            self.wanted.wait(number - 1)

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

    def leave_task(self, piece: Piece, tile: Any) -> None:
        """For the combine kernel, if the piece is one of several."""
        first, rest = (slot * self.config.tile_rows for slot in (piece.first_slot, piece.rest_slot))
        where = tile.batch, tile.token, 0, tile.capacity * self.params.pack.value, tile.head
        task = CombineTask(piece.count, piece.index, first, rest, *where)
        if parse(self.config.variant).changes_merging:
            task = task.replace(place=tile.place.moved(tile.position))
        writes = piece.valid & (piece.count > 1) & (cute.arch.lane_idx() == 0) & (self.rank() == 0)
        write_task(self.params.scheduler.tasks, piece.slot, task, writes)
