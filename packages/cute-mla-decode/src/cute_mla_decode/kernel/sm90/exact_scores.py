"""`Q @ K.T` once more, for the largest score of an FP8 query.

An FP8 WGMMA sums with about 13 bits. e4m3 is exact in fp16, whose MMAs sum in float32.
"""

import cutlass
from cutlass import Float32, Int32, cute

from cute_core.device.sm90.fragments import WARP_ROWS
from cute_core.device.tma import ROW_BYTES
from cute_core.device.upconvert import upconverted
from cute_core.ptx import Value, asm, operands

from ...sizes import FP8
from .config import CHUNK_BYTES

Registers = tuple[Value, ...]

KEYS_AT_ONCE = 32  # the QK group has no registers for more
_STEP_BYTES = 32


@cute.jit
def exact_scores(queries: Value, keys: Value, channels: int) -> Registers:
    """A warp's accumulator, for 16 `queries` and `KEYS_AT_ONCE` `keys` in 64-row tiles."""
    scores = tuple([Float32(0.0) for _ in range(KEYS_AT_ONCE // 2)])
    for channel in cutlass.range(0, channels, _STEP_BYTES, unroll=1):
        scores = _add_step(scores, queries, keys, channel)
    return scores


def _load(rows: Value, channel: Value) -> list[list[Value]]:
    """16 rows of 32 channels, as four matrices. A thread has four channels of each, in fp16."""
    lane = cute.arch.lane_idx()
    vector = ((channel >> 4) + (lane >> 4)) & 7
    within = (lane & 15) * ROW_BYTES + ((vector ^ (lane & 7)) << 4)
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {operands(0, 4)}, [$4];"
    words = asm(text, rows + (channel >> 7) * CHUNK_BYTES + within, returns=[Int32] * 4)
    return [upconverted(word, FP8, "float16") for word in words]


def _add_step(scores: Registers, queries: Value, keys: Value, channel: Value) -> Registers:
    """The channels are not in the MMA's order, but both operands have the same one."""
    text = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    text += f"{operands(0, 4)}, {operands(4, 4)}, {operands(8, 2)}, {operands(0, 4)};"
    q = _load(queries, channel)
    sums: list[Value] = []
    for first in range(0, KEYS_AT_ONCE, WARP_ROWS):
        k = _load(keys + first * ROW_BYTES, channel)
        for eight in (0, 1):
            total = scores[len(sums) : len(sums) + 4]
            for half in (0, 2):
                upper, lower = q[half : half + 2]
                a = upper[0], lower[0], upper[1], lower[1]
                total = asm(text, *a, *k[half + eight], updates=total)
            sums += total
    return tuple(sums)
