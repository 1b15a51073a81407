"""The softmax and correction warps of a batch-invariant kernel, which end a tile differently.

The softmax thread folds a row's denominator, and the correction thread its O. That takes three
factors, and shared memory has room for one. The others are *relayed* through the workspace, in the
same stages and under the same barriers.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from cute_core.attention.invariant.fold import add_earlier, scaled, without_negative_zeros
from cute_core.attention.invariant.kept import Kept
from cute_core.attention.softmax import Softmax
from cute_core.attention.variants.program import parse
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_before_sync
from cute_core.ptx import Value, load_global, store_global

from ...invariant import RELAY_BYTES
from ...params import Tile
from ..invariant import RowFactors, fold_row
from .config import ROWS
from .correction import Correction
from .softmax import SoftmaxWarps
from .worker import TensorWorker

_COLUMNS_AT_ONCE = 16  # channels in registers at a time; the kept ones need as many again


def _relay(worker: TensorWorker, item: Value) -> Value:
    stage = item & (worker.factors.place.stages - 1)
    offset = cute.arch.block_idx()[0] * RELAY_BYTES + 8 * (stage * ROWS + worker.row())
    return worker.params.scheduler.tasks + Int64(offset)


class InvariantSoftmax(SoftmaxWarps):
    def reserve_kept(self) -> Kept:
        return Kept.reserve("kept_denominator", 4)

    def finish(
        self, softmax: Softmax, tile_idx: Value, q_tile: Value, item: Value, kept: Kept
    ) -> None:
        whole, missing = self.finished_tile(tile_idx)
        tile = self.q_tile_of(whole, q_tile)
        (inverse,), (lse,) = softmax.finish()
        factors = fold_row(
            self.params, tile, self.row(), inverse, lse, kept=kept, writes=True, missing=missing
        )
        store_global(_relay(self, item), [factors.earlier, factors.closing], tile.slot < 0)
        self.send_factor(item, factors.own)


class InvariantCorrection(Correction):
    @cute.jit
    def run(self) -> None:
        config = self.config
        kept = Kept.reserve("kept", config.q_tiles * config.v_dim)
        tile_idx = Int32(0)
        item = Int32(0)
        chunk = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            for _ in cutlass.range(
                (tile.blocks.last - tile.blocks.first) * config.q_tiles, unroll=1
            ):
                factor = self.take_factor(item)
                if cute.arch.vote_any_sync(factor != 1.0):
                    self.rescale(item, factor)
                self.output.release(item)
                item += 1
            for q_tile in cutlass.range(config.q_tiles, unroll=1):
                own = self.q_tile_of(tile, q_tile)
                chunk = self.end_segment(own, item, kept.moved(q_tile * config.v_dim), chunk)
                item += 1
            tile_idx += 1
            tile = self.receive(tile_idx)
        self.finished.broadcast(0, config.ctas)

    @cute.jit
    def end_segment(self, tile: Tile, item: Value, kept: Kept, chunk: Value) -> Value:
        factor = self.take_factor(item)
        if tile.slot >= 0:
            self.write_partial(tile, item, factor)
        else:
            earlier, closing = load_global(_relay(self, item), [Float32(0.0)] * 2, Boolean(True))
            self.fold(tile, item, RowFactors(factor, earlier, closing), kept)
            if tile.is_kept:
                fence_before_sync()
                self.output.done(item)
            else:
                if const_expr(not parse(self.config.variant).changes_merging):
                    closing = Float32(1.0)
                chunk = self.stage(tile, item, closing, chunk)
        return chunk

    @cute.jit
    def fold(self, tile: Tile, item: Value, factors: RowFactors, kept: Kept) -> None:
        """Fold O into the earlier segments, and keep the result or put it in O's place."""
        is_used = self.params.pack.divide(self.row())[0] < tile.used
        for channel in cutlass.range(0, self.config.v_dim, _COLUMNS_AT_ONCE, unroll=1):
            address = self.own_output(item) + channel
            part = kept.moved(channel)
            earlier = part.load(_COLUMNS_AT_ONCE, is_used & (tile.segment > 1))
            total = _folded(tmem.load(address, _COLUMNS_AT_ONCE), earlier, factors)
            part.store(total, is_used & tile.is_kept)
            if ~Boolean(tile.is_kept):
                tmem.store(address, total)
        tmem.finish_stores()

    def apply_output_hook(
        self, tile: Tile, values: list[Value], channel: Value, factor: Value
    ) -> list[Value]:
        return super().apply_output_hook(tile, without_negative_zeros(values), channel, factor)


def _folded(out: tuple, earlier: tuple, factors: RowFactors) -> list[Value]:
    pairs = zip(out, earlier, strict=True)
    return [add_earlier(scaled(own, factors.own), old, factors.earlier) for own, old in pairs]
