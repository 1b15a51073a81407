"""A warp group's asynchronous products of 64 rows, on tiles laid out as `tma` loads them.

A result is a flat tuple of float32 registers. It may be read only through `wait`.
"""

from collections.abc import Sequence

from cutlass import Float32

from ..ptx import SUFFIX, Value, asm, operands
from ..tma import CHUNK, ELEMENT_BYTES, ROW_BYTES, tile_bytes

ROWS = 64
_DEPTH = 16  # elements that one instruction sums over
# The descriptor's upper word: 128-byte swizzle, and eight rows from one core matrix to the next.
_UPPER_WORD = 1 << 30 | 8 * ROW_BYTES >> 4


def _descriptor(name: str, operand: int, offset: int, chunk_bytes: int = 16) -> str:
    """PTX that describes the tile `offset` bytes after the one that operand `operand` names."""
    lower = (chunk_bytes >> 4 << 16) + (offset >> 4)
    return f"add.s32 low, ${operand}, {lower}; mov.b64 {name}, {{low, {_UPPER_WORD}}};"


def _along_channels(rows: int, channel: int) -> int:
    return tile_bytes(rows, channel // CHUNK * CHUNK) + channel % CHUNK * ELEMENT_BYTES


def _group(lines: Sequence[str]) -> str:
    head = "{\n.reg .b32 low;\n.reg .b64 a, b;\nwgmma.fence.sync.aligned;"
    return "\n".join([head, *lines, "wgmma.commit_group.sync.aligned;", "}"])


def _mnemonic(columns: int, dtype: str) -> str:
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{SUFFIX[dtype]}.{SUFFIX[dtype]}"


def times_transposed(
    a: Value, a_rows: int, b: Value, b_rows: int, channels: int, dtype: str
) -> tuple[Value, ...]:
    """Start `A @ B.T` for the 64 rows at shared address `a`, in a tile of `a_rows` rows.

    `a` may also be registers, four for every 16 channels.
    """
    count, in_registers = b_rows // 2, isinstance(a, tuple)
    lines = []
    for step, channel in enumerate(range(0, channels, _DEPTH)):
        lines.append(_descriptor("b", count, _along_channels(b_rows, channel)))
        if in_registers:
            rest = f"{operands(count + 1 + 4 * step, 4)}, b, {int(step > 0)}, 1, 1, 0"
        else:
            lines.append(_descriptor("a", count + 1, _along_channels(a_rows, channel)))
            rest = f"a, b, {int(step > 0)}, 1, 1, 0, 0"
        lines.append(f"{_mnemonic(b_rows, dtype)} {operands(0, count)}, {rest};")
    inputs = a if in_registers else (a >> 4,)
    return asm(_group(lines), b >> 4, *inputs, returns=[Float32] * count)


def add_product(
    total: Sequence[Value], a: Sequence[Value], b: Value, dtype: str
) -> tuple[Value, ...]:
    """Start `total + A @ B`, for A in registers and a tile B that has a row per column of A."""
    count, b_rows = len(total), len(a) * 4
    lines = []
    for step, row in enumerate(range(0, b_rows, _DEPTH)):
        lines.append(_descriptor("b", count, row * ROW_BYTES, tile_bytes(b_rows, CHUNK)))
        rest = f"{operands(count + 1 + 4 * step, 4)}, b, 1, 1, 1, 1"
        lines.append(f"{_mnemonic(2 * count, dtype)} {operands(0, count)}, {rest};")
    return asm(_group(lines), b >> 4, *a, updates=total)


def wait(result: Sequence[Value], *, later: int = 0) -> tuple[Value, ...]:
    """`result`, once every product but the `later` most recent ones has finished."""
    asm(f"wgmma.wait_group.sync.aligned {later};")
    return pin(result)


def pin(values: Sequence[Value]) -> tuple[Value, ...]:
    """The same values, but the compiler moves neither their making nor their use past here."""
    return asm("", updates=values)
