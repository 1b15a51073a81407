"""The softmax warp group of a kernel that `swaps_qk`, where a lane of tensor memory has a key.

A warp has 32 keys of all 64 rows. Lane `q` of a quad has 4 of those keys, in rows `2 * q` and the
next of every eight. The warps meet once a block, to agree that no row's maximum moves.

P is transposed as it is written, so PV and O are as in the other kernels.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import cast

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_core.attention.softmax import Rescale, Shifted, Softmax
from cute_core.device.pipeline import shared_start
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100.tcgen05 import LANES, fence_after_sync, fence_before_sync
from cute_core.device.tma import CHUNK, ROW_BYTES
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, asm, load_shared, pack_all, store_shared

from ...params import Tile
from ...sparse_params import SparseParams
from ..rows import RowOutput, score_scale
from . import fragments
from .config import EXCHANGE_BYTES, REDUCTION_BYTES, ROWS
from .fragments import HALF, QUADS, quad
from .quantised_keys import quarter
from .softmax import SoftmaxWarps

_OWN_ROWS = ROWS // 4
_WARPS = LANES // WARP_SIZE
_MEETING, _VOTE = 3, 4  # named barriers; the twins have 1 and 2

Combine = Callable[[Value, Value], Value]


def _over_quads(values: Sequence[Value], combine: Combine) -> Sequence[Value]:
    """Reduce the thread's rows over the warp. A lane is left with row `2 * lane` and the next."""
    for distance in (16, 8, 4):
        is_upper, half = cute.arch.lane_idx() & distance != 0, len(values) // 2
        values = [
            combine(
                select(is_upper, high, low),
                cute.arch.shuffle_sync_bfly(select(is_upper, low, high), distance),
            )
            for low, high in zip(values[:half], values[half:], strict=True)
        ]
    return values


def _share(buffer: Value, values: Sequence[Value], combine: Combine) -> None:
    """Leave each warp's result for each row in `buffer`, and wait for all."""
    store_shared(buffer + 8 * cute.arch.thread_idx()[0], _over_quads(values, combine))
    asm(f"bar.sync {_MEETING}, {LANES};")


def _of_output_row(values: Sequence[Value]) -> Value:
    """From values that all quads agree on, that of the row of O in this thread's lane."""
    lane, half = cute.arch.lane_idx(), len(values) // 2
    for is_upper in (cute.arch.warp_idx() & 1, lane & 16, lane & 8, lane & 4):
        pairs = zip(values[:half], values[half:], strict=True)
        values, half = [select(is_upper != 0, high, low) for low, high in pairs], half // 2
    return cute.arch.shuffle_sync(values[0], lane & 24 | (lane & 1) << 2 | lane >> 1 & 3)


class _GroupSoftmax(Softmax):
    """All four warps share each row."""

    buffer: Value = None

    @cute.jit
    def update_max_to(
        self, scores: ScoreTile, block_max: list[Value]
    ) -> tuple[Softmax, Shifted, Rescale]:
        """The one factor is for the thread's row of O. One for each row of S would spill."""
        softmax: Softmax = self
        factor = Float32(1.0)
        needed = self._any_in_row(self._risen(block_max))
        if needed:
            softmax, factors = softmax._moved(block_max)
            factor = _of_output_row(factors)
        return softmax, softmax._shift(scores), Rescale(needed, (factor,))

    def _risen(self, block_max: Sequence[Value]) -> list[Value]:
        """By differences, as a limit for each row would take a register until the warps meet."""
        threshold = self._unscaled(self.arithmetic.rescale_threshold)
        return [x - row_max > threshold for x, row_max in zip(block_max, self.row_max, strict=True)]

    def _any_in_row(self, flags: Sequence[Value]) -> Value:
        text = f"bar.red.or.pred $0, {_VOTE}, {LANES}, $1;"
        return asm(text, Boolean(reduce(operator.or_, flags)), returns=[Boolean])[0]

    def _reduce_block_max(self, block_max: Sequence[Value]) -> list[Value]:
        _share(self.buffer, block_max, cute.arch.fmax)
        own = self.buffer + 8 * cute.arch.lane_idx()
        each = (load_shared(own + 4 * ROWS * warp, [Float32] * 2) for warp in range(_WARPS))
        pair = [reduce(cute.arch.fmax, row) for row in zip(*each, strict=True)]
        return [cute.arch.shuffle_sync(x, 4 * i + quarter()) for i in range(QUADS) for x in pair]


