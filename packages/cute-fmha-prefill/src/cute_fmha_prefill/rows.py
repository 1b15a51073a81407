"""The end of a query row: its sink, its variant, its LSE and the factor of its output."""

import math

from cutlass import cute

from cute_core.fast_math import select
from cute_core.numbers import Numbers
from cute_core.ptx import Value, store_global
from cute_core.softmax import shares
from cute_core.variants import emit

from .params import Params, Tile


@cute.jit
def _with_sink(sink: Numbers, head: Value, when: Value, inverse: Value, lse: Value) -> tuple:
    if sink.start != 0:  # a branch, as short tiles would feel the arithmetic
        share, _rest, lse = shares(lse, sink.read(head, when, -math.inf))
        inverse *= share
    return inverse, lse


def finish_row(
    params: Params, tile: Tile, row: Value, inverse: Value, lse: Value, writes: Value
) -> tuple[Value, Value]:
    """Write its LSE, where `writes`. Returns its output's factor, and whether it has a place."""
    token, head = params.pack.divide(row)
    used, wanted = token < tile.used, token < tile.room
    if params.sink is not None:
        inverse, lse = _with_sink(params.sink, tile.head + head, used & tile.has_sink, inverse, lse)
    if tile.out_scale is not None:
        inverse *= tile.out_scale
    place, is_whole = (tile.position + token, tile.head + head), tile.slot is None or tile.slot < 0
    inverse, lse = emit.statistics(params.variant, tile.place, place, (inverse, lse), is_whole)
    address = params.lse.address(tile.batch, tile.token + token, tile.head + head)
    exists = params.lse.start != 0
    if tile.slot is not None:
        partial = params.scheduler.partial.lse.address(0, tile.slot + row, 0)
        address, exists = select(tile.slot >= 0, partial, address), exists | (tile.slot >= 0)
    store_global(address, [select(used, lse, -math.inf)], writes & wanted & exists)
    return select(used, inverse, 0.0), wanted
