"""The QK warp group for 64 rows: `S = Q @ K.T`, the softmax, and P."""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_core.attention.softmax import Rescale, Softmax
from cute_core.device.descriptors import MMA_K
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import fragments, wgmma
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import select
from cute_core.ptx import Value, pin, store_shared

from ..rows import finish_row, score_scale
from .config import KEYS, ROWS
from .exact_scores import KEYS_AT_ONCE, exact_scores
from .pv import store
from .worker import GroupWorker, fence_for_mma, sync_qk_group

Registers = tuple[Value, ...]


class Qk(GroupWorker):
    @cute.jit
    def run(self) -> None:
        config = self.config
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            scale = score_scale(self.params, tile)
            softmax = self.empty_softmax(Softmax, rows=2, scale=scale, lanes_per_row=4)
            held = self.take_queries(tile_idx + step)
            out = tuple([Float32(0.0) for i in range(config.own_channels // 2)])
            block = tile.last
            max_scores = self.initial_max_scores(rows=2)
            last_whole = self.last_whole(tile, scale)
            if const_expr(config.waits_under_own_pv):
                self.wait_for_keys(tile_idx, step)
            more = Boolean(True)
            while more:
                qk = self.issue_qk(tile_idx, step, held)
                if block != tile.last:
                    self.publish(step - 1, late=True)
                valid = self.valid_keys(step, first=0, words=2)
                scores = self.wait_for_scores(qk, tile_idx, block, scale)
                if const_expr(config.sparse):
                    scores, raised = self.mask_topk(scores, valid, softmax, max_scores, last_whole)
                elif block > last_whole:
                    scores = self.masked(scores, tile_idx, block, last_whole)
                softmax, shifted, rescale = softmax.update_max(scores)
                softmax, p = softmax.probabilities(shifted)
                words = fragments.as_operand(p, config.dtype)
                if const_expr(config.recomputes_scores):
                    item = self.item(tile_idx, step)
                    max_scores = self.exact_max_scores(item, valid, softmax, max_scores, last_whole)
                elif const_expr(config.sparse):
                    max_scores = raised
                self.write_p(words, rescale, tile_idx, step)
                self.publish(step, late=False)
                if const_expr(config.own_channels):
                    if rescale.needed:
                        out = fragments.scale_rows(out, rescale.factors)
                    out = self.own_pv(out, words, tile_idx, step, block > tile.first)
                more = block > tile.first
                block -= 1
                step += 1
            self.publish(step - 1, late=True)
            missing = self.missing.receive_flag(tile_idx)
            self.store_max_scores(tile_idx, fragments.rows_of(self.warp()), max_scores, missing)
            self.finish(softmax, tile_idx, out, missing)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def publish(self, step: Value, late: bool) -> None:
        """Announce P, at once or `late`: after the next QK starts."""
        if late == self.config.publishes_late:
            self.p.publish(step)

    def take_queries(self, item: Value) -> Registers:
        """Move Q out of its stage of `keys`, and free that on behalf of every consumer group."""
        stage = self.keys.buffer(item)
        warp = self.warp()
        first = self.config.held_channels // MMA_K
        self.keys.wait(item)
        for step in range(first, self.config.channels // MMA_K):
            words = fragments.load_operand(stage, warp, range(step, step + 1))
            fragments.store_operand(self.queries.buffer(0), warp, words, step - first)
        held = fragments.load_operand(stage, warp, range(first))
        fence_for_mma()
        sync_qk_group()
        for _ in range(2 if self.config.own_channels or self.config.swaps_pv else 1):
            self.keys.release(item)
        return held

    def issue_qk(self, tile_idx: Value, step: Value, held: Registers) -> Registers:
        config = self.config
        item = self.item(tile_idx, step)
        q, k = self.queries.buffer(0), self.keys.buffer(item)
        if not config.waits_under_own_pv:
            self.wait_for_keys(tile_idx, step)
        return wgmma.mma_nt(q, ROWS, k, KEYS, config.channels, config.dtype, held)

    def wait_for_keys(self, tile_idx: Value, step: Value) -> None:
        """If it `waits_under_own_pv`, the fence also serves the last P."""
        self.keys.wait(self.item(tile_idx, step))
        if self.config.pv_dequantises:
            self.dequantised.wait(step)
        elif self.config.gathers or self.config.waits_under_own_pv:
            fence_for_mma()

    def wait_for_scores(
        self, qk: Registers, tile_idx: Value, block: Value, scale: Value
    ) -> ScoreTile:
        change = self.scorer(self.reread(tile_idx), fragments.rows_of(self.warp()), scale, block)
        return change(fragments.as_scores(wgmma.wait(qk)))

    def masked(
        self, scores: ScoreTile, tile_idx: Value, block: Value, last_whole: Value
    ) -> ScoreTile:
        ends = self.key_ends(tile_idx, block, fragments.rows_of(self.warp()))
        return self.mask_from(scores, ends, last_whole)

    @cute.jit
    def exact_max_scores(
        self, item: Value, valid: Registers, softmax: Softmax, max_scores: Any, last_whole: Value
    ) -> Registers:
        """`max_scores` after this block. No other result takes these scores."""
        queries = self.queries.buffer(0) + self.warp() * (fragments.WARP_ROWS * ROW_BYTES)
        for key in cutlass.range(0, KEYS, KEYS_AT_ONCE, unroll=1):
            keys = self.keys.buffer(item) + key * ROW_BYTES
            scores = fragments.as_scores(exact_scores(queries, keys, self.config.cache_format.key))
            own = (select(key == 0, *valid),)
            max_scores = self.mask_topk(scores, own, softmax, max_scores, last_whole)[1]
        return max_scores

    def write_p(self, words: Registers, rescale: Rescale, tile_idx: Value, step: Value) -> None:
        sync_qk_group()  # until no warp's MMA reads the rotary chunk
        fragments.store_operand(self.p_at(self.item(tile_idx, step)), self.warp(), words)
        for row, factor in zip(fragments.rows_of(self.warp()), rescale.factors, strict=True):
            store_shared(self.p.buffer(step) + 4 * row, [factor], fragments.leads_row())
        if not self.config.waits_under_own_pv:
            fence_for_mma()

    def own_pv(
        self, out: Registers, words: Registers, tile_idx: Value, step: Value, more: Value
    ) -> Registers:
        """`O += P @ V`, for this group's own channels."""
        item = self.item(tile_idx, step)
        out = wgmma.mma_rs_nn(pin(out), words, self.keys.buffer(item), self.config.dtype)
        if self.config.waits_under_own_pv:  # after a tile's last block, for that one again
            self.wait_for_keys(tile_idx, step + Int32(more))
        out = wgmma.wait(out)
        self.keys.done(item)
        return out

    def finish(self, softmax: Softmax, tile_idx: Value, out: Registers, missing: Value) -> None:
        tile = self.reread(tile_idx)
        self.row_outputs.acquire(tile_idx)
        # Four lanes share two rows. The first two finish one each.
        lane = cute.arch.lane_idx()
        odd, leads = lane & 1 == 1, lane & 2 == 0
        inverses, lses = softmax.finish()
        row, inverse = (select(odd, x[1], x[0]) for x in (fragments.rows_of(self.warp()), inverses))
        lse = lses[1].where(odd, lses[0])
        row_output = finish_row(self.params, tile, row, inverse, lse, leads, missing)
        self.write_row_output(tile_idx, row, row_output, leads)
        self.row_outputs.publish(tile_idx)
        if out:
            self.row_outputs.wait(tile_idx)
            store(self, tile_idx, out, first=0)
        else:
            self.tiles.done(tile_idx)
