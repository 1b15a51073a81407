"""Swap-AB QK, for few rows of 16 bits and for `upconvert`: `S.T = K @ Q.T`, with query rows on N.

That shortens the MMA and spreads the softmax over all four warps. They share every row, but only
exchange values when a `row_max` moves, and at the end.
"""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_core import Record
from cute_core.attention.softmax import Softmax
from cute_core.device.pipeline import shared_start
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import transposed, wgmma
from cute_core.fast_math import select
from cute_core.ptx import Value, asm, load_shared, store_shared

from ..rows import finish_row, score_scale
from .config import KEYS
from .upconvert import Fp16Queries, start_qk
from .worker import GroupWorker, fence_for_mma, sync_qk_group


class Exchange(Record):
    """A float for each row and warp, in shared memory."""

    start: int

    def write(self, values: Sequence[Value]) -> None:
        own = self.start + 4 * (cute.arch.warp_idx() & 3)
        for row, value in zip(transposed.rows(4 * len(values)), values, strict=True):
            store_shared(own + 16 * row, [value], cute.arch.lane_idx() < 4)

    def read(self, row: Value) -> tuple[Value, ...]:
        return load_shared(self.start + 16 * row, [Float32] * 4)


class GroupSoftmax(Softmax):
    """It leaves the factors that rescale O in shared memory, as only the PV groups need them."""

    exchange: Exchange = Exchange(0)
    factors_at: int = 0

    def with_factors_at(self, address: Value) -> "GroupSoftmax":
        """Call this before each `update_max`. The factors start as ones, and mostly stay so."""
        thread = cute.arch.thread_idx()[0] & 127
        store_shared(address + 4 * thread, [Float32(1.0)], thread < 4 * len(self.row_max))
        return self.replace(factors_at=address)

    def _moved(self, block_max: Sequence[Value]) -> tuple[Softmax, tuple[Value, ...]]:
        softmax, factors = super()._moved(block_max)
        leads = cute.arch.thread_idx()[0] & 127 < 4
        for i, row in list(enumerate(transposed.rows(4 * len(factors))))[::2]:
            store_shared(self.factors_at + 4 * row, factors[i : i + 2], leads)
        return softmax, factors

    def _any_in_row(self, flags: Sequence[Value]) -> Value:
        """A vote of the whole group. It also waits until no warp's MMA reads the rotary chunk."""
        flag = Boolean(reduce(operator.or_, flags))
        return asm("bar.red.or.pred $0, 1, 128, $1;", flag, returns=[Boolean])[0]

    def _reduce_block_max(self, block_max: Sequence[Value]) -> list[Value]:
        self.exchange.write([transposed.across_lanes(x, cute.arch.fmax) for x in block_max])
        sync_qk_group()
        rows = transposed.rows(4 * len(block_max))
        return [reduce(cute.arch.fmax, self.exchange.read(row)) for row in rows]


