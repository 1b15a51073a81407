"""What Hopper's roles hold."""

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.ptx import Value

from ...scratch import DQ_REDUCERS, STATISTICS_BYTES
from ..worker import Worker
from .config import BackwardSm90


class WorkerSm90(Worker):
    config: Static[BackwardSm90]
    q: Pipeline
    grad_out: Pipeline
    dq_accum: Pipeline

    def entry_at(self, step_idx: Value) -> Value:
        """With a block mask, a step's entry follows its statistics in shared memory."""
        return self.statistics.buffer(step_idx) + self.config.tile_m * STATISTICS_BYTES

    def dq_item(self, step_idx: Value, index: int, reducer: Value) -> Value:
        """The item of the `dq_accum` pipeline that carries one slice of a step's dQ."""
        return (step_idx * len(self.config.dq_slices(0)) + index) * DQ_REDUCERS + reducer
