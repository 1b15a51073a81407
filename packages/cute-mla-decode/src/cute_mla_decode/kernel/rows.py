"""A query row's scale, and where its result goes once its softmax is complete."""

import math

from cutlass import Float32, cute

from cute_core import Long, Record
from cute_core.attention.invariant.fold import Denominator, Segment
from cute_core.attention.lse import Lse, merge_factors
from cute_core.attention.numbers import Numbers
from cute_core.attention.variants import emit
from cute_core.fast_math import select
from cute_core.ptx import Value, load_global

from ..params import InvariantParams, Params, Tile


def _descale(numbers: Numbers | None, tile: Tile) -> Value:
    if numbers is None:
        return 1.0
    exists = (numbers.start != 0) & (tile.used > 0) & (tile.key_count > 0)
    return load_global(numbers.start + numbers.stride * tile.request, [Float32(1.0)], exists)[0]


def score_scale(params: Params, tile: Tile) -> Value:
    """The softmax scale times log2(e) and the descales, which can make it negative."""
    return params.scale * (_descale(params.q_descale, tile) * _descale(params.kv_descale, tile))


class RowOutput(Record):
    """How to write a row: `O * factor + earlier segments * earlier_factor`."""

    factor: float
    earlier_factor: float
    address: Long  # 0 if the row is not written


def finish_row(
    params: Params, tile: Tile, row: Value, inverse: Value, lse: Lse, writes: Value, missing: Value
) -> RowOutput:
    """Write the row's LSE, where `writes`. If keys are `missing`, the row is NaN.

    A partial result already has the sink and the scales, so the combine kernel knows of neither.
    """
    if isinstance(params, InvariantParams):
        return _fold_row(params, tile, row, inverse, lse, writes, missing)
    token, head = params.heads.divide(tile.row + row)
    used = row < tile.used
    final = params.final
    partial = params.partial
    is_partial = tile.slot >= 0
    sink = params.sink.read(head, used & tile.has_sink, -math.inf)
    earlier = tile.earlier >= 0
    start = partial.lse.address(tile.earlier, row, 0)
    default = [sink, Float32(0.0)]
    other = Lse(*load_global(start, default, used & earlier))
    own, earlier_factor, joint = merge_factors(lse, other)
    # Without softmax, segments are simply summed.
    if params.variant is not None and params.variant.program.replaces_softmax:
        own = 1.0
        earlier_factor = select(other.value == -math.inf, 0.0, Float32(1.0))
        joint = Lse(cute.arch.fmax(lse.value, other.value))
    factor = inverse * own * params.out_scale * _descale(params.kv_descale, tile)
    place = params.place(tile, row)
    state, (earlier_factor, _) = (
        emit.statistics(params.variant, tile.place, place, (x, joint.value), ~is_partial)
        for x in (factor, earlier_factor)
    )
    factor, value = (select(missing, math.nan, x) for x in state)
    where = (tile.batch, tile.token + token, head)
    in_workspace = (tile.slot, row, 0)
    out = select(is_partial, partial.out.address(*in_workspace), final.out.address(*where))
    address = select(is_partial, partial.lse.address(*in_workspace), final.lse.address(*where))
    has_lse = writes & (row < tile.capacity) & (is_partial | (final.lse.start != 0))
    joint.replace(value=value).where(used, Lse(-math.inf)).store(
        address, has_lse, has_residual=is_partial
    )
    return RowOutput(
        select(used, factor, 0.0),
        select(used, earlier_factor, 0.0) if params.variant else earlier_factor,
        select(row < tile.capacity, out, 0),
    )


def _fold_row(
    params: InvariantParams,
    tile: Tile,
    row: Value,
    inverse: Value,
    lse: Lse,
    writes: Value,
    missing: Value,
) -> RowOutput:
    """`finish_row` in a batch-invariant kernel. Its factors are right only where `writes`.

    A split request's segments go to the workspace unscaled. The others are folded in the scratch
    slot, and their last goes to the output.
    """
    token, head = params.heads.divide(tile.row + row)
    used, wanted = row < tile.used, row < tile.capacity
    is_final, has_earlier = tile.slot < 0, tile.earlier >= 0
    is_split = ~is_final & (tile.slot < params.first_scratch)
    final, partial = params.final, params.partial
    factor = inverse * params.out_scale * _descale(params.kv_descale, tile)
    segment = Segment.of(factor, lse, used, missing)

    sink = Denominator.of_sink(params.sink.read(head, used & tile.has_sink, -math.inf))
    scratch = partial.lse.address(tile.earlier, row, 0)
    earlier = Denominator.load(scratch, sink, writes & used & has_earlier)
    fold = segment.after(earlier, params.variant)
    fold = fold.closed(params.variant, tile.place, params.place(tile, row), is_final & used)

    where, in_workspace = (tile.batch, tile.token + token, head), (tile.slot, row, 0)
    record = partial.lse.address(*in_workspace)
    segment.store(record, writes & wanted & is_split)
    fold.denominator.store(record, writes & wanted & ~is_final & ~is_split)
    has_lse = writes & wanted & is_final & (final.lse.start != 0)
    fold.lse.store(final.lse.address(*where), has_lse, has_residual=False)
    out = select(is_final, final.out.address(*where), partial.out.address(*in_workspace))
    return RowOutput(
        select(is_split, 1.0, fold.factor),
        select(has_earlier, fold.earlier_factor, 0.0),
        select(wanted, out, 0),
    )
