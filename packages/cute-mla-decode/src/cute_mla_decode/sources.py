"""Where a tile's queries and keys lie in global memory, and how threads copy them."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from cute_core import Long, Record, Static
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, asm, load_global
from cute_core.rows import Rows
from cute_core.tma import ROW_BYTES

from .params import Params, Tile

_LANES = ROW_BYTES // 16  # that copy a chunk's row


def find_page(params: Params, tile: Tile, key: Value) -> Value:
    """A key's index on the cache's first axis. No page outside the request's keys is looked up."""
    pages = params.pages
    entry = pages.size.divide(key)[0]
    address = pages.table + pages.request_stride * tile.request + pages.page_stride * entry
    unpaged = select(params.scheduler.keys.is_ragged, 0, tile.request)
    listed = (pages.table != 0) & (key >= 0) & (key < tile.key_count)
    return load_global(address, [Int32(unpaged)], listed)[0]


def find_token(params: Params, tile: Tile, key: Value, page: Value) -> tuple[Value, Value]:
    """Its index on the second axis, and whether it exists: a page outside the cache is zeros."""
    pages = params.pages
    token = select(pages.table != 0, pages.size.divide(key)[1], tile.key_offset + key)
    return token, (key < tile.key_count) & (page >= 0) & (page < pages.count)


def key_address(params: Params, rows: Rows, tile: Tile, key: Value, page: Value) -> Value:
    """0 for a key that does not exist."""
    token, exists = find_token(params, tile, key, page)
    return select(exists, rows.address(page, token, 0), 0)


def streaming() -> Value:
    """A cache policy for keys, which are read once and should displace nothing from L2."""
    text = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"
    return asm(text, returns=[Int64], pure=True)[0]


def query_address(params: Params, rows: Rows, tile: Tile, row: Value) -> Value:
    """0 for a row that is not in use."""
    token, head = params.heads.divide(tile.row + row)
    return select(row < tile.used, rows.address(tile.batch, tile.token + token, head), 0)


class Part(Record):
    """Bytes `skipped + span` of a row for each lane, and their place in a swizzled tile."""

    address: Long  # 0, in the first part, gives zeros
    span: Static[range]
    skipped: int
    target: int


@cute.jit
def gather_parts(parts: tuple[Part, ...], chunk_bytes: int, rows: Value) -> None:
    """Start to copy the first `rows` lanes' rows.

    A round takes as long for one copy as for many, so it pays to take the parts together.
    """
    lane = cute.arch.lane_idx()
    for first in cutlass.range(0, rows, WARP_SIZE // _LANES, unroll=2):
        _copy_row(parts, chunk_bytes, first + (lane >> 3), lane & (_LANES - 1))


def gather(address: Any, span: range, skipped: Value, target: Value, chunk_bytes: int) -> None:
    gather_parts((Part(address, span, skipped, target),), chunk_bytes, WARP_SIZE)


def _copy_row(parts: tuple[Part, ...], chunk_bytes: int, row: Value, piece: Value) -> None:
    sources = [cute.arch.shuffle_sync(part.address, row) for part in parts]
    for part, source in zip(parts, sources, strict=True):
        target = part.target + row * ROW_BYTES + ((piece ^ (row & 7)) << 4)
        size, start = select(sources[0] != 0, 16, 0), source + Int64(part.skipped + 16 * piece)
        inside = 16 * piece < len(part.span) if len(part.span) < ROW_BYTES else None
        for i, offset in enumerate(part.span[::ROW_BYTES]):
            text = "cp.async.cg.shared.global.L2::cache_hint"
            text += f" [$0 + {i * chunk_bytes}], [$1 + {offset}], 16, $2, $3;"
            asm(text, target, start, size, streaming(), when=inside)
