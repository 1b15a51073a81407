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


def locate_key(params: Params, tile: Tile, key: Value) -> tuple[Value, Value, Value]:
    """A key's place on the cache's first two axes, and whether it exists.

    No page past the request's length is looked up, and one outside the cache reads as zeros.
    """
    pages, inside = params.pages, key < tile.key_count
    paged, (entry, within) = pages.table != 0, pages.size.divide(key)
    address = pages.table + pages.request_stride * tile.request + pages.page_stride * entry
    unpaged = select(params.scheduler.keys.is_ragged, 0, tile.request)
    (page,) = load_global(address, [Int32(unpaged)], paged & inside)
    exists = inside & (page >= 0) & (page < pages.count)
    return page, select(paged, within, tile.key_offset + key), exists


def key_address(params: Params, rows: Rows, tile: Tile, key: Value) -> Value:
    """0 for a key that does not exist."""
    page, token, exists = locate_key(params, tile, key)
    return select(exists, rows.address(page, token, 0), 0)


def query_address(params: Params, rows: Rows, tile: Tile, row: Value) -> Value:
    """0 for a row that is not in use."""
    token, head = params.heads.divide(tile.row + row)
    return select(row < tile.used, rows.address(tile.batch, tile.token + token, head), 0)


@cute.jit
def gather(address: Any, span: range, skipped: Value, target: Value, chunk_bytes: int) -> None:
    """Start to copy bytes `skipped + span` of each lane's row into 32 rows of a swizzled tile.

    An address of 0 gives zeros.
    """
    lane = cute.arch.lane_idx()
    piece = lane & (_LANES - 1)
    for first in cutlass.range(0, WARP_SIZE, WARP_SIZE // _LANES, unroll=2):
        row = first + (lane >> 3)
        source = cute.arch.shuffle_sync(address, row)
        destination = target + row * ROW_BYTES + ((piece ^ (row & 7)) << 4)
        size, start = select(source != 0, 16, 0), source + Int64(skipped + 16 * piece)
        _copy(destination, chunk_bytes, start, size, span, 16 * piece)


def _copy(to: Value, chunk_bytes: int, start: Value, size: Value, span: range, own: Value) -> None:
    for i, offset in enumerate(span[::ROW_BYTES]):
        text = f"cp.async.cg.shared.global [$0 + {i * chunk_bytes}], [$1 + {offset}], 16, $2;"
        asm(text, to, start, size, when=own < len(span) if len(span) < ROW_BYTES else None)
