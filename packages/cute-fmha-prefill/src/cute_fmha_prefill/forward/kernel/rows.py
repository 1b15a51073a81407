"""The end of a query row: its sink, its variant, its LSE and the factor of its output."""

import math

from cutlass import cute

from cute_core.attention.lse import Lse, shares
from cute_core.attention.numbers import Numbers
from cute_core.attention.variants import emit
from cute_core.fast_math import select
from cute_core.ptx import Value

from ..params import Params, Tile


@cute.jit
def _with_sink(sink: Numbers, head: Value, when: Value, inverse: Value, lse: Lse) -> tuple:
    if sink.start != 0:  # a branch, as short tiles would feel the arithmetic
        share, _rest, lse = shares(lse, Lse(sink.read(head, when, -math.inf)))
        inverse *= share
    return inverse, lse


def finish_row(
    params: Params, tile: Tile, row: Value, inverse: Value, lse: Lse, writes: Value, missing: Value
) -> tuple[Value, Value]:
    """Write its LSE, where `writes`. Returns its output's factor, and whether it has a place.

    If keys are `missing`, the row is NaN.
    """
    token, head = params.pack.divide(row)
    used, wanted = token < tile.used, token < tile.capacity
    if params.sink is not None:
        inverse, lse = _with_sink(params.sink, tile.head + head, used & tile.has_sink, inverse, lse)
    if tile.out_scale is not None:
        inverse *= tile.out_scale
    place, is_whole = (tile.position + token, tile.head + head), tile.slot is None or tile.slot < 0
    state = emit.statistics(params.variant, tile.place, place, (inverse, lse.value), is_whole)
    inverse, value = (select(missing, math.nan, x) for x in state)
    address = params.lse.address(tile.batch, tile.token + token, tile.head + head)
    exists, paired = params.lse.start != 0, params.lse_words == 2
    if tile.slot is not None:
        partial, split = params.scheduler.partial.lse.address(0, tile.slot + row, 0), tile.slot >= 0
        address, exists, paired = select(split, partial, address), exists | split, paired | split
    lse = lse.replace(value=value).where(used, Lse(-math.inf))
    lse.store(address, writes & wanted & exists, paired)
    return select(used, inverse, 0.0), wanted
