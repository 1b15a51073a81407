"""What every role holds."""

import math
from collections.abc import Sequence
from typing import Any

from cutlass import cute

from cute_core import Record, Static
from cute_core.attention.invariant.fold import without_negative_zeros
from cute_core.attention.mask import NEGATED
from cute_core.attention.masking import apply_sign
from cute_core.attention.softmax import Arithmetic, Softmax
from cute_core.attention.variants import emit
from cute_core.device.gather import streaming
from cute_core.device.pipeline import Pipeline
from cute_core.device.score_tile import ScoreTile
from cute_core.fast_math import select
from cute_core.ptx import Value

from ..config import MlaConfig
from ..params import ANY_TILE, Params, Tile
from . import key_slots as key_slots


class Worker(Record):
    config: Static[MlaConfig]
    params: Params
    tiles: Pipeline
    missing: Pipeline  # for each tile: whether it needs a key that does not exist
    key_slots: Any  # a `Pipeline` that counts key blocks, if the kernel `sends_slots`

    def receive(self, tile_idx: Value) -> Tile:
        """The CTA's tile `tile_idx`; one that is not active ends the work."""
        self.tiles.wait(tile_idx)
        return self.reread(tile_idx)

    def reread(self, tile_idx: Value) -> Tile:
        """Read again a tile that this role has not freed yet, which saves registers."""
        return self.tiles.read(tile_idx, ANY_TILE)

    def empty_softmax(
        self, kind: type[Softmax], rows: int, scale: Value, lanes_per_row: int, **chip: Any
    ) -> Softmax:
        """A softmax before any key. `scale` is that of `Q @ K.T`, before the variant."""
        arithmetic = Arithmetic(**chip, unfused=self.config.invariant)
        arithmetic = arithmetic.for_p_dtype(self.config.mma_dtype, self.config.replaces_softmax)
        # The softmax needs a positive scale, and an all-zero input may have a descale of 0.
        size = cute.arch.fmax(cute.math.abs(scale), 1e-30, nan=True)
        return kind.empty(
            rows, emit.softmax_scale(self.params.variant, size), lanes_per_row, arithmetic
        )

    def last_whole(self, tile: Tile, scale: Value) -> Value:
        """The last block that needs no `mask_from`."""
        if not self.config.negates:
            return tile.last_whole
        return select(scale < 0.0, NEGATED, tile.last_whole)

    def scorer(self, tile: Tile, rows: Sequence[Value], scale: Value, block: Value) -> Any:
        """The variant, as a function of a block's `Q @ K.T`. Call this before waiting for QK."""
        places = [self.params.place(tile, row) for row in rows]
        change = emit.scorer(self.params.variant, tile.place, places, scale)
        return lambda qk: change(qk, block * self.config.tile_n)

    def initial_max_scores(self, rows: int) -> tuple[Value, ...]:
        """A sparse kernel keeps the largest of the thread's scores in each row."""
        return key_slots.initial_max_scores(rows if self.config.sparse else 0)

    def valid_keys(self, step: Value, first: Value, words: int) -> tuple[Value, ...]:
        """In a sparse kernel, a bit for each of a block's keys from the `first` on."""
        return key_slots.read_mask(self.key_slots, step, first, words) if self.config.sparse else ()

    def mask_topk(
        self,
        scores: ScoreTile,
        valid: tuple[Value, ...],
        softmax: Softmax,
        max_scores: tuple[Value, ...],
        last_whole: Value,
    ) -> tuple[ScoreTile, tuple[Value, ...]]:
        if self.config.negates:
            scores = apply_sign(scores, last_whole, keeps_hidden=False)
        return key_slots.mask_topk(scores, valid, softmax, max_scores)

    def key_policy(self: Any) -> Value:
        """The L2 policy for keys that are loaded by their slots."""
        return streaming(self.params.streams if self.config.sparse else True)

    def store_max_scores(
        self, tile_idx: Value, rows: list[Value], max_scores: tuple[Value, ...], missing: Value
    ) -> None:
        if max_scores:
            max_scores = tuple(select(missing, math.nan, max_score) for max_score in max_scores)
            key_slots.store_max_scores(self.params, self.reread(tile_idx), rows, max_scores)

    def mask_from(self, scores: ScoreTile, ends: Sequence[Value], last_whole: Value) -> ScoreTile:
        """Mask each row from its end on."""
        if self.config.negates:
            scores = apply_sign(scores, last_whole, keeps_hidden=self.params.variant is not None)
        return scores.keep([(0, end) for end in ends], emit.masked_value(self.params.variant))

    def apply_output_hook(
        self, tile: Tile, row: Value, values: Sequence[Value], channels: Any, factor: Value
    ) -> list[Value]:
        """Apply the variant's output hook to part of a final row."""
        if self.config.invariant:
            values = without_negative_zeros(values)
        place = self.params.place(tile, row)
        return emit.output(self.params.variant, tile.place, place, values, channels, factor)
