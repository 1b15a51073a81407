"""Applies a block mask's predicate to a tile of scores, in a kernel."""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from ..device.score_tile import ScoreTile
from ..fast_math import select
from ..ptx import Value, asm
from ..record import Record, Static
from .variants import emit
from .variants.arguments import Arguments, Place

_WORD, _HALF_WORD = 32, 16  # bits


class Predicate(Record):
    variant: Arguments | None
    place: Place | None
    rows: tuple[tuple[int, int], ...]  # (position, head); if `transposed`, (key, head)
    first: int  # the key of column 0; if `transposed`, its position
    block: Static[int]  # columns; a mask's blocks start where the kernel's do
    transposed: Static[bool] = False

    @cute.jit
    def apply(self, tiles: tuple, fill: Any, is_partial: Value) -> tuple:
        """In a partial block, set what it hides to `fill`, in each of the `tiles`."""
        if is_partial:
            tiles = self._hide(tiles, fill)
        return tiles

    def _hide(self, tiles: tuple[ScoreTile, ...], fill: float) -> tuple[ScoreTile, ...]:
        like = tiles[0]
        if like.lanes_per_row == 1 and len(like.values[0]) >= _WORD:
            words = self._bits(like)
            return tuple(tile.keep_bits(words, fill) for tile in tiles)
        sees = self._sees(like, skipped=0)
        hidden = [[list(row) for row in tile.values] for tile in tiles]
        # A column at a time, or what its rows share would wait in registers for the last row.
        for i, row in product(range(len(like.values[0])), range(len(like.values))):
            seen = sees(row, i)
            for values in hidden:
                values[row][i] = _select_in_place(seen, values[row][i], fill)
        return tuple(like.replace(values=tuple(map(tuple, values))) for values in hidden)

    def _sees(self, like: ScoreTile, skipped: Value) -> Callable[[int, int], Value]:
        first = self.first + skipped
        return emit.predicate(
            self.variant, self.place, self.rows, like, first, self.block, self.transposed
        )

    def _flags(self, like: ScoreTile, skipped: Value) -> tuple:
        sees = self._sees(like, skipped)
        return like.map(lambda _, row, i: sees(row, i)).values

    @cute.jit
    def _bits(self, like: ScoreTile) -> tuple:
        """For Blackwell's long rows. Without a loop the loads would spill, and the assembler would
        turn the branch into predicates, which cost full blocks their issue slots.
        """
        count = len(like.values[0])
        piece = like.replace(values=tuple([row[:_HALF_WORD] for row in like.values]))
        words = tuple([(Int32(0),) * (count // _WORD) for _ in like.values])
        for skipped in cutlass.range(0, like.offset(count), like.offset(_HALF_WORD), unroll=1):
            words = tuple(map(_shifted_in, words, self._flags(piece, skipped)))
        return words


def _select_in_place(seen: Value, score: Value, fill: float) -> Value:
    """The compiler would split `select` into one for each term of `seen`, and hold their flags."""
    return asm("selp.f32 $0, $1, $2, $3;", score, Float32(fill), seen, returns=[Float32])[0]


def _shifted_in(words: tuple[Value, ...], flags: tuple[Value, ...]) -> tuple[Value, ...]:
    """A row's bits move down by half a word, and the `flags` become the last."""
    new = reduce(operator.or_, (select(x, Int32(1 << i), Int32(0)) for i, x in enumerate(flags)))
    pairs = zip(words, (*words[1:], new), strict=True)
    return tuple(low >> _HALF_WORD & 0xFFFF | high << _HALF_WORD for low, high in pairs)
