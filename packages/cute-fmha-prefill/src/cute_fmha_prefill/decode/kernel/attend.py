"""A warp's main loop. It loads and multiplies key blocks of its own, and waits for no other."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_core.attention.predicate import Predicate
from cute_core.attention.sm90.segments import SegmentSum
from cute_core.attention.softmax import Arithmetic, Softmax
from cute_core.attention.variants import emit
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import transposed
from cute_core.fast_math import minimum, select
from cute_core.ptx import Value

from ..config import GROUP_ROWS
from . import mma, query
from .load import Loader, Lookup
from .mma import Registers


class WarpSoftmax(Softmax):
    """Eight lanes, four apart, share a row."""

    def _reduce_block_max(self, block_max: Sequence[Value]) -> list[Value]:
        return [transposed.across_lanes(x, cute.arch.fmax) for x in block_max]

    def summed(self) -> Softmax:
        return self.replace(
            row_sum=tuple(transposed.across_lanes(x, operator.add) for x in self.row_sum)
        )


class Attend(Loader):
    """The team's warps take the split's key blocks in turn."""

    @cute.jit
    def fill(self) -> tuple[Lookup, Value]:
        """Start the first loads. Returns the next lookup, and whether a page was missing."""
        block = self.tile.first + self.member
        ahead = self.look_up(block)
        self.load_q()
        missing = Boolean(False)
        for stage in cutlass.range(self.config.stages, unroll=1):
            now = ahead
            ahead = self.look_up(block + self.team_warps)
            self.load_k(block, now, stage)
            self.load_v(block, now, stage)
            missing |= self.is_missing(now)
            block += self.team_warps
        return ahead, missing

    @cute.jit
    def run(self, ahead: Lookup, missing: Value, scale: Value) -> tuple[Softmax, Registers, Value]:
        """Returns the softmax, O, and whether a page was missing. `scale` has either sign."""
        config = self.config
        q_factors = None
        self.wait()
        if const_expr(config.fp8_cache):
            q_factors = query.convert(config, self.q_tile, select(scale < 0.0, -1.0, 1.0))
            scale = cute.math.abs(scale)
            scale = select(scale < 1e-30, 1e-30, scale)
        q = mma.q_operands(config, self.lane, self.q_tile)
        segment_sum = self.segment_sum()
        segment = Int32(0)
        stage = Int32(0)
        block = self.tile.first + self.member
        softmax = self.empty_softmax(scale)
        out = (Float32(0.0),) * config.outputs
        while block < self.tile.stop:
            stop = minimum(self.tile.stop, block + config.segment_blocks * self.team_warps)
            softmax = self.empty_softmax(scale)
            out = (Float32(0.0),) * config.outputs
            while block < stop:
                later = block + config.stages * self.team_warps
                now = ahead
                ahead = self.look_up(later + self.team_warps)
                located = self.located(block)
                self.wait()
                products = mma.qk(config, self.lane, q, self.k_stage(stage))
                self.load_k(later, now, stage)
                scores = self.scores(products, *located, scale, q_factors)
                softmax, shifted, rescale = softmax.update_max(scores)
                if rescale.needed:
                    out = mma.scale_rows(config, out, rescale.factors)
                softmax, p = softmax.probabilities(shifted)
                self.wait()
                out = mma.pv(config, self.lane, out, p, self.v_stage(stage))
                self.load_v(later, now, stage)
                missing |= self.is_missing(now)
                stage = select(stage == config.stages - 1, 0, stage + 1)
                block += self.team_warps
            segment = select((block < self.tile.stop) | (segment > 0), segment + 1, 0)
            softmax, out = segment_sum.merge(softmax, out, segment)
        return softmax.summed(), out, missing

    def segment_sum(self) -> SegmentSum:
        config = self.config
        return SegmentSum.reserve(
            config.outputs, 2 * config.row_groups, partial(mma.row_of, config)
        )

    def empty_softmax(self, scale: Value) -> Any:
        config = self.config
        return WarpSoftmax.empty(
            rows=2 * config.row_groups,
            scale=emit.softmax_scale(self.params.variant, scale),
            lanes_per_row=1,
            arithmetic=Arithmetic().for_p_dtype(config.mma_dtype, config.replaces_softmax),
        )

    @cute.jit
    def scores(
        self, products: ScoreTile, block: Value, is_partial: Value, scale: Value, q_factors: Any
    ) -> ScoreTile:
        """Undo the scaling of Q, then apply the variant and the mask."""
        tile = self.tile
        scores = _scaled_rows(products, q_factors)
        change = emit.scorer(self.params.variant, tile.place, self.places(self.lane), scale)
        scores = change(scores, block * self.config.tile_n)
        if const_expr(emit.has_predicate(self.params.variant)):
            variant, rows = self.params.variant, tuple(self.places(self.lane))
            size = self.config.tile_n
            predicate = Predicate(variant, tile.place, rows, block * size, size)
            (scores,) = predicate.apply((scores,), emit.masked_value(variant), is_partial)
        if (block > tile.blocks.last_whole) | (block < tile.blocks.first_whole):
            scores = self.masked(scores, block)
        return scores

    def masked(self, scores: ScoreTile, block: Value) -> ScoreTile:
        mask, first = self.params.line.keys.mask, block * self.config.tile_n
        # The shuffle changes nothing, but keeps the assembler from masking every block.
        places = self.places(cute.arch.shuffle_sync(self.lane, self.lane))
        columns = [mask.columns(position, self.tile.blocks, first) for position, _ in places]
        return scores.keep(columns, emit.masked_value(self.params.variant))

    def places(self, lane: Value) -> list[tuple[Value, Value]]:
        groups = range(0, self.config.tile_m, GROUP_ROWS)
        return [
            self.place(self.tile, first + 2 * (lane & 3) + i) for first in groups for i in (0, 1)
        ]


def _scaled_rows(products: ScoreTile, factors: Registers | None) -> ScoreTile:
    return products if factors is None else products.map(lambda x, row, _: x * factors[row])
