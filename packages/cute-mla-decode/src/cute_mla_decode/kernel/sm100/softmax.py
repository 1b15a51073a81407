"""The softmax warp group. It has time to spare, so it also rescales and stores the output.

S and O are folded: a thread has half of a row, and its *twin* two warps away the other half.
"""

import cutlass
from cutlass import Float32, Int32, cute

from cute_core.attention.softmax import Softmax
from cute_core.device.pipeline import shared_start
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.fast_math import select
from cute_core.ptx import Value, asm, load_shared, pack_all, store_shared

from ...params import Tile
from ..rows import finish_row, score_scale
from .config import EXCHANGE_BYTES, KEYS, ROWS
from .epilogue import COLUMNS_AT_ONCE, Epilogue


class SoftmaxWarps(Epilogue):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            scale = score_scale(self.params, tile)
            softmax = self.empty_softmax(
                Softmax, rows=1, scale=scale, lanes_per_row=self.config.lanes_per_row, packed=True
            )
            reader = self.for_tile(tile_idx)
            block = tile.last
            max_scores = self.initial_max_scores(rows=1)
            last_whole = self.last_whole(tile, scale)
            while block >= tile.first:
                valid = self.valid_keys(
                    step,
                    first=self.fold() * (self.config.tile_n // 2),
                    words=self.config.tile_n // KEYS,
                )
                scores = reader.read_scores(tile, step, block, scale)
                if cutlass.const_expr(self.config.sparse):
                    scores, max_scores = self.mask_topk(
                        scores, valid, softmax, max_scores, last_whole
                    )
                elif block > last_whole:
                    scores = self.masked(scores, tile, block, last_whole)
                (block_max,) = softmax.block_max(scores)
                block_max = cute.arch.fmax(block_max, self.from_twin(block_max, step + tile_idx))
                softmax, shifted, rescale = softmax.update_max_to(scores, [block_max])
                softmax, p = softmax.probabilities(shifted)
                words = pack_all(p.values[0], self.config.mma_dtype)
                self.p.acquire(step)  # so that O holds every earlier block
                self.write_p(words)
                if rescale.needed & (block != tile.last):
                    self.rescale(rescale.factors[0])
                self.p.publish(step)
                block -= 1
                step += 1
            missing = self.missing.receive_flag(tile_idx)
            self.store_max_scores(tile_idx, [self.row_in_tile()], max_scores, missing)
            self.finish(softmax, tile_idx, step, missing)
            tile_idx += 1
            tile = self.receive(tile_idx)
        self.finished.broadcast(0, self.config.ctas)

    def for_tile(self, tile_idx: Value) -> "SoftmaxWarps":
        """This role, with whatever else it needs to read a tile's scores."""
        return self

    def read_scores(self, tile: Tile, step: Value, block: Value, scale: Value) -> ScoreTile:
        columns = self.config.tile_n // 2
        change = self.scorer(tile, [self.row_in_tile()], scale, block)
        self.scores.wait(step)
        fence_after_sync()
        start = tmem.own_lanes(self.scores_at(step))
        if self.config.splits_channels:
            self.send_partial_scores(tmem.load(start + (self.fold() ^ 1) * columns, columns))
            start += self.fold() * columns
        values = tmem.load(start, columns)
        fence_before_sync()
        self.scores.done(step)
        if self.config.splits_channels:
            values = self.add_partial_scores(values)
        return change(self.score_tile(values))

    def score_tile(self, values: tuple[Value, ...]) -> ScoreTile:
        return ScoreTile((values,), self.fold() * len(values), lanes_per_row=1)

    def _partial_scores(self, thread: Value, column: int) -> Value:
        start = shared_start() + self.config.warp_layout.spare + EXCHANGE_BYTES
        return start + 16 * thread + column * (4 * 2 * ROWS)

    def send_partial_scores(self, values: tuple[Value, ...]) -> None:
        """A thread has its fold's channels' part of every score, and its twin wants half of them.

        One buffer is enough, as the twins meet again to swap their maxima.
        """
        for i in range(0, len(values), 4):
            store_shared(self._partial_scores(cute.arch.thread_idx()[0], i), values[i : i + 4])

    def add_partial_scores(self, own: tuple[Value, ...]) -> tuple[Value, ...]:
        self._meet_twin()
        twin = cute.arch.thread_idx()[0] ^ ROWS
        addresses = (self._partial_scores(twin, i) for i in range(0, len(own), 4))
        sent = tuple(x for address in addresses for x in load_shared(address, [Float32] * 4))
        pairs = (slice(i, i + 2) for i in range(0, len(own), 2))
        return tuple(x for at in pairs for x in cute.arch.add_packed_f32x2(own[at], sent[at]))

    def _meet_twin(self) -> None:
        asm(f"bar.sync $0, {ROWS};", 1 + (cute.arch.warp_idx() & 1))

    def score_rows(self) -> list[Value]:
        """The rows of the thread's scores."""
        return [self.row_in_tile()]

    def masked(self, scores: ScoreTile, tile: Tile, block: Value, last_whole: Value) -> ScoreTile:
        tokens = (self.params.heads.divide(tile.row + row)[0] for row in self.score_rows())
        ends = (self.params.mask.last_key(tile.position + x, tile.key_count) + 1 for x in tokens)
        return self.mask_from(scores, [x - block * self.config.tile_n for x in ends], last_whole)

    def from_twin(self, value: Value, turn: Value) -> Value:
        """Swap `value` with the twin. Turns alternate buffers, so one barrier is enough."""
        thread = cute.arch.thread_idx()[0]
        buffer = shared_start() + self.config.warp_layout.spare + (turn & 1) * (EXCHANGE_BYTES // 2)
        store_shared(buffer + 4 * thread, [value])
        self._meet_twin()
        return load_shared(buffer + 4 * (thread ^ ROWS), [Float32])[0]

    def write_p(self, words: list[Value]) -> None:
        first = self.fold() * (len(words) // 4)
        for i in range(len(words) // 4):
            store_shared(self.in_p_buffer(self.row(), first + i), words[4 * i : 4 * i + 4])
        cute.arch.fence_proxy("async.shared", space="cta")

    @cute.jit
    def rescale(self, factor: Value) -> None:
        if cute.arch.vote_any_sync(factor != 1.0):
            fence_after_sync()
            for column in cutlass.range(0, self.config.latent // 2, COLUMNS_AT_ONCE, unroll=1):
                address = tmem.own_lanes(self.column("output")) + column
                tmem.store(address, tmem.load_scaled(address, COLUMNS_AT_ONCE, factor))
            tmem.finish_stores()

    def leads(self) -> Value:
        """Whether this is the one of a row's threads that writes its LSE."""
        return self.fold() == 0

    def from_leader(self, value: Value, turn: Value) -> Value:
        return select(self.fold() == 0, value, self.from_twin(value, turn))

    def normaliser(self, inverse: Value) -> Value:
        """The factor of O, from the inverse of its `row_sum`."""
        return inverse

    def finish(self, softmax: Softmax, tile_idx: Value, step: Value, missing: Value) -> None:
        (own,) = softmax.row_sum
        turn = step + tile_idx
        (inverse,), (lse,) = softmax.replace(row_sum=(own + self.from_twin(own, turn),)).finish()
        tile = self.reread(tile_idx)
        self.tiles.done(tile_idx)
        row, inverse = self.row_in_tile(), self.normaliser(inverse)
        row_output = finish_row(self.params, tile, row, inverse, lse, self.leads(), missing)
        # The leader may have replaced the earlier segments' LSE before the others read it.
        factor = self.from_leader(row_output.factor, turn + 1)
        earlier_factor = self.from_leader(row_output.earlier_factor, turn)
        self.p.acquire(step)
        fence_after_sync()
        self.store(tile, row_output.replace(factor=factor, earlier_factor=earlier_factor))
