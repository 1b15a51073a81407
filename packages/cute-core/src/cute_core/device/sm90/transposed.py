"""Transposed accumulators: 64 channels or keys, by as many query rows as there are.

Register `4 * g + 2 * r + c` is query row `8 * g + 2 * (lane % 4) + c`. In a warp's 16 channels or
keys, it is number `lane // 4 + 8 * r`; for FP8, `2 * (lane // 4) + r`.
"""

from collections.abc import Callable, Sequence

from cutlass import Int32, cute

from ...ptx import Value, asm, operands, pack_all
from ..score_tile import ScoreTile
from ..tma import ROW_BYTES
from .fragments import WARP_ROWS, trade

CHANNELS = 64


def rows(count: int) -> list[Value]:
    """The thread's query rows, of `count`."""
    first = 2 * (cute.arch.lane_idx() & 3)
    return [first + group + c for group in range(0, count, 8) for c in (0, 1)]


def row_of(register: int) -> int:
    """An index into `rows`."""
    return register >> 2 << 1 | register & 1


def as_scores(accumulator: Sequence[Value], warp: Value) -> ScoreTile:
    """A row is shared by the lanes that are a multiple of four apart, in all four warps."""
    count = len(accumulator) // 2
    values = (tuple(x for i, x in enumerate(accumulator) if row_of(i) == r) for r in range(count))
    return ScoreTile(tuple(values), warp * WARP_ROWS + (cute.arch.lane_idx() >> 2), 1, period=8)


def across_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Over the lanes of this warp that share a row."""
    for distance in (4, 8, 16):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def store_weights(chunk: Value, warp: Value, weights: ScoreTile, dtype: str) -> None:
    """Round them to 16 bits, into a swizzled chunk with a row for each query row."""
    lane, rows = cute.arch.lane_idx(), weights.values
    row, piece = (lane >> 4 << 3) + (lane & 7), 2 * warp + (lane >> 3 & 1)
    start = chunk + row * ROW_BYTES + ((piece ^ (lane & 7)) << 4)
    text = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {operands(1, 4)};"
    for first in range(0, len(rows), 4):
        values = [rows[first + 2 * g + c][r] for g in (0, 1) for r in (0, 1) for c in (0, 1)]
        asm(text, start + 4 * first * ROW_BYTES, *pack_all(values, dtype))


def store_operand(chunk: Value, warp: Value, words: Sequence[Value], when: Value = None) -> None:
    """`store_weights`, for what `fragments.as_operand` has rounded already."""
    lane = cute.arch.lane_idx()
    row, piece = (lane >> 4 << 3) + (lane & 7), 2 * warp + (lane >> 3 & 1)
    start = chunk + row * ROW_BYTES + ((piece ^ (lane & 7)) << 4)
    text = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {operands(1, 4)};"
    for i in range(0, len(words), 4):
        asm(text, start + 4 * i * ROW_BYTES, *words[i : i + 4], when=when)


def first_channel(warp: Value, fp8: bool) -> Value:
    """That of the thread's `channel_pair`s."""
    group = cute.arch.lane_idx() >> 2
    return warp * WARP_ROWS + (2 * group if fp8 else group + 7 * (group & 1))


def channel_pair(accumulator: Sequence[Value], row: int, fp8: bool) -> list[Value]:
    """Two adjacent channels of one of the thread's rows."""
    pair = [value for i, value in enumerate(accumulator) if row_of(i) == row]
    return pair if fp8 else trade(cute.arch.lane_idx() & 4 != 0, pair[0], pair[1], 4)


def fp8_operand(chunk: Value, half: int, warp: Value, keys: int) -> tuple[Value, ...]:
    """The transpose of one half of a chunk of FP8 values, as a left operand.

    WGMMA cannot transpose FP8, and `ldmatrix` only pairs of bytes; two permutations part the pairs.
    That leaves the keys in the order in which `fragments.as_operand` packs their weights.
    """
    words: list[Value] = []
    lane = cute.arch.lane_idx()
    start = chunk + lane * ROW_BYTES + (((4 * half + warp) ^ (lane & 7)) << 4)
    text = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {operands(0, 4)}, [$4];"
    for key in range(0, keys, 32):
        pairs = asm(text, start + key * ROW_BYTES, returns=[Int32] * 4)
        for i, order in ((0, 0x6420), (0, 0x7531), (2, 0x6420), (2, 0x7531)):
            permute = f"prmt.b32 $0, $1, $2, {order};"
            words += asm(permute, *pairs[i : i + 2], returns=[Int32], pure=True)
    return tuple(words)
