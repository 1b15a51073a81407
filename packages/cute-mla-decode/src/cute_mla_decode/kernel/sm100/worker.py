"""What the roles of the Blackwell kernel hold."""

from cutlass import cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.device.sm100.tcgen05 import TensorCores
from cute_core.ptx import Value

from ..worker import Worker
from .config import ROWS, MlaSm100


class TensorWorker(Worker):
    """`number` counts the CTA's tiles, and `step` its key blocks.

    `q` counts tiles; `rotary`, `scores` and `weights` count steps. A pair's `values` count halves
    of a block, and a lone CTA's are `latent` again.
    """

    config: Static[MlaSm100]
    q: Pipeline
    latent: Pipeline
    rotary: Pipeline
    values: Pipeline
    scores: Pipeline
    weights: Pipeline
    finished: Pipeline
    tmem: int

    def rank(self) -> Value:
        return cute.arch.block_idx()[0] & 1 if self.config.ctas > 1 else 0

    def latent_item(self, tiles: Value, step: Value, part: int) -> Value:
        """Queries that go to tensor memory take a block's stages too, once for each of `tiles`."""
        return (step + tiles if self.config.held_bytes else step) * self.config.parts + part

    def cores(self) -> TensorCores:
        return TensorCores(self.config.dtype, self.config.ctas, ROWS)

    def column(self, name: str) -> Value:
        return self.tmem + self.config.warp_layout.column(name, 0)

    def scores_at(self, step: Value) -> Value:
        return self.tmem + self.config.warp_layout.column("scores", step & (self.config.ctas - 1))

    def take(self, pipeline: Pipeline, item: Value, gathered: bool, relays: bool = False) -> None:
        """Wait until the tensor cores may read a loaded item.

        `cp.async` can signal only its own CTA, so a pair's second one `relays` what has landed.
        """
        pipeline.wait(item)
        if gathered:
            cute.arch.fence_proxy("async.shared", space="cta")
        if relays:
            pipeline.relay(item)
