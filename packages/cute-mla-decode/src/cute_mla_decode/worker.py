"""What every role holds."""

import math
from collections.abc import Sequence
from typing import Any

from cutlass import cute

from cute_core import Record, Static
from cute_core.fast_math import select
from cute_core.mask import NEGATED
from cute_core.pipeline import Ring
from cute_core.ptx import Value
from cute_core.scores import ScoreTile, apply_sign
from cute_core.softmax import Arithmetic, Softmax
from cute_core.variants import emit

from .params import ANY_TILE, Params, Tile
from .sparse import picks
from .spec import MlaSpec


class Worker(Record):
    spec: Static[MlaSpec]
    params: Params
    tiles: Ring
    missing: Ring  # for each tile: whether it needs a key that does not exist
    picks: Any  # a `Ring` that counts key blocks, if the kernel is sparse

    def receive(self, number: Value) -> Tile:
        """The CTA's tile `number`; one that is not active ends the work."""
        self.tiles.wait(number)
        return self.reread(number)

    def reread(self, number: Value) -> Tile:
        """A tile that this role has not freed yet; that spares registers in between."""
        return self.tiles.read(number, ANY_TILE)

    def empty_softmax(
        self, kind: type[Softmax], rows: int, scale: Value, sharers: int, **chip: Any
    ) -> Softmax:
        """For products of that `scale`, before the variant."""
        arithmetic = Arithmetic(**chip).for_weights(self.spec.dtype, self.spec.weighs)
        # The softmax needs a positive scale, and an all-zero input may have a descale of 0.
        size = cute.arch.fmax(cute.math.abs(scale), 1e-30, nan=True)
        return kind.empty(rows, emit.softmax_scale(self.params.variant, size), sharers, arithmetic)

    def last_whole(self, tile: Tile, scale: Value) -> Value:
        """Later blocks go through `before`."""
        if not self.spec.negates:
            return tile.last_whole
        return select(scale < 0.0, NEGATED, tile.last_whole)

    def scorer(self, tile: Tile, rows: Sequence[Value], scale: Value, block: Value) -> Any:
        """The variant, as a function of a block's products. Call this before waiting for them."""
        places = [self.params.place(tile, row) for row in rows]
        change = emit.scorer(self.params.variant, tile.place, places, scale)
        return lambda products: change(products, block * self.spec.block_keys)

    def no_tops(self, rows: int) -> tuple[Value, ...]:
        """A sparse kernel keeps the largest of the thread's scores in each row."""
        return picks.no_tops(rows if self.spec.sparse else 0)

    def valid_keys(self, step: Value, first: Value, words: int) -> tuple[Value, ...]:
        """In a sparse kernel, a bit for each of a block's keys from the `first` on."""
        return picks.read_mask(self.picks, step, first, words) if self.spec.sparse else ()

    def report(
        self, number: Value, rows: list[Value], tops: tuple[Value, ...], missing: Value
    ) -> None:
        if tops:
            tops = tuple(select(missing, math.nan, top) for top in tops)
            picks.report_tops(self.params, self.reread(number), rows, tops)

    def before(self, scores: ScoreTile, ends: Sequence[Value], last_whole: Value) -> ScoreTile:
        """Mask each row from its end on."""
        if self.spec.negates:
            scores = apply_sign(scores, last_whole, keeps_hidden=self.params.variant is not None)
        return scores.keep([(0, end) for end in ends], emit.masked_value(self.params.variant))

    def hooked(
        self, tile: Tile, row: Value, values: Sequence[Value], channels: Any, factor: Value
    ) -> list[Value]:
        """Part of a final output, after the variant."""
        place = self.params.place(tile, row)
        return emit.output(self.params.variant, tile.place, place, values, channels, factor)
