"""What the roles around Blackwell's tensor cores hold."""

from cutlass import cute

from cute_core import Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value

from ..worker import Worker
from .spec import ROWS, PrefillSm100


class TensorWorker(Worker):
    """An *item* is one slab's work on one key block: number `step * slabs + slab`.

    `staging` counts chunks of output, `finished` is used once, and the other rings count items. An
    item's factor is what the output must be multiplied by once that item has been added to it.
    """

    spec: Static[PrefillSm100]
    scores: Ring
    early_weights: Ring
    late_weights: Ring
    output: Ring
    factors: Ring
    staging: Ring
    finished: Ring
    tmem: int

    def scores_at(self, item: Value) -> Value:
        """The item's scores in tensor memory; its weights then replace their first half."""
        return self.tmem + self.spec.team.column("scores", item & 1)

    def output_at(self, slab: Value) -> Value:
        return self.tmem + self.spec.team.column("output", slab)

    def row(self) -> Value:
        """The row of a slab that a softmax or correction thread owns."""
        return cute.arch.thread_idx()[0] & (ROWS - 1)
