"""What the roles that use tensor memory hold."""

from cutlass import cute

from cute_core import Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.sm100.tcgen05 import LANES

from ..worker import Worker
from .spec import BackwardSm100


class TensorWorker(Worker):
    """`grad_q` counts products, `totals` tiles, and the other rings steps."""

    spec: Static[BackwardSm100]
    scores: Ring
    weights: Ring
    grad_weights: Ring
    grad_scores: Ring
    grad_q: Ring
    totals: Ring  # the gradients of a tile's keys and values
    finished: Ring
    tmem: int

    def columns(self, name: str) -> Value:
        return self.tmem + self.spec.team.column(name, 0)

    def lane(self) -> Value:
        """Of tensor memory: a key, or in `grad_q` a channel."""
        return cute.arch.thread_idx()[0] & (LANES - 1)

    def product_item(self, count: Value, index: int) -> Value:
        return count * len(self.spec.first_chunks) + index
