"""What every role holds."""

from collections.abc import Callable

from cutlass import cute

from cute_core import Record, Static
from cute_core.attention.masking import apply_mask
from cute_core.attention.softmax import Arithmetic
from cute_core.attention.variants import emit
from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.ptx import Value

from ..config import ForwardConfig
from ..params import Params, Tile, any_tile


class Worker(Record):
    """Rings count on across tiles: `tiles` counts tiles, `q` slabs, `k` and `v` key blocks."""

    config: Static[ForwardConfig]
    params: Params
    tiles: Pipeline
    q: Pipeline
    k: Pipeline
    v: Pipeline
    missing: Pipeline  # for each tile: whether it needs a key that does not exist

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.reread(number)

    def reread(self, number: Value) -> Tile:
        """A tile that this role has not freed yet; that spares registers in between."""
        return self.tiles.read(number, any_tile(self.config))

    def finished_tile(self, number: Value) -> tuple[Tile, Value]:
        """And whether it lacks a key. The role that finishes its rows frees it here."""
        found = self.reread(number), self.missing.receive_flag(number)
        self.tiles.done(number)
        return found

    def landed(self, pipeline: Pipeline, step: Value) -> None:
        """Wait until the tensor cores may read a block of keys or values."""
        pipeline.wait(step)
        if self.config.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")

    def arithmetic(self, chips: Arithmetic) -> Arithmetic:
        return chips.for_p_dtype(self.config.p_dtype, self.config.replaces_softmax)

    def softmax_scale(self, tile: Tile) -> Value:
        return emit.softmax_scale(self.params.variant, self.params.scale_of(tile))

    def finisher(self, tile: Tile, rows: list[Value]) -> Callable[[ScoreTile, Value], ScoreTile]:
        """What turns a key block's products into scores: the variant, then the mask.

        Call this before waiting for the products, as it loads what the variant needs for a row.
        """
        params, size, places = (
            self.params,
            self.config.tile_n,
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
            signed=self.config.negates,
            keeps_hidden=params.variant is not None,
        )

    def place(self, tile: Tile, row: Value) -> tuple[Value, Value]:
        """A row's position among the keys, and its head."""
        token, head = self.params.pack.divide(row)
        return tile.position + token, tile.head + head

    def rank(self) -> Value:
        """This CTA's place among those that share its tiles."""
        return cute.arch.block_idx()[0] & 1 if self.config.ctas > 1 else 0

    def q_tile_of(self, tile: Tile, q_tile: Value) -> Tile:
        """One of this CTA's slabs of query rows."""
        if self.config.parts == 1:
            return tile
        return tile.part(
            self.rank() * self.config.q_tiles + q_tile, self.params.q.tokens, self.params.pack.value
        )
