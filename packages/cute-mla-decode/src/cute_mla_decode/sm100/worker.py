"""What the roles of the Blackwell kernel hold."""

from cutlass import cute

from cute_core import Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.sm100.tcgen05 import TensorCores

from ..worker import Worker
from .spec import ROWS, MlaSm100


class TensorWorker(Worker):
    """`number` counts the CTA's tiles, and `step` its key blocks.

    `q` counts tiles; `rotary`, `scores` and `weights` count steps. A pair's `values` count halves
    of a block, and a lone CTA's are `latent` again.
    """

    spec: Static[MlaSm100]
    q: Ring
    latent: Ring
    rotary: Ring
    values: Ring
    scores: Ring
    weights: Ring
    finished: Ring
    tmem: int

    def rank(self) -> Value:
        return cute.arch.block_idx()[0] & 1 if self.spec.ctas > 1 else 0

    def latent_item(self, tiles: Value, step: Value, part: int) -> Value:
        """Queries that go to tensor memory take a block's stages too, once for each of `tiles`."""
        return (step + tiles if self.spec.held_bytes else step) * self.spec.parts + part

    def cores(self) -> TensorCores:
        return TensorCores(self.spec.dtype, self.spec.ctas, ROWS)

    def column(self, name: str) -> Value:
        return self.tmem + self.spec.team.column(name, 0)

    def scores_at(self, step: Value) -> Value:
        return self.tmem + self.spec.team.column("scores", step & (self.spec.ctas - 1))

    def take(self, ring: Ring, item: Value, gathered: bool, relays: bool = False) -> None:
        """Wait until the tensor cores may read a loaded item.

        `cp.async` can signal only its own CTA, so a pair's second one `relays` what has landed.
        """
        ring.wait(item)
        if gathered:
            cute.arch.fence_proxy("async.shared", space="cta")
        if relays:
            ring.relay(item)