class QkSwapAB(GroupWorker):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            scale = score_scale(self.params, tile)
            rows = self.config.tile_m // 4
            softmax = self.group_softmax(rows, scale)
            is_scaled = self.take_queries(tile_idx)
            block = tile.last
            max_scores = self.initial_max_scores(rows=rows)
            last_whole = self.last_whole(tile, scale)
            while block >= tile.first:
                valid = self.valid_keys(step, first=(self.warp() & 2) << 4, words=1)
                scores = self.compute_scores(
                    tile_idx, step, block, scale, is_scaled, block == tile.last
                )
                if const_expr(self.config.sparse):
                    scores, max_scores = self.mask_topk(
                        scores, valid, softmax, max_scores, last_whole
                    )
                elif block > last_whole:
                    scores = self.masked(scores, tile_idx, block, last_whole)
                softmax = softmax.with_factors_at(self.p.buffer(step))
                softmax, shifted = softmax.update_max(scores)[:2]
                softmax, p = softmax.probabilities(shifted)
                self.send_p(p, step)
                block -= 1
                step += 1
            if const_expr(self.config.publishes_late):
                self.p.publish(step - 1)
            self.queries.done(tile_idx)
            missing = self.missing.receive_flag(tile_idx)
            self.store_max_scores(
                tile_idx, transposed.rows(self.config.tile_m), max_scores, missing
            )
            self.finish(softmax, tile_idx, missing)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def group_softmax(self, rows: int, scale: Value) -> Any:
        softmax = self.empty_softmax(GroupSoftmax, rows=rows, scale=scale, lanes_per_row=1)
        return softmax.replace(exchange=self.exchange(0), factors_at=Int32(0))

    def exchange(self, index: int) -> Exchange:
        config = self.config
        return Exchange(shared_start() + config.warp_layout.spare + index * config.exchange_bytes)

    @property
    def fp16_queries(self) -> Fp16Queries:
        assert self.params.part_descales
        return Fp16Queries(self.config, self.params.part_descales, self.exchange(3).start)

    def take_queries(self, tile_idx: Value) -> Value:
        """Wait for Q. Returns whether its scores will need `scale_back`."""
        self.queries.wait(tile_idx)
        if self.config.upconverts:
            return self.fp16_queries.convert(self.queries.buffer(tile_idx))
        fence_for_mma()
        return False

    @cute.jit
    def scaled_back(self, scores: ScoreTile, is_scaled: Value) -> ScoreTile:
        if is_scaled:
            scores = self.fp16_queries.scale_back(scores)
        return scores

    def publish_late(self, step: Value, when: Value) -> None:
        """`p.publish`, but predicated, as it stands among MMAs in flight."""
        if self.config.publishes_late:
            asm("mbarrier.arrive.shared::cta.b64 _, [$0];", self.p.ready(step), when=when)

    def compute_scores(
        self,
        tile_idx: Value,
        step: Value,
        block: Value,
        scale: Value,
        is_scaled: Value,
        is_first: Value,
    ) -> ScoreTile:
        config = self.config
        q = self.queries.buffer(tile_idx)
        k = self.keys.buffer(step)
        change = self.scorer(self.reread(tile_idx), transposed.rows(config.tile_m), scale, block)
        self.keys.wait(step)
        if config.upconverts:
            publish = partial(self.publish_late, step - 1, when=~is_first)
            qk = wgmma.wait(start_qk(k, q, self.warp(), config, publish))
            return change(self.scaled_back(transposed.as_scores(qk, self.warp()), is_scaled))
        if config.gathers:
            fence_for_mma()
        scores = wgmma.mma_nt(k, KEYS, q, config.tile_m, config.channels, config.dtype)
        return change(transposed.as_scores(wgmma.wait(scores), self.warp()))

    def masked(
        self, scores: ScoreTile, tile_idx: Value, block: Value, last_whole: Value
    ) -> ScoreTile:
        ends = self.key_ends(tile_idx, block, transposed.rows(self.config.tile_m))
        return self.mask_from(scores, ends, last_whole)

    def send_p(self, p: ScoreTile, step: Value) -> None:
        transposed.store_p(self.p_at(step), self.warp(), p, self.config.mma_dtype)
        fence_for_mma()
        if not self.config.publishes_late:
            self.p.publish(step)

    def finish(self, softmax: Softmax, tile_idx: Value, missing: Value) -> None:
        """Finish each row in one thread. The others repeat that, and write nothing."""
        tile = self.reread(tile_idx)
        thread = cute.arch.thread_idx()[0] & 127
        row = thread & (self.config.tile_m - 1)
        row_sum = self.exchange(1)
        row_max = self.exchange(2)
        self.tiles.done(tile_idx)
        row_sum.write([transposed.across_lanes(x, operator.add) for x in softmax.row_sum])
        row_max.write(softmax.row_max)
        sync_qk_group()
        whole_sum = reduce(operator.add, row_sum.read(row))
        own = softmax.replace(row_max=row_max.read(row)[:1], row_sum=(whole_sum,))
        (inverse,), (lse,) = own.finish()
        leads = thread == row
        if self.config.upconverts:
            inverse *= self.fp16_queries.latent_descale()
        if self.config.segment_blocks:  # only the thread that will overwrite it may read their LSE
            tile = tile.replace(earlier=select(leads, tile.earlier, -1))
        row_output = finish_row(self.params, tile, row, inverse, lse, leads, missing)
        self.row_outputs.acquire(tile_idx)
        self.write_row_output(tile_idx, row, row_output, leads)
        self.row_outputs.publish(tile_idx)
