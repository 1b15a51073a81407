"""Tensor memory and shared memory, for registers in the layout of `mma.sync`.

A *quad* of lanes shares a row. Quad `g` has rows `g` and `g + 8` of 16: an *upper* and a *lower*.
"""

from collections.abc import Sequence

from cutlass import Float32, cute

from cute_core.device.sm100 import tmem
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value, asm, operands, pin

QUADS = 8  # in a warp
HALF = 2 * QUADS  # of a warp's lanes of tensor memory: the rows of one access


def quad() -> Value:
    return cute.arch.lane_idx() >> 2


def _lanes(address: Value, half: Value) -> Value:
    return tmem.own_lanes(address) + (half * HALF << 16)


def _interleaved(upper: Sequence[Value], lower: Sequence[Value]) -> list[Value]:
    return [word for pair in zip(upper, lower, strict=True) for word in pair]


def load_columns(address: Value, halves: Sequence[Value]) -> list[tuple[Value, ...]]:
    """The quad's rows of 64 columns. Lane `q` gets columns `2 * q` and the next of every eight."""
    text = f"tcgen05.ld.sync.aligned.16x256b.x8.b32 {operands(0, 32)}, [$32];"
    loaded = [asm(text, _lanes(address, half), returns=[Float32] * 32) for half in halves]
    asm("tcgen05.wait::ld.sync.aligned;")
    return [
        sum((values[i : i + 2] for i in range(first, 32, 4)), ())
        for values in map(pin, loaded)
        for first in (0, 2)
    ]


def store_columns(address: Value, half: int, upper: list[Value], lower: list[Value]) -> None:
    """Word `j` of lane `q` goes to column `4 * j + q` of tensor memory."""
    text = f"tcgen05.st.sync.aligned.16x128b.x{len(upper)}.b32 [$0], {operands(1, 2 * len(upper))};"
    asm(text, _lanes(address, half), *_interleaved(upper, lower))


def store_rows(start: Value, vector: int, upper: list[Value], lower: list[Value]) -> None:
    """The same, to 16 swizzled rows of shared memory, from their 16-byte `vector` on."""
    lane = cute.arch.lane_idx()
    own = (lane & (HALF - 1)) * ROW_BYTES + (((lane >> 4) ^ (lane & 7)) << 4)
    words = _interleaved(upper, lower)
    for i in range(0, len(upper), 2):
        text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operands(1, 4)};"
        asm(text, start + (own ^ (vector + i) << 4), *words[2 * i : 2 * i + 4])


def store_transposed(address: Value, words: Sequence[Value]) -> None:
    """Each of four words is of an 8 x 8 matrix. Lane `8 * i + r` gives the place of a column."""
    asm(f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {operands(1, 4)};", address, *words)
