"""What every role holds, and the arithmetic of P and dS."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, const_expr, cute

from cute_core import Record, Static
from cute_core.attention.predicate import Predicate
from cute_core.attention.variants import emit
from cute_core.attention.variants.program import parse
from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.fast_math import exp2, select
from cute_core.ptx import Value

from ..config import BackwardConfig
from ..params import Params, Step, Tile, any_tile
from .large_lse import LargeLses, any_marked, load_marks

#: The two halves of a stage of `statistics`.
LSE = 0
DELTA = 1


class Position(Record):
    """Where a role is in its work."""

    tile_idx: int  # counts the CTA's tiles
    step: Step
    step_idx: int  # counts its steps


class Worker(Record):
    """The base of every role.

    Pipelines count on across tiles: `tiles`, `k` and `v` count tiles (`tile_idx`), and the others
    steps (`step_idx`).
    """

    config: Static[BackwardConfig]
    params: Params
    tiles: Pipeline
    k: Pipeline
    v: Pipeline
    statistics: Pipeline  # a step's LSEs, then its deltas

    @property
    def first_channel(self) -> Value:
        """Of the gradients that this launch gives."""
        return self.params.first_channel if self.config.is_sliced else 0

    @property
    def learned_loads(self) -> int:
        return 0 if self.params.variant is None else self.params.variant.program.learned_loads

    def receive(self, tile_idx: Value) -> Tile:
        """The CTA's tile `tile_idx`; one that is not active ends the work."""
        self.tiles.wait(tile_idx)
        return self.reread(tile_idx)

    def reread(self, tile_idx: Value) -> Tile:
        """Read again a tile that this role has not freed yet, which saves registers."""
        return self.tiles.read(tile_idx, any_tile(self.config.variant, self.config.block_sparse))

    def has_large_lse(self, step_idx: Value) -> Value:
        """Whether any of a step's queries has a large LSE. Call this before waiting for S."""
        if self.config.replaces_softmax:
            return False
        return any_marked(load_marks(self.statistics.buffer(step_idx), self.config.tile_m))

    def compute_p(
        self, at: Position, rows: list[Value], qk: ScoreTile, has_large_lse: Value, lses: tuple = ()
    ) -> tuple[ScoreTile, ...]:
        """`(P, its derivative by K @ Q.T)`, or only `(P,)` without a variant: they are equal.

        A row is a key of the tile, and a column a query of the step. Between the two come P's
        derivatives by the entries of the variant's learned tensors, for `add_gradients`. The
        first columns' `lses` may be loaded already.
        """
        tile = self.reread(at.tile_idx)
        p_and_slopes: tuple[ScoreTile, ...]
        if self.config.replaces_softmax:
            p_and_slopes = self._apply_variant(at, rows, qk)
        elif parse(self.config.variant).changes_every_block:
            p_and_slopes = self._p_of_variant(at, rows, qk, has_large_lse)
        else:
            p_and_slopes = (self._exponentials(at, *self._centred(at, qk, lses, has_large_lse)),)
        if emit.has_predicate(self.params.variant):
            p_and_slopes = self._by_predicate(at, rows, p_and_slopes)
        return self._masked(at.tile_idx, tile, at.step, rows, p_and_slopes)

    def is_listed(self, step: Step) -> Value:
        """Whether the step sees this CTA's keys at all. It may be listed for the other's alone."""
        return step.entry is None or self.config.ctas == 1 or step.entry.is_listed(self.rank())

    def rank(self) -> Value:
        """This CTA's rank in its pair; 0 for a single CTA."""
        return cute.arch.block_idx()[0] & (self.config.ctas - 1)

    def query_statistics(self, step_idx: Value, statistic: int) -> list[Value]:
        """The `LSE` or the `DELTA` of each of the thread's columns."""
        raise NotImplementedError

    def all_lses(self, step_idx: Value, loaded: Sequence[Value]) -> Sequence[Value]:
        """Those of the thread's columns, of which the first may be `loaded` already."""
        return self.query_statistics(step_idx, LSE)

    def _log2_scale(self) -> Value:
        return emit.softmax_scale(self.params.variant, self.params.log2_scale)

    def _exponentials(self, at: Position, scores: ScoreTile, lses: Sequence = ()) -> ScoreTile:
        scale = self._log2_scale()
        lses = self.all_lses(at.step_idx, lses)
        return scores.map(lambda x, _, i: exp2(x * scale - lses[i]))

    @cute.jit
    def _p_of_variant(self, at: Position, rows: list, qk: ScoreTile, has_large_lse: Value) -> tuple:
        """P and its derivative. A large LSE has its own copy of the hooks, or they would spill."""
        p_and_slopes = (qk,) * (2 + self.learned_loads)
        if ~has_large_lse:
            p_and_slopes = self._softmax_of_variant(at, rows, qk, is_rare=False)
        else:
            p_and_slopes = self._softmax_of_variant(at, rows, qk, is_rare=True)
        return p_and_slopes

    def _softmax_of_variant(
        self, at: Position, rows: list, qk: ScoreTile, is_rare: bool
    ) -> tuple[ScoreTile, ...]:
        scores, *slopes = self._apply_variant(at, rows, qk)
        p = (
            self._large_lses(at).probabilities(scores)
            if is_rare
            else self._exponentials(at, scores)
        )
        return p, *[slope.map(lambda x, r, i: x * p.values[r][i]) for slope in slopes]

    def _apply_variant(self, at: Position, rows: list, qk: ScoreTile) -> tuple[ScoreTile, ...]:
        """The scores as the forward kernel has them, and their derivatives."""
        tile = self.reread(at.tile_idx)
        step = at.step
        variant: Any = self.params.variant
        places = [(tile.key + row, step.head) for row in rows]
        position = step.block * self.config.tile_m + tile.shift
        scores, slopes, seen = emit.differentiate(
            variant, tile.place, places, qk, position, self.params.scale
        )
        fill = emit.masked_value(variant)
        return (
            scores.map(lambda x, r, i: select(seen.values[r][i], x, fill)),
            *[slope.map(lambda x, r, i: select(seen.values[r][i], x, 0.0)) for slope in slopes],
        )

    @cute.jit
    def _centred(self, at: Position, scores: ScoreTile, lses: tuple, when: Value) -> tuple:
        if when:
            scores = self._large_lses(at).centred(scores)
            if const_expr(len(lses) > 0):  # this branch needed their registers
                lses = tuple(self.query_statistics(at.step_idx, LSE)[: len(lses)])
        return scores, lses

    def _large_lses(self, at: Position) -> LargeLses:
        row = self.reread(at.tile_idx).row + at.step.block * self.config.tile_m
        start = self.params.scratch.large_lse_at(at.step.head, row)
        return LargeLses(self.statistics.buffer(at.step_idx), start, self._log2_scale())

    def _by_predicate(self, at: Any, rows: list, p_and_slopes: tuple) -> tuple:
        tile: Any = self.reread(at.tile_idx)
        variant: Any = self.params.variant
        places = tuple((tile.key + row, at.step.head) for row in rows)
        position = at.step.block * self.config.tile_m + tile.shift
        predicate = Predicate(
            variant, tile.place, places, position, self.config.tile_m, transposed=True
        )
        return predicate.apply(p_and_slopes, 0.0, at.step.entry.is_partial(self.rank()))

    @cute.jit
    def _masked(
        self, tile_idx: Value, tile: Tile, step: Step, rows: list, p_and_slopes: tuple
    ) -> tuple:
        if self._needs_mask(tile, step):
            columns = self._columns(self.reread(tile_idx), step, rows)
            p_and_slopes = tuple([x.keep(columns, 0.0) for x in p_and_slopes])
        return p_and_slopes

    def _needs_mask(self, tile: Tile, step: Step) -> Value:
        is_edge = (step.block > tile.blocks.last_whole) | (step.block < tile.blocks.first_whole)
        return select(self.is_listed(step), is_edge, True)

    def _columns(self, tile: Tile, step: Step, rows: list[Value]) -> list[tuple[Value, Value]]:
        mask = self.params.transposed_mask
        first = step.block * self.config.tile_m
        if self.config.ctas > 1:
            # The shuffle changes nothing, but keeps Blackwell's assembler from masking every step.
            rows = [cute.arch.shuffle_sync(row, cute.arch.lane_idx()) for row in rows]
        columns = []
        for key in (tile.key + row for row in rows):
            start, stop = mask.columns(key - tile.shift, tile.blocks, first)
            stop = select(self.is_listed(step), stop, 0)
            columns.append((start, select(key < tile.keys.length, stop, 0)))
        return columns

    def compute_ds(self, slopes: ScoreTile, grad_p: ScoreTile, deltas: Sequence) -> ScoreTile:
        """`dS = slopes * (dP - delta)`, where `slopes` is the last result of `compute_p`."""
        if not self.config.replaces_softmax:
            grad_p = grad_p.map(lambda x, _, i: x - deltas[i])
        return grad_p.map(lambda x, r, i: x * slopes.values[r][i])

    def add_gradients(
        self,
        at: Position,
        rows: list[Value],
        partials: Sequence[ScoreTile],
        grad_p: ScoreTile,
        deltas: Sequence,
        when: Value = True,
    ) -> None:
        """To the variant's learned tensors. `partials` are the middle results of `compute_p`.

        Of several warps that have the same scores, `when` must hold for one.
        """
        tile = self.reread(at.tile_idx)
        variant: Any = self.params.variant
        emit.add_gradients(
            variant,
            tile.place,
            rows=[(tile.key + row, at.step.head) for row in rows],
            position=at.step.block * self.config.tile_m + tile.shift,
            gradients=[self.compute_ds(partial, grad_p, deltas) for partial in partials],
            when=Boolean(when) & (self.first_channel == 0),
        )
