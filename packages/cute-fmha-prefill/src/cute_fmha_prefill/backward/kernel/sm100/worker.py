"""What the roles that use tensor memory hold."""

from cutlass import cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.device.sm100.tcgen05 import LANES
from cute_core.ptx import Value

from ..worker import Worker
from .config import BackwardSm100


class TensorWorker(Worker):
    """`grad_q` counts products, `totals` tiles, and the other rings steps."""

    config: Static[BackwardSm100]
    scores: Pipeline
    weights: Pipeline
    dp: Pipeline
    grad_scores: Pipeline
    grad_q: Pipeline
    totals: Pipeline  # the gradients of a tile's keys and values
    finished: Pipeline
    tmem: int

    def columns(self, name: str) -> Value:
        return self.tmem + self.config.warp_layout.column(name, 0)

    def lane(self) -> Value:
        """Of tensor memory: a key, or in `grad_q` a channel."""
        return cute.arch.thread_idx()[0] & (LANES - 1)

    def product_item(self, count: Value, index: int) -> Value:
        return count * len(self.config.first_chunks) + index
