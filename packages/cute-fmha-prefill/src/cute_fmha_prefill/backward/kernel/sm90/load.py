"""What Hopper's loading warps load."""

from cutlass import cute

from cute_core.device import transfers
from cute_core.fast_math import clamp, minimum, select
from cute_core.ptx import Value, asm

from ....block_lists.params import STEP_WORDS
from ...params import Step, Tile
from ..load import Loader
from .worker import WorkerSm90


class LoaderSm90(WorkerSm90, Loader):
    @cute.jit
    def load_steps(self, tile: Tile, step_idx: Value) -> Value:
        step = self.params.first_step(tile)
        while step.head < tile.end_head:
            self.load_step(tile, step, step_idx)
            step = self.params.step_after(tile, step)
            step_idx += 1
        return step_idx

    def load_step(self, tile: Tile, step: Step, step_idx: Value) -> None:
        config = self.config
        params = self.params
        queries = tile.queries
        first = step.block * config.tile_m
        used = minimum(queries.length - first, config.tile_m)
        at = queries.batch, queries.offset + first, used, step.head
        corner = params.grad_out.corner(*at)
        transfers.load(params.grad_out, corner, config.v_dim, self.grad_out, step_idx)
        # The statistics are free when dO is, which is before Q. Their barrier covers the entry too.
        if params.step_lists is not None and step.place is not None:
            source = params.step_lists.address(tile.step_list, step.place * STEP_WORDS)
            text = "cp.async.ca.shared.global [$0], [$1], 4;"
            asm(text, self.entry_at(step_idx), source, when=cute.arch.lane_idx() == 0)
        self.load_statistics(step.head, tile.row + first, used, step_idx)
        transfers.load(params.q, params.q.corner(*at), config.qk_dim, self.q, step_idx)

    def load_tile(self, tile: Tile, tile_idx: Value) -> None:
        config = self.config
        params = self.params
        keys = tile.keys
        used = select(tile.end_head > tile.head, clamp(keys.length - tile.key, 0, config.tile_n), 0)
        at = keys.batch, keys.offset + tile.key, used, tile.key_head
        # The values are free first.
        sides = (params.v, config.v_dim, self.v), (params.k, config.qk_dim, self.k)
        # Without a spare stage they are loaded at the last moment, so prefetch them into L2.
        for tiles, dim, _ in sides if config.kv_stages == 1 else ():
            transfers.prefetch(tiles, tiles.corner(*at), dim)
        for tiles, dim, pipeline in sides:
            transfers.load(tiles, tiles.corner(*at), dim, pipeline, tile_idx)
