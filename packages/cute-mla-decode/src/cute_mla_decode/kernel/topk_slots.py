"""What the other roles make of a block's picks: its keys' addresses, and its mask."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from cutlass import Float32, Int32, cute

from cute_core.attention.softmax import Softmax
from cute_core.device.pipeline import Pipeline
from cute_core.device.rows import Rows
from cute_core.device.score_tile import ScoreTile
from cute_core.fast_math import LOG2_E, WARP_SIZE, select
from cute_core.ptx import Value, asm, load_shared

from ..params import Params, Tile


def read_slots(
    topk_slots: Pipeline, step: Value, firsts: Sequence[Value], count: Value
) -> list[Value]:
    """From each of the `firsts` on, a key's slot for each of `count` lanes. It frees the picks."""
    lane = cute.arch.lane_idx()
    topk_slots.wait(step)
    starts = (topk_slots.buffer(step) + 4 * (first + lane) for first in firsts)
    slots = [load_shared(start, [Int32], lane < count)[0] for start in starts]
    topk_slots.done(step)
    return slots


def slot_address(params: Params, rows: Rows, slot: Value) -> Value:
    """0 for a key that is skipped."""
    return select(slot >= 0, rows.address(*params.pages.size.divide(slot), 0), 0)


def read_mask(topk_slots: Pipeline, step: Value, first: Value, words: int) -> tuple[Value, ...]:
    """A bit for each valid key, from the `first` on."""
    slots = read_slots(topk_slots, step, [first + i * WARP_SIZE for i in range(words)], WARP_SIZE)
    return tuple(Int32(cute.arch.vote_ballot_sync(slot >= 0)) for slot in slots)


@cute.jit
def screened(
    scores: ScoreTile, valid: tuple[Value, ...], softmax: Softmax, tops: tuple[Value, ...]
) -> tuple[ScoreTile, tuple[Value, ...]]:
    """The masked scores, and the `tops` with them. `valid` starts in the thread's first word."""
    if _all_of(valid) != -1:
        scores = _masked(scores, valid)
    return scores, tuple(map(cute.arch.fmax, tops, softmax.peaks(scores)))


def _all_of(words: Sequence[Value]) -> Value:
    return reduce(operator.and_, words)


def _masked(scores: ScoreTile, words: Sequence[Value]) -> ScoreTile:
    own = [word >> (scores.column & (WARP_SIZE - 1)) for word in words]
    bits = (divmod(scores.offset(i), WARP_SIZE) for i in range(len(scores.values[0])))
    valid = [own[word] >> bit & 1 != 0 for word, bit in bits]
    return scores.map(lambda score, _, i: select(valid[i], score, -math.inf))


def no_tops(rows: int) -> tuple[Value, ...]:
    return (Float32(-math.inf),) * rows


@cute.jit
def report_tops(params: Any, tile: Tile, rows: list[Value], tops: tuple[Value, ...]) -> None:
    """Every thread and every share of a row raises the same float, so none has to meet another."""
    if params.max_score.start != 0:
        _report(params, tile, rows, tops)


def _report(params: Any, tile: Tile, rows: Sequence[Value], tops: Sequence[Value]) -> None:
    for row, top in zip(rows, tops, strict=True):
        address = params.max_score.address(tile.batch, tile.token, tile.row + row)
        bits = Float32(top * (params.scale * (1 / LOG2_E))).bitcast(Int32)
        # Positive floats are ordered like signed integers, negative ones against unsigned ones.
        for operation, applies in (("max.s32", bits >= 0), ("min.u32", bits < 0)):
            asm(
                f"red.global.{operation} [$0], $1;", address, bits, when=applies & (row < tile.used)
            )
