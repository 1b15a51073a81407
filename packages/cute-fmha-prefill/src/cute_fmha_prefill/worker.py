"""What every role holds."""

from cutlass import cute

from cute_core import Record, Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value

from .params import Params, Tile, any_tile
from .spec import PrefillSpec


class Worker(Record):
    """Rings count on across tiles: `tiles` counts tiles, `q` slabs, `k` and `v` key blocks."""

    spec: Static[PrefillSpec]
    params: Params
    tiles: Ring
    q: Ring
    k: Ring
    v: Ring

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.reread(number)

    def reread(self, number: Value) -> Tile:
        """A tile that this role has not freed yet; that spares registers in between."""
        return self.tiles.read(number, any_tile(self.spec.serves))

    def landed(self, ring: Ring, step: Value) -> None:
        """Wait until the tensor cores may read a block of keys or values."""
        ring.wait(step)
        if self.spec.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")

    def rank(self) -> Value:
        """This CTA's place among those that share its tiles."""
        return cute.arch.block_idx()[0] & 1 if self.spec.ctas > 1 else 0

    def slab_of(self, tile: Tile, slab: Value) -> Tile:
        """One of this CTA's slabs of query rows."""
        if self.spec.parts == 1:
            return tile
        return tile.part(
            self.rank() * self.spec.slabs + slab, self.params.q.tokens, self.params.pack.value
        )
