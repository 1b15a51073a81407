"""What every role holds."""

from collections.abc import Callable

from cutlass import cute

from cute_core import Record, Static
from cute_core.attention.masking import apply_mask
from cute_core.attention.predicate import Predicate
from cute_core.attention.softmax import Arithmetic
from cute_core.attention.variants import emit
from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.ptx import Value

from ..config import ForwardConfig
from ..params import Params, Tile, any_tile


class Worker(Record):
    """The base of every role.

    Pipelines count on across tiles: `tiles` counts tiles (`tile_idx`), `q` Q tiles, and `k` and `v`
    key blocks (`step`).
    """

    config: Static[ForwardConfig]
    params: Params
    tiles: Pipeline
    q: Pipeline
    k: Pipeline
    v: Pipeline
    missing: Pipeline  # for each tile: whether it needs a key that does not exist

    def receive(self, tile_idx: Value) -> Tile:
        """The CTA's tile `tile_idx`; one that is not active ends the work."""
        self.tiles.wait(tile_idx)
        return self.reread(tile_idx)

    def reread(self, tile_idx: Value) -> Tile:
        """Read again a tile that this role has not freed yet, which saves registers."""
        return self.tiles.read(tile_idx, any_tile(self.config))

    def finished_tile(self, tile_idx: Value) -> tuple[Tile, Value]:
        """Read the tile a last time and free it. Also returns whether it lacks a key."""
        found = self.reread(tile_idx), self.missing.receive_flag(tile_idx)
        self.tiles.done(tile_idx)
        return found

    def wait_loaded(self, pipeline: Pipeline, step: Value) -> None:
        """Wait until the tensor cores may read a block of keys or values."""
        pipeline.wait(step)
        if self.config.gathers:
            cute.arch.fence_proxy("async.shared", space="cta")

    def arithmetic(self, base: Arithmetic) -> Arithmetic:
        base = base._replace(unfused=self.config.invariant)
        return base.for_p_dtype(self.config.p_dtype, self.config.replaces_softmax)

    def softmax_scale(self, tile: Tile) -> Value:
        return emit.softmax_scale(self.params.variant, self.params.scale_of(tile))

    def score_function(
        self, tile: Tile, rows: list[Value], block: Value
    ) -> Callable[[ScoreTile], ScoreTile]:
        """The function that turns a block's `Q @ K.T` into scores: the variant, then the mask.

        Call this before waiting for QK, as it loads a list's entry and what the variant needs.
        """
        params = self.params
        size = self.config.tile_n
        places = [self.place(tile, r) for r in rows]
        change = emit.scorer(params.variant, tile.place, places, params.scale_of(tile))
        positions = [position for position, _ in places]
        fill = emit.masked_value(params.variant)
        if self.config.block_sparse:
            entry = params.entry(tile, block)
            block = entry.block

        def apply_hooks(qk: ScoreTile) -> ScoreTile:
            scores = change(qk, block * size)
            if not emit.has_predicate(params.variant):
                return scores
            predicate = Predicate(params.variant, tile.place, tuple(places), block * size, size)
            return predicate.apply((scores,), fill, entry.is_partial())[0]

        return lambda qk: apply_mask(
            apply_hooks(qk),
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
        """This CTA's rank in its pair; 0 for a single CTA."""
        return cute.arch.block_idx()[0] & 1 if self.config.ctas > 1 else 0

    def q_tile_of(self, tile: Tile, q_tile: Value) -> Tile:
        """The part of `tile` that is this CTA's Q tile number `q_tile`."""
        if self.config.parts == 1:
            return tile
        return tile.part(
            self.rank() * self.config.q_tiles + q_tile, self.params.q.tokens, self.params.pack.value
        )
