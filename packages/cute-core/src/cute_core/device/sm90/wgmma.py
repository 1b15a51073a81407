"""A warp group's asynchronous products of 64 rows, on tiles laid out as `tma` loads them.

A result is a flat tuple of float32 registers. It may be read only through `wait`. Channels count
16 bits each, so a tile of FP8 has half as many as it has elements.
"""

from collections.abc import Sequence

from cutlass import Float32

from ...ptx import SUFFIX, Value, asm, operands, pin
from ..descriptors import DEPTH, along_channels, along_rows

ROWS = 64
STEP_REGISTERS = 4  # of a left operand, for `DEPTH` channels
_MOST_REGISTERS = 128  # of one instruction's result


def _group(lines: Sequence[str]) -> str:
    head = "{\n.reg .b32 low;\n.reg .b64 a, b;\nwgmma.fence.sync.aligned;"
    return "\n".join([head, *lines, "wgmma.commit_group.sync.aligned;", "}"])


def _multiply(count: int, dtype: str, a: str, adds: bool, transposes: str, first: int = 0) -> str:
    """Into `count` operands from `first` on. FP8 cannot be transposed, and does not say so."""
    kind, fp8 = SUFFIX[dtype], dtype.startswith("float8")
    mnemonic = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 if fp8 else 16}.f32.{kind}.{kind}"
    options = f"{int(adds)}, 1, 1" + ("" if fp8 else f", {transposes}")
    return f"{mnemonic} {operands(first, count)}, {a}, b, {options};"


def times_transposed(
    a: Value,
    a_rows: int,
    b: Value,
    b_rows: int,
    channels: int,
    dtype: str,
    held: Sequence[Value] = (),
) -> tuple[Value, ...]:
    """Start `A @ B.T` for the 64 rows at shared address `a`, in a tile of `a_rows` rows.

    A's first channels may be `held` in registers; the tile at `a` then has the others.
    """
    count, lines, first = b_rows // 2, [], len(held) // STEP_REGISTERS * DEPTH
    for channel in range(0, channels, DEPTH):
        left, transposes = operands(count + 2 + channel // DEPTH * STEP_REGISTERS, 4), "0"
        if channel >= first:
            lines.append(along_channels("a", count, a_rows, channel - first))
            left, transposes = "a", "0, 0"
        lines.append(along_channels("b", count + 1, b_rows, channel))
        lines.append(_multiply(count, dtype, left, channel > 0, transposes))
    return asm(_group(lines), a >> 4, b >> 4, *held, returns=[Float32] * count)


def add_product(
    total: Sequence[Value], a: Sequence[Value], b: Value, dtype: str
) -> tuple[Value, ...]:
    """Start `total + A @ B`, for A in registers and a tile B that has a row per column of A."""
    count, b_rows = len(total), len(a) * 4
    lines = []
    for step, row in enumerate(range(0, b_rows, DEPTH)):
        lines.append(along_rows("b", count, b_rows, row))
        lines.append(_multiply(count, dtype, operands(count + 1 + 4 * step, 4), True, "1"))
    return asm(_group(lines), b >> 4, *a, updates=total)


def add_transposed_product(
    total: Sequence[Value], a: Sequence[Value], b: Value, b_rows: int, dtype: str
) -> tuple[Value, ...]:
    """Start `total + A @ B.T`, for A in registers and a tile B of `b_rows` rows."""
    count, lines = len(total), []
    for step in range(len(a) // STEP_REGISTERS):
        lines.append(along_channels("b", count, b_rows, step * DEPTH))
        lines.append(_multiply(count, dtype, operands(count + 1 + 4 * step, 4), True, "0"))
    return asm(_group(lines), b >> 4, *a, updates=total)


def add_shared_product(
    total: Sequence[Value], a: Value, b: Value, b_rows: int, dtype: str
) -> tuple[Value, ...]:
    """`add_product` for A in a tile of 64 rows, and any number of columns."""
    count, lines = len(total), []
    for row in range(0, b_rows, DEPTH):
        lines.append(along_channels("a", count, ROWS, row))
        for first in range(0, count, _MOST_REGISTERS):
            lines.append(along_rows("b", count + 1, b_rows, row, channel=2 * first))
            size = min(count - first, _MOST_REGISTERS)
            lines.append(_multiply(size, dtype, "a", True, "0, 1", first))
    return asm(_group(lines), a >> 4, b >> 4, updates=total)


def transposed_product(
    a: Value, a_rows: int, b: Value, b_rows: int, dtype: str, taken: int = 0
) -> tuple[Value, ...]:
    """Start `A.T @ B.T`, for one chunk A of a 16-bit tile, and all or the `taken` rows of B."""
    count, lines = (taken or b_rows) // 2, []
    for row in range(0, a_rows, DEPTH):
        lines.append(along_rows("a", count, a_rows, row))
        lines.append(along_channels("b", count + 1, b_rows, row))
        lines.append(_multiply(count, dtype, "a", row > 0, "1, 0"))
    return asm(_group(lines), a >> 4, b >> 4, returns=[Float32] * count)


def wait(result: Sequence[Value], *, later: int = 0) -> tuple[Value, ...]:
    """`result`, once every product but the `later` most recent ones has finished."""
    asm(f"wgmma.wait_group.sync.aligned {later};")
    return pin(result)
