"""The only code that knows which thread holds which element of a WGMMA accumulator.

A warp holds 16 rows. Lane `l` has rows `l // 4` and `l // 4 + 8`, and in every eight columns the
two from `2 * (l % 4)`. Register `4 * g + 2 * r + c` is row `r`, column `c` of column group `g`.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Int64, cute

from ..fast_math import select
from ..ptx import Value, pack_all, store_global
from ..scores import ScoreTile
from ..tma import ELEMENT_BYTES

SHARERS = 4
WARP_ROWS = 16


def rows_of(warp: Value) -> list[Value]:
    """The thread's two rows in a tile whose first rows belong to warp 0."""
    first = warp * WARP_ROWS + (cute.arch.lane_idx() >> 2)
    return [first, first + 8]


def leads_row() -> Value:
    """True in one of the lanes that share a row."""
    return cute.arch.lane_idx() & 3 == 0


def row_of(register: int) -> int:
    return register >> 1 & 1


def _row(accumulator: Sequence[Value], row: int) -> tuple[Value, ...]:
    return tuple(value for i, value in enumerate(accumulator) if row_of(i) == row)


def as_scores(accumulator: Sequence[Value]) -> ScoreTile:
    column = 2 * (cute.arch.lane_idx() & 3)
    return ScoreTile((_row(accumulator, 0), _row(accumulator, 1)), column, SHARERS, run=2, period=8)


def as_operand(weights: ScoreTile, dtype: str) -> tuple[Value, ...]:
    """Round weights into the registers that WGMMA takes as its left operand."""
    rows = [pack_all(row, dtype) for row in weights.values]
    return tuple(word for words in zip(*rows, strict=True) for word in words)


def scale_rows(accumulator: Sequence[Value], factors: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(value * factors[row_of(i)] for i, value in enumerate(accumulator))


@cute.jit
def normalise_rows(accumulator: Any, factors: Any) -> tuple[Value, ...]:
    """`scale_rows`, but a factor of zero also clears NaN."""
    scaled = scale_rows(accumulator, factors)
    if cute.arch.vote_any_sync((factors[0] == 0.0) | (factors[1] == 0.0)):
        scaled = tuple([select(factors[row_of(i)] == 0.0, 0.0, x) for i, x in enumerate(scaled)])
    return scaled


def _trade(keep_odd: Value, even: Value, odd: Value, distance: int) -> list[Value]:
    """A 2 x 2 transposition between two lanes `distance` apart."""
    received = cute.arch.shuffle_sync_bfly(select(keep_odd, even, odd), distance)
    return [select(keep_odd, received, even), select(keep_odd, odd, received)]


def store_rows(
    accumulator: Sequence[Value],
    addresses: Sequence[Value],
    wanted: Sequence[Value],
    channels: Value,
    dtype: str,
) -> None:
    """Round the thread's rows and write their first `channels` columns to global memory.

    The lanes of a row trade registers first, so that each writes 16 contiguous bytes. That needs
    no shared memory and no barrier, so the next tile's loads never wait for an epilogue.
    """
    lane = cute.arch.lane_idx()
    odd, upper = lane & 1 == 1, lane & 2 == 2
    column = 8 * (lane & 3)
    for row, address in enumerate(addresses):
        words = pack_all(_row(accumulator, row), dtype)
        start = address + Int64(column * ELEMENT_BYTES)
        for group in range(0, len(words), SHARERS):
            (a, b), (c, d) = (_trade(odd, words[i], words[i + 1], 1) for i in (group, group + 2))
            (a, c), (b, d) = _trade(upper, a, c, 2), _trade(upper, b, d, 2)
            inside = wanted[row] & (8 * group < channels - column)
            store_global(start + 8 * group * ELEMENT_BYTES, [a, b, c, d], inside)
