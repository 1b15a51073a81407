"""What every role holds."""

from cute_core import Record, Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value

from ..params import ANY_TILE, Params, Tile
from .spec import PrefillSm90


class Worker(Record):
    """The `tiles` and `q` rings count tiles; `k` and `v` count key blocks, on across tiles."""

    spec: Static[PrefillSm90]
    params: Params
    tiles: Ring
    q: Ring
    k: Ring
    v: Ring

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.tiles.read(number, ANY_TILE)
