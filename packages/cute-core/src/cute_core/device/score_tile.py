"""A thread's part of a tile of S or P, independent of any accumulator layout."""

import math
from collections.abc import Callable, Sequence

from cutlass import Int32

from ..fast_math import divide, maximum, minimum, select
from ..ptx import Value, asm
from ..record import Record, Static


def _bits_from(bit: Value) -> Value:
    """A mask of the bits from `bit` up. PTX shifts saturate, so it is zero from 32 on."""
    return asm("shl.b32 $0, $1, $2;", -1, maximum(bit, 0), returns=[Int32], pure=True)[0]


class ScoreTile(Record):
    """For each of the thread's rows, `run` adjacent columns in every `period`, from `column` on."""

    values: tuple[tuple[float, ...], ...]
    column: int
    lanes_per_row: Static[int]  # adjacent lanes that hold the rest of the same rows
    run: Static[int] = 1
    period: Static[int] = 1

    def map(self, function: Callable[[Value, int, int], Value]) -> "ScoreTile":
        """Apply `function(score, row, index in the row)` to every score."""
        values = tuple(
            tuple(function(score, r, i) for i, score in enumerate(row))
            for r, row in enumerate(self.values)
        )
        return self.replace(values=values)

    def offset(self, index: int) -> int:
        """The distance from `column` to the column of a row's value number `index`."""
        return index // self.run * self.period + index % self.run

    def keep(self, columns: Sequence[tuple[Value, Value]], fill: float = -math.inf) -> "ScoreTile":
        """Set to `fill` all but each row's `(start, stop)` range of columns.

        The ranges become bit masks, which the assembler moves into predicates seven at a time.
        """
        words = []
        for row, bounds in zip(self.values, columns, strict=True):
            start, stop = map(self._held_before, bounds)
            firsts = range(0, len(row), 32)
            words.append([_bits_from(start - i) & ~_bits_from(stop - i) for i in firsts])
        return self.keep_bits(words, fill)

    def keep_bits(self, words: Sequence[Sequence[Value]], fill: float) -> "ScoreTile":
        """Each row's `words` have a bit for each of its scores."""
        return self.map(lambda s, r, i: select(words[r][i // 32] >> i % 32 & 1 != 0, s, fill))

    def negated(self, keeps_hidden: bool) -> "ScoreTile":
        """With `keeps_hidden`, scores that a variant has masked stay masked."""
        if keeps_hidden:
            return self.map(lambda score, *_: select(score == -math.inf, score, -score))
        return self.map(lambda score, *_: -score)

    def _held_before(self, column: Value) -> Value:
        periods, rest = divide(maximum(column - self.column, 0), self.period)
        return periods * self.run + minimum(rest, self.run)
