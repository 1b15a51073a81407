"""What every role holds."""

from collections.abc import Callable

from cutlass import cute

from cute_core import Record, Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.scores import ScoreTile, apply_mask
from cute_core.softmax import Arithmetic
from cute_core.variants import emit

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
    missing: Ring  # for each tile: whether it needs a key that does not exist

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.reread(number)

    def reread(self, number: Value) -> Tile:
        """A tile that this role has not freed yet; that spares registers in between."""
        return self.tiles.read(number, any_tile(self.spec))

    def finished_tile(self, number: Value) -> tuple[Tile, Value]:
        """And whether it lacks a key. The role that finishes its rows frees it here."""
        found = self.reread(number), self.missing.receive_flag(number)
        self.tiles.done(number)
        return found

    def landed(self, ring: Ring, step: Value) -> None:
        """Wait until the tensor cores may read a block of keys or values."""
        ring.wait(step)
        if self.spec.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")

    def arithmetic(self, chips: Arithmetic) -> Arithmetic:
        return chips.for_weights(self.spec.weight_dtype, self.spec.weighs)

    def softmax_scale(self, tile: Tile) -> Value:
        return emit.softmax_scale(self.params.variant, self.params.scale_of(tile))

    def finisher(self, tile: Tile, rows: list[Value]) -> Callable[[ScoreTile, Value], ScoreTile]:
        """What turns a key block's products into scores: the variant, then the mask.

        Call this before waiting for the products, as it loads what the variant needs for a row.
        """
        params, size, places = (
            self.params,
            self.spec.block_keys,
            [self.place(tile, r) for r in rows],
        )
        change = emit.scorer(params.variant, tile.place, places, params.scale_of(tile))
        positions, fill = [position for position, _ in places], emit.masked_value(params.variant)
        return lambda products, block: apply_mask(
            change(products, block * size),
            params.keys.mask,
            positions,
            tile.blocks,
            block,
            size,
            fill,
            signed=self.spec.negates,
            keeps_hidden=params.variant is not None,
        )

    def place(self, tile: Tile, row: Value) -> tuple[Value, Value]:
        """A row's position among the keys, and its head."""
        token, head = self.params.pack.divide(row)
        return tile.position + token, tile.head + head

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
