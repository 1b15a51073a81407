"""What every role holds."""

from cute_core import Record, Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value

from .params import ANY_TILE, Params, Tile
from .spec import MlaSpec


class Worker(Record):
    spec: Static[MlaSpec]
    params: Params
    tiles: Ring

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.reread(number)

    def reread(self, number: Value) -> Tile:
        """A tile that this role has not freed yet; that spares registers in between."""
        return self.tiles.read(number, ANY_TILE)
