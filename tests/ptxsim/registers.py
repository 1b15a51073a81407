"""The register file: one array of shape (rows, lanes) for each register width.

Literals and special registers get rows too, so that every operand is just a row, and like
instructions can be executed together by indexing with several rows.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from .errors import Unsupported
from .lanes import WARP_SIZE

# A NaN in every floating-point format, and an absurd index or count.
POISON = 0x7FFF_7FFF_7FFF_7FFF

# PTX type to (register width, NumPy type of the view). Packed types show two columns per lane.
TYPES: dict[str, tuple[int, type]] = {
    "pred": (1, np.bool_),
    **{f"{kind}16": (16, np.uint16) for kind in ("b", "u", "bf")},
    **{f"{kind}32": (32, np.uint32) for kind in ("b", "u")},
    **{f"{kind}64": (64, np.uint64) for kind in ("b", "u")},
    "s16": (16, np.int16),
    "s32": (32, np.int32),
    "s64": (64, np.int64),
    "f16": (16, np.float16),
    "f32": (32, np.float32),
    "f64": (64, np.float64),
    "f16x2": (32, np.float16),
    "bf16x2": (32, np.uint16),
    "f32x2": (64, np.float32),
}
_STORAGE = {1: np.bool_, 16: np.uint16, 32: np.uint32, 64: np.uint64}

Views = dict[str, np.ndarray]


class Ref(NamedTuple):
    """A row of the register file, seen as a PTX type."""

    type: str
    row: int


def width_of(kind: str) -> int:
    """The width of the narrowest register that holds a type."""
    if kind in ("b8", "u8", "s8"):
        return 16
    if kind not in TYPES:
        raise Unsupported(f"unknown type .{kind}")
    return TYPES[kind][0]


def literal_bits(text: str, kind: str) -> int | None:
    """The bits of a literal used as a `kind`; None if `text` is a name."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        if len(text) - 2 != width_of(kind) // 4:
            raise Unsupported(f"the literal {text} is not a .{kind}")
        return int(text[2:], 16)
    if kind == "f32" and re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
        return int.from_bytes(struct.pack("<f", float(text)), "little")
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?", text):
        value = int(text.rstrip("U"), 0)
        if kind == "pred":
            return int(value != 0)
        if value and "f" in kind:
            raise Unsupported(f"the integer {text} is not a .{kind}")
        return value % (1 << width_of(kind))
    return None


class RegisterLayout:
    """Gives out rows while a kernel is decoded, then makes each warp's register file."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[Hashable, int]] = {width: {} for width in _STORAGE}
        self._constants: dict[tuple[int, int], int] = {}
        self._specials: dict[tuple[int, int], str] = {}
        self._template: dict[int, np.ndarray] = {}

    def row(self, width: int, key: Hashable) -> int:
        rows = self._rows[width]
        return rows.setdefault(key, len(rows))

    def constant(self, width: int, bits: int) -> int:
        row = self.row(width, bits)
        self._constants[width, row] = bits
        return row

    def is_constant(self, ref: Ref) -> bool:
        return (width_of(ref.type), ref.row) in self._constants

    def special(self, width: int, name: str) -> int:
        """A row whose value is fixed when a warp starts, such as `%tid.x`."""
        row = self.row(width, name)
        self._specials[width, row] = name
        return row

    def allocate(self, specials: Mapping[str, int | np.ndarray]) -> Views:
        if not self._template:
            for width, storage in _STORAGE.items():
                shape = (len(self._rows[width]), WARP_SIZE)
                self._template[width] = np.full(shape, POISON % (1 << width), storage)
            for (width, row), bits in self._constants.items():
                self._template[width][row] = bits
        banks = {width: bank.copy() for width, bank in self._template.items()}
        for (width, row), name in self._specials.items():
            banks[width][row] = specials[name]
        return {kind: banks[width].view(view) for kind, (width, view) in TYPES.items()}
