"""Swap-AB QK, for few rows of 16 bits and for `upconvert`: `S.T = K @ Q.T`, with query rows on N.

That shortens the MMA and spreads the softmax over all four warps; see `group_softmax`.
"""

from functools import partial
from typing import Any

from cutlass import Boolean, Int32, const_expr, cute

from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import transposed, wgmma
from cute_core.fast_math import select
from cute_core.ptx import Value, asm, store_shared

from ..rows import finish_row, score_scale
from .config import KEYS
from .group_softmax import GroupSoftmax, KeptRow
from .upconvert import Fp16Queries, start_qk
from .worker import GroupWorker, fence_for_mma


class QkSwapAB(GroupWorker):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            scale = score_scale(self.params, tile)
            rows = self.config.tile_m // 4
            softmax = self.group_softmax(scale)
            is_scaled = self.take_queries(tile_idx)
            block = tile.last
            max_scores = self.initial_max_scores(rows=rows)
            last_whole = self.last_whole(tile, scale)
            more = Boolean(True)
            while more:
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
                if const_expr(self.config.upconverts_64_rows and not self.config.replaces_softmax):
                    softmax, p, factor = softmax.update_by_exponents(scores)
                else:
                    softmax, shifted, factor = softmax.update_max(scores)
                    softmax, p = softmax.probabilities(shifted)
                self.send_p(p, factor, softmax, step)
                more = block > tile.first
                block -= 1
                step += 1
            if const_expr(self.config.publishes_late):
                fence_for_mma()
                self.p.publish(step - 1)
            self.queries.done(tile_idx)
            missing = self.missing.receive_flag(tile_idx)
            self.store_max_scores(
                tile_idx, transposed.rows(self.config.tile_m), max_scores, missing
            )
            self.finish(softmax, tile_idx, missing)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def group_softmax(self, scale: Value) -> Any:
        kept: Any = self.empty_softmax(KeptRow, rows=1, scale=scale, lanes_per_row=1)
        return GroupSoftmax.empty(kept, self.config.tile_m, self.exchange(0))

    @property
    def fp16_queries(self) -> Fp16Queries:
        return Fp16Queries.of(self)

    def take_queries(self, tile_idx: Value) -> Value:
        """Wait for Q. Returns whether its scores will need `scale_back`."""
        self.queries.wait(tile_idx)
        if not self.config.upconverts:
            fence_for_mma()
            return False
        if not self.config.upconverts_64_rows:
            self.fp16_queries.convert(self.queries.buffer(tile_idx))
        self.fp16_queries.meet()
        return self.fp16_queries.any_scaled()

    @cute.jit
    def scaled_back(self, scores: ScoreTile, is_scaled: Value) -> ScoreTile:
        if is_scaled:
            scores = self.fp16_queries.scale_back(scores)
        return scores

    def publish_late(self, step: Value, when: Value) -> None:
        """`p.publish`, but predicated, as it stands among MMAs in flight."""
        if self.config.publishes_late:
            fence_for_mma()  # here its wait for P's stores is hidden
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
        """Each lane works out the ends of two rows, and passes them to those that hold these."""
        lane = cute.arch.lane_idx()
        pair = self.key_ends(tile_idx, block, [2 * lane, 2 * lane + 1])
        holders = ((lane & 3) + first for first in range(0, self.config.tile_m // 2, 4))
        ends = [cute.arch.shuffle_sync(end, holder) for holder in holders for end in pair]
        return self.mask_from(scores, ends, last_whole)

    def send_p(self, p: ScoreTile, factor: Value, softmax: GroupSoftmax, step: Value) -> None:
        row, leads = softmax.kept_row()
        store_shared(self.p.buffer(step) + 4 * row, [factor], leads)
        transposed.store_p(self.p_at(step), self.warp(), p, self.config.mma_dtype)
        if not self.config.publishes_late:
            fence_for_mma()
            self.p.publish(step)

    def finish(self, softmax: GroupSoftmax, tile_idx: Value, missing: Value) -> None:
        """Finish each row in one thread. The others repeat that, and write nothing."""
        tile = self.reread(tile_idx)
        self.tiles.done(tile_idx)
        row, leads = softmax.kept_row()
        inverse, lse = softmax.finish()
        if self.config.upconverts:
            inverse *= self.fp16_queries.latent_descale()
        if self.config.segment_blocks:  # only the thread that will overwrite it may read their LSE
            tile = tile.replace(earlier=select(leads, tile.earlier, -1))
        row_output = finish_row(self.params, tile, row, inverse, lse, leads, missing)
        self.row_outputs.acquire(tile_idx)
        self.write_row_output(tile_idx, row, row_output, leads)
        self.row_outputs.publish(tile_idx)
