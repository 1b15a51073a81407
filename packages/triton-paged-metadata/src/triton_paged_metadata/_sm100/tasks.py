"""The warp that walks a program's share of the work, and loads each task's Q and weights.

Only it reads lengths and ranges, and it runs ahead, so no other role waits for those loads.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma

from .._cache import hash_in_order
from .._logits_inputs import column_range, context_length, key_range, part_start, q_factors
from .pipelines import (
    LANES,
    TILE,
    Task,
    TaskPipeline,
    arrive,
    record_tokens,
    stage,
    wait_empty,
    write_task,
)
from .renamed import tma_load
from .scores import scaled_for_sums


class Queries(NamedTuple):
    q: tma.tensor_descriptor  # (batch, tokens, heads, dim); what a box has beyond that is zero
    weights: gl.tensor
    weights_stride: gl.tensor
    scale: gl.tensor
    scale_stride: gl.tensor
    has_scale: gl.tensor
    heads: gl.tensor


class Requests(NamedTuple):
    """Of `paged_mqa_logits`."""

    lens: gl.tensor
    lens_layout: gl.tuple  # the last arguments of `context_length`
    batch: gl.tensor
    tokens: gl.tensor
    owners: gl.tensor  # the argument `requests`
    owners_stride: gl.tensor
    has_owners: gl.tensor
    schedule: gl.tensor
    schedule_stride: gl.tensor
    parts: gl.tensor


class Ranges(NamedTuple):
    """Of `mqa_logits`."""

    starts: gl.tensor
    ends: gl.tensor
    starts_stride: gl.tensor
    ends_stride: gl.tensor
    tokens: gl.tensor
    keys: gl.tensor
    columns: gl.tensor
    from_start: gl.tensor


@gluon.jit
def _publish(
    tasks: TaskPipeline,
    count: gl.tensor,
    task: Task,
    starts: gl.tensor,
    ends: gl.tensor,
    queries: Queries,
    q_corner: gl.tuple,
    tokens: gl.tensor,
) -> None:
    """`q_corner` is the first token's place in Q's map, and `tokens` how many exist from there."""
    BOX: gl.constexpr = queries.q.block_shape
    HEADS: gl.constexpr = BOX[2]
    COLUMNS: gl.constexpr = BOX[1] * HEADS
    wait_empty(tasks.empty, count)
    write_task(tasks, count, task, starts, ends)
    arrive(tasks.announced, count)
    full = stage(tasks.full, count)
    mbarrier.expect(full, COLUMNS * BOX[3])
    box = stage(tasks.q, count).reshape(BOX)
    tma_load(queries.q, [q_corner[0], q_corner[1], 0, 0], full, box)

    column = gl.arange(0, COLUMNS, LANES)
    token, head = column // HEADS, column % HEADS
    row, exists = (task.first_row + token).to(gl.int64), (token < tokens) & (head < queries.heads)
    weights = gl.load(queries.weights + row * queries.weights_stride + head, exists, other=0.0)
    weights = weights.to(gl.float32)
    if queries.has_scale != 0:
        weights *= q_factors(queries.scale + row * queries.scale_stride + head, exists)
    stage(tasks.weights, count).store(scaled_for_sums(weights, column))
    arrive(tasks.full, count)


@gluon.jit
def _stop(tasks: TaskPipeline, count: gl.tensor) -> None:
    wait_empty(tasks.empty, count)
    write_task(tasks, count, Task(0, 0, 0, 0), 0, 0)
    arrive(tasks.announced, count)
    mbarrier.arrive(stage(tasks.full, count), count=2)


@gluon.jit
def _share(tiles: gl.tensor, split: gl.tensor, splits: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The first tile of a split, and the one after its last."""
    each, extra = tiles // splits, tiles % splits
    first = split * each + gl.minimum(split, extra)
    return first, first + each + (split < extra).to(gl.int32)


