"""Turns a tile of FP8 into 16 bits, in place. It starts in every other chunk of the result."""

from itertools import product

import cutlass
from cutlass import Int32, cute

from ..ptx import SUFFIX, Value, asm, load_shared, pack_all, store_shared, unpack
from .tma import CHUNK, ROW_BYTES

_ROWS = 16  # of a warp's round


def upconverted(word: Value, source: str, target: str) -> list[Value]:
    """Four FP8 numbers as two registers of 16-bit ones."""
    convert = f"cvt.rn.f16x2.{SUFFIX[source]}x2"
    text = f"{{\n.reg .b16 a, b;\nmov.b32 {{a, b}}, $2;\n{convert} $0, a;\n{convert} $1, b;\n}}"
    halves = asm(text, word, returns=[Int32] * 2, pure=True)
    if target == "float16":
        return list(halves)
    return pack_all([value for pair in halves for value in unpack(pair, "float16")], target)


def _widen_rows(start: Value, chunk_bytes: int, chunks: int, dtypes: tuple[str, str]) -> None:
    """Each eight lanes take two rows that differ in bits 0 and 2, which avoids bank conflicts."""
    lane = cute.arch.lane_idx()
    row, piece = (lane >> 3) ^ (lane >> 2 & 1) * 5, lane & 3

    def address(above: int, chunk: int, piece: Value) -> Value:
        return (
            start
            + (row * ROW_BYTES + ((piece ^ row) << 4))
            + (chunk * chunk_bytes + above * ROW_BYTES)
        )

    for first in range(0, chunks, 2):
        places = list(product(range(0, _ROWS, 8), range(min(chunks - first, 2))))
        loaded = [
            load_shared(address(y, first, 4 * half + piece), [Int32] * 4) for y, half in places
        ]
        cute.arch.sync_warp()
        for (y, half), words in zip(places, loaded, strict=True):
            for i in (0, 1):
                wide = [x for word in words[2 * i : 2 * i + 2] for x in upconverted(word, *dtypes)]
                store_shared(address(y, first + half, 2 * piece + i), wide)


@cute.jit
def upconvert(
    tile: Value, rows: int, channels: int, dtypes: tuple[str, str], member: Value, warps: int
) -> None:
    """This warp's share, as one of `warps`. `dtypes` are those before and after."""
    for row in cutlass.range(member * _ROWS, rows, warps * _ROWS, unroll=1):
        _widen_rows(tile + row * ROW_BYTES, rows * ROW_BYTES, -(-channels // CHUNK), dtypes)
