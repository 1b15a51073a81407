"""What every role holds, and the arithmetic between the products."""

from collections.abc import Sequence
from typing import Any

from cutlass import cute

from cute_core import Record, Static
from cute_core.fast_math import LOG2_E, exp2, select
from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.scores import ScoreTile
from cute_core.variants import emit

from .params import Params, Step, Tile, any_tile
from .scratch import ADDERS
from .spec import BackwardSpec


class Worker(Record):
    """Rings count on across tiles: `tiles`, `k` and `v` count tiles, and the others steps."""

    spec: Static[BackwardSpec]
    params: Params
    tiles: Ring
    k: Ring
    v: Ring
    q: Ring
    grad_out: Ring
    statistics: Ring  # a step's LSEs, then its deltas
    sums: Ring

    @classmethod
    def of(cls: Any, spec: BackwardSpec, params: Params, rings: dict[str, Ring], **own: Any) -> Any:
        wanted = {name: ring for name, ring in rings.items() if name in cls.__dataclass_fields__}
        return cls(spec, params, **wanted, **own)

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.reread(number)

    def reread(self, number: Value) -> Tile:
        """A tile that this role has not freed yet; that spares registers in between."""
        return self.tiles.read(number, any_tile(self.spec.variant))

    def piece_item(self, count: Value, piece: int, adder: Value) -> Value:
        """In `sums`, for the CTA's step number `count`."""
        return (count * len(self.spec.pieces(0)) + piece) * ADDERS + adder

    def weigh(
        self, number: Value, step: Step, rows: list[Value], products: ScoreTile, lses: Sequence
    ) -> tuple[ScoreTile, ...]:
        """The weights; then, if that differs, the derivative of each by its score alone.

        A row is a key of the tile, and a column a query of the step.
        """
        tile, variant = self.reread(number), self.params.variant
        if variant is None:
            scale = self.params.scale * LOG2_E
            found: tuple = (products.map(lambda x, _, i: exp2(x * scale - lses[i])),)
        else:
            found = self._weigh_variant(variant, tile, step, rows, products, lses)
        return self._masked(number, tile, step.block, rows, found)

    def _weigh_variant(
        self, variant: Any, tile: Tile, step: Step, rows: list, products: ScoreTile, lses: Sequence
    ) -> tuple[ScoreTile, ScoreTile]:
        places = [(tile.key + row, step.head) for row in rows]
        position = step.block * self.spec.block_queries + tile.shift
        weights, slopes, seen = emit.differentiate(
            variant, tile.place, places, products, position, self.params.scale
        )
        if not self.spec.weighs:
            weights = weights.map(lambda x, _, i: exp2((x - lses[i]) * LOG2_E))
            slopes = slopes.map(lambda x, r, i: x * weights.values[r][i])
        hidden = lambda x, r, i: select(seen.values[r][i], x, 0.0)  # noqa: E731
        return weights.map(hidden), slopes.map(hidden)

    @cute.jit
    def _masked(self, number: Value, tile: Tile, block: Value, rows: list, found: tuple) -> tuple:
        if (block > tile.blocks.last_whole) | (block < tile.blocks.first_whole):
            columns = self._columns(self.reread(number), block, rows)
            found = tuple([x.keep(columns, 0.0) for x in found])
        return found

    def _columns(self, tile: Tile, block: Value, rows: list[Value]) -> list[tuple[Value, Value]]:
        mask, first = self.params.transposed_mask, block * self.spec.block_queries
        columns = []
        for key in (tile.key + row for row in rows):
            start, stop = mask.columns(key - tile.shift, tile.blocks, first)
            columns.append((start, select(key < tile.keys.length, stop, 0)))
        return columns

    def differentiate(self, slopes: ScoreTile, gradients: ScoreTile, deltas: Sequence) -> ScoreTile:
        """The gradients of the scores, given the last of `weigh` and those of the weights."""
        if not self.spec.weighs:
            gradients = gradients.map(lambda x, _, i: x - deltas[i])
        return gradients.map(lambda x, r, i: x * slopes.values[r][i])
