"""What the roles around Blackwell's tensor cores hold."""

from cutlass import cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.fast_math import select
from cute_core.ptx import Value

from ...params import Tile
from ..worker import Worker
from .config import ROWS, ForwardSm100


class TensorWorker(Worker):
    """An *item* is one Q tile's work on one key block: number `step * q_tiles + q_tile`.

    `staging` counts chunks of output, `finished` is used once, and the other pipelines count items.
    An item's factor is what O must be multiplied by once that item has been added to it.
    """

    config: Static[ForwardSm100]
    scores: Pipeline
    early_p: Pipeline
    late_p: Pipeline
    output: Pipeline
    factors: Pipeline
    staging: Pipeline
    finished: Pipeline
    tmem: int

    def scores_at(self, item: Value) -> Value:
        """The item's S in tensor memory; its P then replaces the first half."""
        return self.tmem + self.config.warp_layout.column("scores", item & 1)

    def output_at(self, q_tile: Value) -> Value:
        return self.tmem + self.config.warp_layout.column("output", q_tile)

    def last_block_of_first(self, tile: Tile) -> Value:
        """The key block that the first Q tile starts on: the tile's last, unless that is hidden.

        A hidden item still passes through every pipeline, but has no MMAs and no softmax. It cannot
        be a whole segment or tile, as those need an O.
        """
        config, last = self.config, tile.blocks.last
        if not config.skips_hidden:
            return last
        final = tile.position + (config.parts - 1) * self.params.q.tokens - 1
        is_hidden = final < last * config.tile_n - self.params.keys.mask.right
        skips = is_hidden & (last > tile.blocks.first) & ~config.ends_segment(last)
        return select(skips, last - 1, last)

    def row(self) -> Value:
        """The row of a Q tile that a softmax or correction thread owns."""
        return cute.arch.thread_idx()[0] & (ROWS - 1)
