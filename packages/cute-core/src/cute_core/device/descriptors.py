"""PTX that tells a tensor core where an operand lies, in a tile laid out as `tma` loads it.

Each function sets the 64-bit register `name` with the help of a 32-bit one, `low`. Assembly operand
number `tile` holds the tile's shared address in units of 16 bytes. `flags` are further upper bits.
"""

from .tma import CHUNK, ELEMENT_BYTES, ROW_BYTES, tile_bytes

DEPTH = 16  # elements that one instruction sums over
# 128-byte swizzle, and eight rows from one core matrix to the next.
_UPPER_WORD = 1 << 30 | 8 * ROW_BYTES >> 4


def _describe(name: str, tile: int, offset: int, chunk_bytes: int, flags: int) -> str:
    lower = (chunk_bytes >> 4 << 16) + (offset >> 4)
    return f"add.s32 low, ${tile}, {lower}; mov.b64 {name}, {{low, {_UPPER_WORD | flags}}};"


def along_channels(name: str, tile: int, rows: int, channel: int, flags: int = 0) -> str:
    """For a sum over the `DEPTH` channels from `channel` on."""
    offset = tile_bytes(rows, channel // CHUNK * CHUNK) + channel % CHUNK * ELEMENT_BYTES
    return _describe(name, tile, offset, 16, flags)


def along_rows(name: str, tile: int, rows: int, row: int, flags: int = 0, channel: int = 0) -> str:
    """For a sum over the `DEPTH` rows from `row` on; the instruction must transpose it."""
    offset = tile_bytes(rows, channel) + row * ROW_BYTES
    return _describe(name, tile, offset, tile_bytes(rows, CHUNK), flags)
