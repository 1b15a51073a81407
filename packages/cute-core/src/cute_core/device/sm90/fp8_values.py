"""Transposes a tile of FP8 values in place, as WGMMA takes 8-bit operands only along their rows.

A chunk has room for 128 keys of 128 channels, and is moved in squares of 32. A tile may have
more keys than that, or more channels. The keys end up in the
order in which `fragments.as_operand` packs their weights.
"""

from itertools import combinations, islice, product

from cutlass import Int32, cute, range_constexpr

from ...fast_math import select
from ...ptx import Value, asm, operands
from ..tma import ROW_BYTES

SIDE = ROW_BYTES
_SQUARE = 32

Square = tuple[int, int, int]  # its chunk, and its first key and channel in that


def _swaps(keys: int, channels: int) -> list[list[Square]]:
    """Squares that are read together before either is written."""
    starts, corners = (
        range(0, SIDE, _SQUARE),
        product(*(range(0, n, SIDE) for n in (keys, channels))),
    )
    pairs = [[(i, j), (j, i)] for i, j in combinations(starts, 2)]
    pairs += [[(i, i), (j, j)] for i, j in zip(starts[::2], starts[1::2], strict=True)]
    swaps = (
        [(chunk, i, j) for i, j in pair if top + i < keys and left + j < channels]
        for chunk, (top, left) in enumerate(corners)
        for pair in pairs
    )
    return sorted(filter(None, swaps), key=len)


def _move(tile: Value, swaps: list[list[Square]], ahead: bool) -> None:
    lane = cute.arch.lane_idx()
    source = tile + lane * ROW_BYTES + ((lane & 7) << 4)
    # `ldmatrix` transposes pairs of channels, and a permutation parts them. The upper lanes take
    # the odd one first, so that the eight rows of a store lie in different banks.
    orders = [select(lane < 16, *pair) for pair in ((0x6420, 0x7531), (0x7531, 0x6420))]
    row = 2 * (lane & 7) + ((lane >> 2 ^ lane >> 3) & 1)
    target = tile + row * ROW_BYTES + (((lane >> 4) ^ (row & 7)) << 4)
    load = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {operands(0, 4)}, [$4];"
    store = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operands(1, 4)};"

    def read(swap: list[Square]) -> list[tuple[Square, tuple[Value, ...]]]:
        strips = [(chunk * SIDE, key, first + i) for chunk, key, first in swap for i in (0, 16)]
        starts = ((source ^ channel) + (above + key) * ROW_BYTES for above, key, channel in strips)
        return list(zip(strips, [asm(load, x, returns=[Int32] * 4) for x in starts], strict=True))

    loads = map(read, swaps)
    waiting = list(islice(loads, int(ahead)))
    for _ in swaps:
        waiting += islice(loads, 1)
        for (above, key, channel), pairs in waiting.pop(0):
            words = [
                asm(
                    "prmt.b32 $0, $1, $2, $3;", *pairs[i : i + 2], order, returns=[Int32], pure=True
                )
                for i in (0, 2)
                for order in orders
            ]
            asm(store, (target ^ key) + (above + channel) * ROW_BYTES, *sum(words, ()))


@cute.jit
def transpose(
    tile: Value, keys: int, channels: int, member: Value, warps: int, ahead: bool
) -> None:
    """This warp's share, as one of `warps`. It may read one swap `ahead` of its writes."""
    for index in range_constexpr(warps):
        if member == index:
            _move(tile, _swaps(keys, channels)[index::warps], ahead)
