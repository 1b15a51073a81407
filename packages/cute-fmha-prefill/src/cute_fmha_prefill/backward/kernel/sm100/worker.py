"""What the roles that use tensor memory hold."""

from cutlass import cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.device.sm100.tcgen05 import LANES
from cute_core.ptx import Value

from ..worker import Worker
from .config import BackwardSm100


class TensorWorker(Worker):
    """`grad_q` counts dQ MMAs, `dkv` tiles, and the other pipelines steps."""

    config: Static[BackwardSm100]
    scores: Pipeline
    p: Pipeline
    dp: Pipeline
    ds: Pipeline
    grad_q: Pipeline
    dkv: Pipeline  # a tile's finished dK and dV
    finished: Pipeline
    tmem: int

    def columns(self, name: str) -> Value:
        return self.tmem + self.config.warp_layout.column(name, 0)

    def lane(self) -> Value:
        """The thread's lane of tensor memory: a key, or in `grad_q` a channel."""
        return cute.arch.thread_idx()[0] & (LANES - 1)

    def dq_mma_item(self, step_idx: Value, index: int) -> Value:
        return step_idx * len(self.config.first_chunks) + index
