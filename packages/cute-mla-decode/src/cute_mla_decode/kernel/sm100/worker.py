"""What the roles of the Blackwell kernel hold."""

from typing import Any

from cutlass import cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.device.sm100.tcgen05 import TensorCores
from cute_core.ptx import Value
from cute_core.runtime.tensors import E4M3, E5M2

from ..worker import Worker
from .config import ROWS, MlaSm100


class TensorWorker(Worker):
    """`tile_idx` counts the CTA's tiles, and `step` its key blocks.

    `q` counts tiles; `rotary`, `scores` and `p` count steps. `values` count halves of a block in a
    pair that `splits_keys`, and are otherwise `latent` again.
    """

    config: Static[MlaSm100]
    q: Pipeline
    latent: Pipeline
    rotary: Any  # a `Pipeline`, if keys have such channels
    values: Pipeline
    q_scales: Any  # a `Pipeline` that counts tiles, in a kernel that works `in_terms`
    keys: Any  # a `Pipeline` of pieces in tensor memory, in a kernel that `swaps_qk`
    scores: Pipeline
    p: Pipeline
    finished: Pipeline
    tmem: int

    def rank(self) -> Value:
        return cute.arch.block_idx()[0] & 1 if self.config.ctas > 1 else 0

    def latent_item(self, tiles: Value, step: Value, part: int) -> Value:
        """A part's item in `latent`. A Q that goes to tensor memory takes stages too.

        `tiles` is how many such Q came before.
        """
        return step * self.config.parts + tiles * self.config.q_items + part

    def cores(self) -> TensorCores:
        if self.config.in_terms:
            return TensorCores(E4M3, self.config.ctas, ROWS, a_dtype=E5M2)
        return TensorCores(self.config.dtype, self.config.ctas, ROWS)

    def column(self, name: str) -> Value:
        return self.tmem + self.config.warp_layout.column(name, 0)

    def scores_at(self, step: Value) -> Value:
        return self.tmem + self.config.warp_layout.column(
            "scores", step & (self.config.score_stages - 1)
        )

    def wait_loaded(
        self, pipeline: Pipeline, item: Value, gathered: bool, relays: bool = False
    ) -> None:
        """Wait until the tensor cores may read a loaded item.

        `cp.async` can signal only its own CTA, so a pair's second one `relays` what has landed.
        """
        pipeline.wait(item)
        if gathered:
            cute.arch.fence_proxy("async.shared", space="cta")
        if relays:
            pipeline.relay(item)
