"""Where a tile's queries and keys lie in global memory, and how threads copy them."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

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


@cute.jit
def gather(
    address: Any,
    span: range,
    skipped: Value,
    target: Value,
    chunk_bytes: int,
    rows: int = WARP_SIZE,
) -> None:
    """Start to copy bytes `skipped + span` of each lane's row into a swizzled tile.

    An address of 0 gives zeros.
    """
    lane = cute.arch.lane_idx()
    piece = lane & (_LANES - 1)
    for first in cutlass.range(0, rows, WARP_SIZE // _LANES, unroll=2):
        row = first + (lane >> 3)
        source = cute.arch.shuffle_sync(address, row)
        destination = target + row * ROW_BYTES + ((piece ^ (row & 7)) << 4)
        size, start = select(source != 0, 16, 0), source + Int64(skipped + 16 * piece)
        _copy(destination, chunk_bytes, start, size, span, 16 * piece)


def _copy(to: Value, chunk_bytes: int, start: Value, size: Value, span: range, own: Value) -> None:
    for i, offset in enumerate(span[::ROW_BYTES]):
        text = f"cp.async.cg.shared.global.L2::cache_hint [$0 + {i * chunk_bytes}], [$1 + {offset}], 16, $2, $3;"
        asm(
            text,
            to,
            start,
            size,
            streaming(),
            when=own < len(span) if len(span) < ROW_BYTES else None,
        )
