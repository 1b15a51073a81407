"""A warp group's asynchronous products of 64 rows, on tiles laid out as `tma` loads them.

A result is a flat tuple of float32 registers. It may be read only through `wait`.
"""

from collections.abc import Sequence

from cutlass import Float32

from ..descriptors import DEPTH, along_channels, along_rows
from ..ptx import SUFFIX, Value, asm, operands, pin

ROWS = 64


def _group(lines: Sequence[str]) -> str:
    head = "{\n.reg .b32 low;\n.reg .b64 a, b;\nwgmma.fence.sync.aligned;"
    return "\n".join([head, *lines, "wgmma.commit_group.sync.aligned;", "}"])


def _mnemonic(columns: int, dtype: str) -> str:
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{SUFFIX[dtype]}.{SUFFIX[dtype]}"


def times_transposed(
    a: Value, a_rows: int, b: Value, b_rows: int, channels: int, dtype: str
) -> tuple[Value, ...]:
    """Start `A @ B.T` for the 64 rows at shared address `a`, in a tile of `a_rows` rows."""
    count, lines = b_rows // 2, []
    for channel in range(0, channels, DEPTH):
        lines.append(along_channels("a", count, a_rows, channel))
        lines.append(along_channels("b", count + 1, b_rows, channel))
        rest = f"a, b, {int(channel > 0)}, 1, 1, 0, 0"
        lines.append(f"{_mnemonic(b_rows, dtype)} {operands(0, count)}, {rest};")
    return asm(_group(lines), a >> 4, b >> 4, returns=[Float32] * count)


def add_product(
    total: Sequence[Value], a: Sequence[Value], b: Value, dtype: str
) -> tuple[Value, ...]:
    """Start `total + A @ B`, for A in registers and a tile B that has a row per column of A."""
    count, b_rows = len(total), len(a) * 4
    lines = []
    for step, row in enumerate(range(0, b_rows, DEPTH)):
        lines.append(along_rows("b", count, b_rows, row))
        rest = f"{operands(count + 1 + 4 * step, 4)}, b, 1, 1, 1, 1"
        lines.append(f"{_mnemonic(2 * count, dtype)} {operands(0, count)}, {rest};")
    return asm(_group(lines), b >> 4, *a, updates=total)


def wait(result: Sequence[Value], *, later: int = 0) -> tuple[Value, ...]:
    """`result`, once every product but the `later` most recent ones has finished."""
    asm(f"wgmma.wait_group.sync.aligned {later};")
    return pin(result)
