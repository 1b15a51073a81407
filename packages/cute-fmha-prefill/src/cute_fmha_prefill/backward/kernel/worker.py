"""What every role holds, and the arithmetic between the products."""

from collections.abc import Sequence
from typing import Any

from cutlass import cute

from cute_core import Record, Static
from cute_core.attention.variants import emit
from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.fast_math import exp2, select
from cute_core.ptx import Value

from ..config import BackwardConfig
from ..params import Params, Step, Tile, any_tile
from ..scratch import DQ_REDUCERS
from .large_lse import LargeLses, has_large_lse


class Position(Record):
    """Where a role is in its work."""

    number: int  # counts the CTA's tiles
    step: Step
    count: int  # counts its steps


class Worker(Record):
    """Rings count on across tiles: `tiles`, `k` and `v` count tiles, and the others steps."""

    config: Static[BackwardConfig]
    params: Params
    tiles: Pipeline
    k: Pipeline
    v: Pipeline
    q: Pipeline
    grad_out: Pipeline
    statistics: Pipeline  # a step's LSEs, then its deltas
    dq_accum: Pipeline

    @classmethod
    def of(
        cls: Any, config: BackwardConfig, params: Params, pipelines: dict[str, Pipeline], **own: Any
    ) -> Any:
        wanted = {
            name: pipeline
            for name, pipeline in pipelines.items()
            if name in cls.__dataclass_fields__
        }
        return cls(config, params, **wanted, **own)

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.reread(number)

    def reread(self, number: Value) -> Tile:
        """A tile that this role has not freed yet; that spares registers in between."""
        return self.tiles.read(number, any_tile(self.config.variant))

    def piece_item(self, count: Value, piece: int, reducer: Value) -> Value:
        """In `dq_accum`, for the CTA's step number `count`."""
        return (count * len(self.config.dq_slices(0)) + piece) * DQ_REDUCERS + reducer

    def has_large_lse(self, count: Value) -> Value:
        """Whether any of a step's queries has one. Call this before waiting for the products."""
        if self.config.replaces_softmax:
            return False
        return has_large_lse(self.statistics.buffer(count), self.config.tile_m)

    def weigh(
        self, at: Position, rows: list[Value], products: ScoreTile, has_large_lse: Value
    ) -> tuple[ScoreTile, ...]:
        """The weights; then, if that differs, the derivative of each by its score alone.

        A row is a key of the tile, and a column a query of the step.
        """
        tile = self.reread(at.number)
        found: tuple[ScoreTile, ...]
        if self.config.replaces_softmax:
            found = self._apply_variant(at, rows, products)
        elif self.config.variant:
            found = self._weigh_variant(at, rows, products, has_large_lse)
        else:
            found = (self._exponentials(at, self._centred(at, products, has_large_lse)),)
        return self._masked(at.number, tile, at.step.block, rows, found)

    def of_queries(self, count: Value, statistic: int) -> list[Value]:
        """The LSE (0) or the delta (1) of each of the thread's columns."""
        raise NotImplementedError

    def _log2_scale(self) -> Value:
        return emit.softmax_scale(self.params.variant, self.params.log2_scale)

    def _exponentials(self, at: Position, scores: ScoreTile) -> ScoreTile:
        scale, lses = self._log2_scale(), self.of_queries(at.count, 0)
        return scores.map(lambda x, _, i: exp2(x * scale - lses[i]))

    @cute.jit
    def _weigh_variant(
        self, at: Position, rows: list, products: ScoreTile, has_large_lse: Value
    ) -> tuple:
        """The rare case has its own copy of the hooks: a branch after them would spill."""
        found = products, products
        if ~has_large_lse:
            found = self._softmax_of_variant(at, rows, products, is_rare=False)
        else:
            found = self._softmax_of_variant(at, rows, products, is_rare=True)
        return found

    def _softmax_of_variant(
        self, at: Position, rows: list, products: ScoreTile, is_rare: bool
    ) -> tuple[ScoreTile, ScoreTile]:
        scores, slopes = self._apply_variant(at, rows, products)
        weights = (
            self._large_lses(at).weights(scores) if is_rare else self._exponentials(at, scores)
        )
        return weights, slopes.map(lambda x, r, i: x * weights.values[r][i])

    def _apply_variant(
        self, at: Position, rows: list, products: ScoreTile
    ) -> tuple[ScoreTile, ScoreTile]:
        """The scores as the forward kernel has them, and their slopes."""
        tile, step = self.reread(at.number), at.step
        variant: Any = self.params.variant
        places = [(tile.key + row, step.head) for row in rows]
        position = step.block * self.config.tile_m + tile.shift
        scores, slopes, seen = emit.differentiate(
            variant, tile.place, places, products, position, self.params.scale
        )
        fill = emit.masked_value(variant)
        return (
            scores.map(lambda x, r, i: select(seen.values[r][i], x, fill)),
            slopes.map(lambda x, r, i: select(seen.values[r][i], x, 0.0)),
        )

    @cute.jit
    def _centred(self, at: Position, scores: ScoreTile, when: Value) -> ScoreTile:
        if when:
            scores = self._large_lses(at).centred(scores)
        return scores

    def _large_lses(self, at: Position) -> LargeLses:
        row = self.reread(at.number).row + at.step.block * self.config.tile_m
        start = self.params.scratch.large_lse_at(at.step.head, row)
        return LargeLses(self.statistics.buffer(at.count), start, self._log2_scale())

    @cute.jit
    def _masked(self, number: Value, tile: Tile, block: Value, rows: list, found: tuple) -> tuple:
        if (block > tile.blocks.last_whole) | (block < tile.blocks.first_whole):
            columns = self._columns(self.reread(number), block, rows)
            found = tuple([x.keep(columns, 0.0) for x in found])
        return found

    def _columns(self, tile: Tile, block: Value, rows: list[Value]) -> list[tuple[Value, Value]]:
        mask, first = self.params.transposed_mask, block * self.config.tile_m
        columns = []
        for key in (tile.key + row for row in rows):
            start, stop = mask.columns(key - tile.shift, tile.blocks, first)
            columns.append((start, select(key < tile.keys.length, stop, 0)))
        return columns

    def differentiate(self, slopes: ScoreTile, gradients: ScoreTile, deltas: Sequence) -> ScoreTile:
        """The gradients of the scores, given the last of `weigh` and those of the weights."""
        if not self.config.replaces_softmax:
            gradients = gradients.map(lambda x, _, i: x - deltas[i])
        return gradients.map(lambda x, r, i: x * slopes.values[r][i])
