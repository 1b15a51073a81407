"""What the roles around Blackwell's tensor cores hold."""

from cutlass import cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.ptx import Value

from ..worker import Worker
from .config import ROWS, ForwardSm100


class TensorWorker(Worker):
    """An *item* is one slab's work on one key block: number `step * slabs + slab`.

    `staging` counts chunks of output, `finished` is used once, and the other rings count items. An
    item's factor is what the output must be multiplied by once that item has been added to it.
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
        """The item's scores in tensor memory; its weights then replace their first half."""
        return self.tmem + self.config.warp_layout.column("scores", item & 1)

    def output_at(self, q_tile: Value) -> Value:
        return self.tmem + self.config.warp_layout.column("output", q_tile)

    def row(self) -> Value:
        """The row of a slab that a softmax or correction thread owns."""
        return cute.arch.thread_idx()[0] & (ROWS - 1)
