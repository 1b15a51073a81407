"""Where a tile's queries and keys lie in global memory."""

from cute_core.device.rows import Rows
from cute_core.fast_math import select
from cute_core.ptx import Value

from ..params import Params, Tile


def find_page(params: Params, tile: Tile, key: Value) -> Value:
    """A key's index on the cache's first axis. No page outside the request's keys is looked up."""
    unpaged = select(params.scheduler.keys.is_ragged, 0, tile.request)
    return params.pages.find(tile.request, key, (key >= 0) & (key < tile.key_count), unpaged)


def find_token(params: Params, tile: Tile, key: Value, page: Value) -> tuple[Value, Value]:
    """Its index on the second axis, and whether it exists."""
    token = params.pages.token(key) + tile.key_offset
    return token, (key < tile.key_count) & params.pages.has(page)


def key_address(params: Params, rows: Rows, tile: Tile, key: Value, page: Value) -> Value:
    """0 for a key that does not exist."""
    token, exists = find_token(params, tile, key, page)
    return select(exists, rows.address(page, token, 0), 0)


def query_address(params: Params, rows: Rows, tile: Tile, row: Value) -> Value:
    """0 for a row that is not in use."""
    token, head = params.heads.divide(tile.row + row)
    return select(row < tile.used, rows.address(tile.batch, tile.token + token, head), 0)
