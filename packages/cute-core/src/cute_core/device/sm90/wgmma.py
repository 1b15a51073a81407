"""A warp group's asynchronous MMAs of 64 rows, on tiles laid out as `tma` loads them.

In a name such as `mma_rs_nt`, the first pair says where A and B are (`s`: shared memory, `r`:
registers), and the second whether each is transposed (`t`) or not (`n`).

A result is a flat tuple of float32 registers. It may be read only through `wait`. Channels count 16
bits each, so a tile of FP8 has half as many as it has elements.
"""

from collections.abc import Sequence

from cutlass import Float32

from ...ptx import SUFFIX, Value, asm, operands, pin
from ..descriptors import MMA_K, k_major, mn_major

ROWS = 64
STEP_REGISTERS = 4  # registers of an A operand, for `MMA_K` channels
_MOST_REGISTERS = 128  # in one WGMMA's accumulator


def _group(lines: Sequence[str]) -> str:
    head = "{\n.reg .b32 low;\n.reg .b64 a, b;\nwgmma.fence.sync.aligned;"
    return "\n".join([head, *lines, "wgmma.commit_group.sync.aligned;", "}"])


def _instruction(
    count: int, dtype: str, a: str, accumulate: bool, transposes: str, first: int = 0
) -> str:
    """One WGMMA, into `count` asm operands from `first` on. FP8 has no transpose flags."""
    kind = SUFFIX[dtype]
    fp8 = dtype.startswith("float8")
    mnemonic = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 if fp8 else 16}.f32.{kind}.{kind}"
    options = f"{int(accumulate)}, 1, 1" + ("" if fp8 else f", {transposes}")
    return f"{mnemonic} {operands(first, count)}, {a}, b, {options};"


def mma_nt(
    a: Value,
    a_rows: int,
    b: Value,
    b_rows: int,
    channels: int,
    dtype: str,
    held: Sequence[Value] = (),
) -> tuple[Value, ...]:
    """Start `A @ B.T` for the 64 rows at shared address `a`, in a tile of `a_rows` rows.

    A's first channels may be `held` in registers (RS); the tile at `a` has the others (SS).
    """
    count = b_rows // 2
    lines = []
    first = len(held) // STEP_REGISTERS * MMA_K
    for channel in range(0, channels, MMA_K):
        left = operands(count + 2 + channel // MMA_K * STEP_REGISTERS, 4)
        transposes = "0"
        if channel >= first:
            lines.append(k_major("a", count, a_rows, channel - first))
            left = "a"
            transposes = "0, 0"
        lines.append(k_major("b", count + 1, b_rows, channel))
        lines.append(_instruction(count, dtype, left, channel > 0, transposes))
    return asm(_group(lines), a >> 4, b >> 4, *held, returns=[Float32] * count)


def mma_rs_nn(
    total: Sequence[Value], a: Sequence[Value], b: Value, dtype: str
) -> tuple[Value, ...]:
    """Start `total + A @ B`. The tile B has a row for each column of A."""
    count = len(total)
    b_rows = len(a) * 4
    lines = []
    for step, row in enumerate(range(0, b_rows, MMA_K)):
        lines.append(mn_major("b", count, b_rows, row))
        lines.append(_instruction(count, dtype, operands(count + 1 + 4 * step, 4), True, "1"))
    return asm(_group(lines), b >> 4, *a, updates=total)


def mma_rs_nt(
    total: Sequence[Value], a: Sequence[Value], b: Value, b_rows: int, dtype: str
) -> tuple[Value, ...]:
    """Start `total + A @ B.T`. The tile B has `b_rows` rows."""
    count = len(total)
    lines = []
    for step in range(len(a) // STEP_REGISTERS):
        lines.append(k_major("b", count, b_rows, step * MMA_K))
        lines.append(_instruction(count, dtype, operands(count + 1 + 4 * step, 4), True, "0"))
    return asm(_group(lines), b >> 4, *a, updates=total)


def mma_ss_nn(
    total: Sequence[Value], a: Value, b: Value, b_rows: int, dtype: str
) -> tuple[Value, ...]:
    """Start `total + A @ B`. The tile A has 64 rows, and B any number of columns."""
    count = len(total)
    lines = []
    for row in range(0, b_rows, MMA_K):
        lines.append(k_major("a", count, ROWS, row))
        for first in range(0, count, _MOST_REGISTERS):
            lines.append(mn_major("b", count + 1, b_rows, row, channel=2 * first))
            size = min(count - first, _MOST_REGISTERS)
            lines.append(_instruction(size, dtype, "a", True, "0, 1", first))
    return asm(_group(lines), a >> 4, b >> 4, updates=total)


def mma_ss_tt(
    a: Value, a_rows: int, b: Value, b_rows: int, dtype: str, taken: int = 0
) -> tuple[Value, ...]:
    """Start `A.T @ B.T`, for one chunk A of a 16-bit tile, and all or the `taken` rows of B."""
    count = (taken or b_rows) // 2
    lines = []
    for row in range(0, a_rows, MMA_K):
        lines.append(mn_major("a", count, a_rows, row))
        lines.append(k_major("b", count + 1, b_rows, row))
        lines.append(_instruction(count, dtype, "a", row > 0, "1, 0"))
    return asm(_group(lines), a >> 4, b >> 4, returns=[Float32] * count)


def wait(result: Sequence[Value], *, pending: int = 0) -> tuple[Value, ...]:
    """`result`, once every MMA but the `pending` most recent ones has finished."""
    asm(f"wgmma.wait_group.sync.aligned {pending};")
    return pin(result)
