"""A thread's share of a tile of scores, free of any accumulator layout."""

import math
from collections.abc import Callable
from typing import Any

from cutlass import cute

from .fast_math import select
from .mask import KeyBlocks, Mask
from .ptx import Value
from .record import Record, Static


class ScoreTile(Record):
    """`values[r][c]` is the score of the thread's row `r` at tile column `column + offsets[c]`."""

    values: tuple[tuple[float, ...], ...]
    column: int
    offsets: Static[tuple[int, ...]]
    sharers: Static[int]  # adjacent lanes that hold the rest of the same rows

    def map(self, function: Callable[[Value, int, int], Value]) -> "ScoreTile":
        """Apply `function(score, row, column offset)` to every score."""
        values = tuple(
            tuple(function(score, r, c) for score, c in zip(row, self.offsets, strict=True))
            for r, row in enumerate(self.values)
        )
        return self.replace(values=values)

    def piece(self, start: int, stop: int) -> "ScoreTile":
        """The thread's columns number `start` up to `stop`."""
        values = tuple(row[start:stop] for row in self.values)
        return self.replace(values=values, offsets=self.offsets[start:stop])

    def up_to(self, last_columns: list[Value]) -> "ScoreTile":
        limits = [last - self.column for last in last_columns]
        return self.map(lambda score, r, c: select(limits[r] >= c, score, -math.inf))

    def from_on(self, first_columns: list[Value]) -> "ScoreTile":
        limits = [first - self.column for first in first_columns]
        return self.map(lambda score, r, c: select(limits[r] <= c, score, -math.inf))


@cute.jit
def apply_mask(
    scores: ScoreTile, mask: Mask, positions: Any, blocks: KeyBlocks, block: Value, size: int
) -> ScoreTile:
    """Mask key block `block`; `positions` are the key positions of the thread's rows."""
    if block > blocks.last_whole:
        scores = scores.up_to([mask.last_key(p, blocks.end) - block * size for p in positions])
    if block < blocks.first_whole:
        scores = scores.from_on([mask.first_key(p) - block * size for p in positions])
    return scores