class SwappedSoftmax(SoftmaxWarps):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            scale = score_scale(self.params, tile)
            softmax = self.empty_softmax(_GroupSoftmax, _OWN_ROWS, scale, lanes_per_row=1)
            softmax = softmax.replace(buffer=self._reduction_buffer(0))
            block = tile.last
            max_scores = self.initial_max_scores(rows=2)
            last_whole = self.last_whole(tile, scale)
            while block >= tile.first:
                valid = self.valid_keys(step, first=cute.arch.warp_idx() * WARP_SIZE, words=1)
                scores = self.read_scores(tile, step, block, scale)
                if cutlass.const_expr(self.config.sparse):
                    scores, _ = self.mask_topk(scores, valid, softmax, (), last_whole)
                elif block > last_whole:
                    scores = self.masked(scores, tile, block, last_whole)
                block_max = softmax.block_max(scores)
                if cutlass.const_expr(self.config.sparse):
                    max_scores = self._raised(max_scores, block_max)
                softmax, shifted, rescale = softmax.update_max_to(scores, block_max)
                softmax, p = softmax.probabilities(shifted)
                self.p.acquire(step)  # so that O holds every earlier block
                self._write_transposed(p)
                if rescale.needed & (block != tile.last):
                    self.rescale(rescale.factors[0])
                self.p.publish(step)
                block -= 1
                step += 1
            missing = self.missing.receive_flag(tile_idx)
            rows = [2 * cute.arch.lane_idx() + i for i in (0, 1)]
            self.store_max_scores(tile_idx, rows, max_scores, missing)
            self.finish(self._by_output_rows(softmax), tile_idx, step, missing)
            tile_idx += 1
            tile = self.receive(tile_idx)
        self.finished.publish(0)

    @cute.jit
    def _raised(self, max_scores: tuple[Value, ...], block_max: list[Value]) -> tuple[Value, ...]:
        """A lane keeps the largest scores of only two rows, to save registers."""
        if cast(SparseParams, self.params).max_score.start != 0:
            largest = _over_quads(block_max, cute.arch.fmax)
            max_scores = tuple(map(cute.arch.fmax, max_scores, largest))
        return max_scores

    def score_rows(self) -> list[Value]:
        return [8 * i + 2 * quarter() + j for i in range(QUADS) for j in (0, 1)]

    def _reduction_buffer(self, index: int) -> Value:
        spare = shared_start() + self.config.warp_layout.spare
        return spare + EXCHANGE_BYTES + index * REDUCTION_BYTES

    def read_scores(self, tile: Tile, step: Value, block: Value, scale: Value) -> ScoreTile:
        self.scores.wait(step)
        fence_after_sync()
        keys = fragments.load_columns(self.column("scores"), halves=(0, 1))
        fence_before_sync()
        self.scores.done(step)
        first = cute.arch.thread_idx()[0] & -len(keys)
        return ScoreTile(tuple(zip(*keys, strict=True)), first, lanes_per_row=1)

    def _write_transposed(self, p: ScoreTile) -> None:
        lane = cute.arch.lane_idx()
        start = self.in_p_buffer(lane & 7, 4 * cute.arch.warp_idx() + (lane >> 3))
        for i in range(QUADS):
            pairs = zip(*p.values[2 * i : 2 * i + 2], strict=True)
            words = pack_all([x for pair in pairs for x in pair], self.config.dtype)
            fragments.store_transposed(start + 8 * i * ROW_BYTES, words)
        cute.arch.fence_proxy("async.shared", space="cta")

    def _by_output_rows(self, softmax: Softmax) -> Softmax:
        """The state as the other kernels have it: one row, and a part of its sum in each fold."""
        buffer = self._reduction_buffer(1)
        _share(buffer, softmax.row_sum, operator.add)
        own = buffer + 4 * (self.fold() * 2 * ROWS + self.row())
        (first,), (second,) = (load_shared(own + 4 * ROWS * i, [Float32]) for i in (0, 1))
        row_max = _of_output_row(softmax.row_max)
        return softmax.replace(row_max=(row_max,), row_sum=(first + second,))

    @cute.jit
    def store(self, tile: Tile, row_output: RowOutput) -> None:
        """A quad's loads undo the order of V's channels, and leave a lane 16 adjacent ones."""
        for half in cutlass.range(WARP_SIZE // HALF, unroll=1):
            lanes = [half * HALF + quad() + i for i in (0, QUADS)]
            outputs = [_from_lane(row_output, lane) for lane in lanes]
            if cute.arch.vote_any_sync(outputs[0].address != 0):
                for column in cutlass.range(0, self.config.latent // 2, CHUNK, unroll=1):
                    self._store_chunk(tile, half, column, lanes, outputs)

    def _store_chunk(
        self, tile: Tile, half: Value, column: Value, lanes: list[Value], outputs: list[RowOutput]
    ) -> None:
        rows = fragments.load_columns(self.column("output") + column, [half])
        for lane, output, values in zip(lanes, outputs, rows, strict=True):
            row = (self.row() & WARP_SIZE) + lane
            channel = self.channel(column) + len(values) * quarter()
            scaled = [x * output.factor for x in values]
            self.store_run(tile, row, output, [output.address], scaled, channel)

    write = SoftmaxWarps.write_directly


def _from_lane(output: RowOutput, lane: Value) -> RowOutput:
    fields = output.factor, output.earlier_factor, output.address
    return RowOutput(*(cute.arch.shuffle_sync(x, lane) for x in fields))