@gluon.jit
def _sharing_rows(
    requests: Requests, row: gl.tensor, TOKENS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The first row and the size of the group that `row` is scored in: rows of one owner.

    A run of such rows is cut at each multiple of 32, so one load finds both its ends.
    """
    base = row & -32
    rows = base + gl.arange(0, 32, LANES)
    own = gl.load(requests.owners + row.to(gl.int64) * requests.owners_stride)
    entries = requests.owners + rows.to(gl.int64) * requests.owners_stride
    differs = gl.load(entries, rows < requests.batch, other=~own) != own
    run_start = gl.max(gl.where(differs & (rows < row), rows + 1, base), 0)
    run_end = gl.min(gl.where(differs & (rows > row), rows, base + 32), 0)
    first = row - (row - run_start) % TOKENS
    return first, gl.minimum(run_end - first, TOKENS)


@gluon.jit
def _tile_at(place: gl.tuple, first: gl.tensor, members: gl.tensor, tiles: gl.tensor) -> gl.tensor:
    """The tile of a group of requests at which a schedule's (request, key) falls.

    The schedule counts each member's keys, which the group reads once. So each member stands for
    an equal fraction of the group's tiles.
    """
    member = gl.minimum(gl.maximum(place[0] - first, -1), members)
    counted = member * tiles + gl.minimum(place[1] // TILE, tiles)
    return gl.minimum(gl.maximum(counted, 0) // members, tiles)


@gluon.jit
def _skip_padding(requests: Requests, request: gl.tensor) -> gl.tensor:
    """The first of the next 32 requests that has a key, or the one after them."""
    ahead = request + gl.arange(0, 32, LANES)
    longest = gl.zeros_like(ahead)
    for token in range(requests.tokens):
        exists = ahead < requests.batch
        length = context_length(requests.lens, ahead, token, exists, *requests.lens_layout)
        longest = gl.maximum(longest, length)
    return gl.min(gl.where(longest > 0, ahead, request + 32), 0)


@gluon.jit
def walk_requests(
    tasks: TaskPipeline, queries: Queries, requests: Requests, splits: gl.tensor
) -> None:
    """`splits` programs share a part of the schedule, each with a stretch of every request."""
    TOKENS: gl.constexpr = queries.q.block_shape[1]
    part, split = gl.program_id(0) // splits, gl.program_id(0) % splits
    schedule = requests.schedule_stride, requests.parts, requests.batch
    begin = part_start(requests.schedule, part, *schedule)
    end = part_start(requests.schedule, part + 1, *schedule)
    by_row, slot = requests.has_owners != 0, record_tokens(tasks, TOKENS)
    request, count = begin[0], 0
    while request < gl.minimum(end[0] + 1, requests.batch):
        first, members, busy = request, 1, False
        if by_row:
            first, members = _sharing_rows(requests, request, TOKENS)
        for first_token in range(0, requests.tokens, TOKENS):
            # A slot of the MMA holds a token of this request, or the one token of a member.
            tokens = gl.where(by_row, members, requests.tokens - first_token)
            member, token = gl.where(by_row, slot, 0), gl.where(by_row, 0, first_token + slot)
            lengths = context_length(
                requests.lens, first + member, token, slot < tokens, *requests.lens_layout
            )
            longest = gl.max(lengths, 0)
            tiles = gl.cdiv(longest, TILE)
            low, high = _tile_at(begin, first, members, tiles), _tile_at(end, first, members, tiles)
            # The turn moves on, so that short requests go to different programs.
            own = _share(gl.maximum(high - low, 0), (split + first) % splits, splits)
            if own[0] < own[1]:
                task = Task(
                    first_key=(low + own[0]) * TILE,
                    end_key=gl.minimum((low + own[1]) * TILE, longest),
                    first_row=first * requests.tokens + first_token,
                    request=first + gl.max(gl.where(lengths == longest, member, 0), 0),
                )
                corner = gl.where(by_row, 0, first), gl.where(by_row, first, first_token)
                _publish(
                    tasks, count, task, gl.zeros_like(lengths), lengths, queries, corner, tokens
                )
                count += 1
            busy |= longest > 0
        request = first + members
        if not busy:
            request = _skip_padding(requests, request)
    _stop(tasks, count)


@gluon.jit
def _range_of(ranges: Ranges, row: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    return key_range(
        ranges.starts, ranges.ends, row.to(gl.int64), row < ranges.tokens,
        ranges.starts_stride, ranges.ends_stride, ranges.keys,
    )  # fmt: skip


@gluon.jit
def _mark_if_outside(ranges: Ranges, row: gl.tensor, out: gl.tensor, out_stride: gl.tensor) -> None:
    """Writes NaN for a range that leaves the keys."""
    start, end, outside = _range_of(ranges, row)
    if outside:
        begin, stop = column_range(start, end, ranges.columns, ranges.from_start)
        for first in range(begin, stop, 32):
            column = first + gl.arange(0, 32, LANES)
            gl.store(out + row.to(gl.int64) * out_stride + column, float("nan"), column < stop)


@gluon.jit
def walk_ranges(
    tasks: TaskPipeline,
    queries: Queries,
    ranges: Ranges,
    splits: gl.tensor,
    out: gl.tensor,
    out_stride: gl.tensor,
) -> None:
    """Each group of tokens has `splits` tasks, which the programs take in rounds.

    Causal rows grow, so the last come first, and every other round runs backwards.
    """
    TOKENS: gl.constexpr = queries.q.block_shape[1]
    program, programs = gl.program_id(0), gl.num_programs(0)
    total = gl.cdiv(ranges.tokens, TOKENS) * splits
    index, turn, count = total - 1 - program, program, 0
    while index >= 0:
        first_row, split = index // splits * TOKENS, index % splits
        starts, ends, outside = _range_of(ranges, first_row + record_tokens(tasks, TOKENS))
        if gl.max(outside.to(gl.int32), 0) > 0:
            for token in range(split, TOKENS, splits):
                _mark_if_outside(ranges, first_row + token, out, out_stride)
        scored = (starts < ends) & ~outside
        starts, ends = gl.where(scored, starts, 0), gl.where(scored, ends, 0)
        ends = starts + gl.minimum(ends - starts, ranges.columns)
        begin, end = gl.min(gl.where(scored, starts, ranges.keys), 0), gl.max(ends, 0)
        if ranges.from_start == 0:
            begin &= -32  # so that a warp's stores are aligned
        own = _share(gl.cdiv(gl.maximum(end - begin, 0), TILE), split, splits)
        if own[0] < own[1]:
            task = Task(
                first_key=begin + own[0] * TILE,
                end_key=gl.minimum(begin + own[1] * TILE, end),
                first_row=first_row,
                request=0,
            )
            tokens = ranges.tokens - first_row
            _publish(tasks, count, task, starts, ends, queries, (0, first_row), tokens)
            count += 1
        turn = programs - 1 - turn
        index -= 2 * turn + 1
    _stop(tasks, count)


hash_in_order(globals())
