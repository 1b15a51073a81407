"""A query row's scale, and where its result goes once its softmax is complete."""

import math

from cutlass import Float32, cute

from cute_core import Long, Record
from cute_core.attention.lse import Lse, shares
from cute_core.attention.numbers import Numbers
from cute_core.attention.variants import emit
from cute_core.fast_math import select
from cute_core.ptx import Value, load_global

from ..params import Params, Tile


def _descale(numbers: Numbers | None, tile: Tile) -> Value:
    if numbers is None:
        return 1.0
    exists = (numbers.start != 0) & (tile.used > 0) & (tile.key_count > 0)
    return load_global(numbers.start + numbers.stride * tile.request, [Float32(1.0)], exists)[0]


def score_scale(params: Params, tile: Tile) -> Value:
    """Times log2(e), and with the descales' sign."""
    return params.scale * (_descale(params.q_descale, tile) * _descale(params.kv_descale, tile))


class Total(Record):
    """How to write a row: its output times `factor`, plus its earlier segments' times `kept`."""

    factor: float
    kept: float
    address: Long  # 0 if the row has no place


def finish_row(
    params: Params, tile: Tile, row: Value, inverse: Value, lse: Lse, writes: Value, missing: Value
) -> Total:
    """Write the row's LSE, where `writes`. If keys are `missing`, the row is NaN.

    A partial result already has the sink and the scales, so the combine kernel knows of neither.
    """
    (token, head), used = params.heads.divide(tile.row + row), row < tile.used
    final, partial, split = params.final, params.partial, tile.slot >= 0
    sink, earlier = params.sink.read(head, used & tile.has_sink, -math.inf), tile.earlier >= 0
    start, default = partial.lse.address(tile.earlier, row, 0), [sink, Float32(0.0)]
    other = Lse(*load_global(start, default, used & earlier))
    own, kept, joint = shares(lse, other)
    if (
        params.variant is not None and params.variant.program.replaces_softmax
    ):  # its segments are summed
        own, kept = 1.0, select(other.value == -math.inf, 0.0, Float32(1.0))
        joint = Lse(cute.arch.fmax(lse.value, other.value))
    factor = inverse * own * params.out_scale * _descale(params.kv_descale, tile)
    place = params.place(tile, row)
    state, (kept, _) = (
        emit.statistics(params.variant, tile.place, place, (x, joint.value), ~split)
        for x in (factor, kept)
    )
    factor, value = (select(missing, math.nan, x) for x in state)
    where, slot = (tile.batch, tile.token + token, head), (tile.slot, row, 0)
    out = select(split, partial.out.address(*slot), final.out.address(*where))
    address = select(split, partial.lse.address(*slot), final.lse.address(*where))
    has_lse = writes & (row < tile.capacity) & (split | (final.lse.start != 0))
    joint.replace(value=value).where(used, Lse(-math.inf)).store(address, has_lse, paired=split)
    return Total(
        select(used, factor, 0.0),
        select(used, kept, 0.0) if params.variant else kept,
        select(row < tile.capacity, out, 0),
    )
