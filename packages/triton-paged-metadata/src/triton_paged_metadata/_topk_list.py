"""Thins out a row that is too long for a program's registers. The code is a thread's.

A sample gives a floor that about 1.5k columns reach, and one pass lists those in order. Several
programs may each list a part of the row: they take the same sample, so they find the same floor.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ._cache import hash_in_order
from ._threads import (
    count_bits,
    highest_bit,
    load_shared,
    load_strided,
    own_range,
    pack_bits,
    prefetch,
    prefix_sum,
    quotient,
    store_global,
    store_shared,
    sync_threads,
    thread_index,
    transpose_bits,
    warp_sum,
)
from ._topk_search import (
    OWN,
    SUMS,
    key_of,
    list_address,
    logit_of,
    search,
    warp_has_entries,
)
from ._topk_staged import fill_ring

WINDOW = gl.constexpr(1024)  # the columns that a warp compares with the floor at once
COUNT_WORDS = gl.constexpr(32)  # after a saved list: its count, and padding


@gluon.jit
def sample_floor(
    row: gl.tensor,
    length: gl.tensor,
    k: gl.tensor,
    part: gl.tuple,
    ahead: gl.tensor,
    shared: gl.tensor,
    ROOM: gl.constexpr,
    STAGED: gl.constexpr,
) -> gl.tensor:
    """A logit that k columns very probably reach. Meanwhile `part` of the row sets out.

    The sample is runs of 16 columns, `step` apart. In a very long row, where winners are rare, an
    entry is the best of several. The part goes to the ring, or its first `ahead` columns to L2.
    """
    TILE: gl.constexpr = 32 * gl.num_warps() * OWN
    count = gl.minimum(gl.maximum(length >> 3, 2048) & -512, TILE)
    layers = (length >> 20) + 1
    step = quotient(length - 16, layers * (count >> 4) - 1)
    keys = gl.zeros_like(own_range(OWN)).to(gl.uint32) + 0xFFFFFFFF
    if warp_has_entries(count):
        first = row + (thread_index() & -16) * step + (thread_index() & 15)
        for layer in range(layers):
            more = load_strided(first + layer * (count >> 4) * step, step, OWN)
            keys = gl.minimum(keys, key_of(more))
    if STAGED:
        fill_ring(row, part, shared, ROOM)
    else:
        prefetch(row + part[0], gl.minimum(part[1], ahead))
    # Of the n winners that the sample should have, 1.5n + 16 is over 5 standard deviations away.
    rank = quotient(24 * k, step) + 16
    return logit_of(search(keys, (row, count), rank, rank >> 3, shared)[1])


@gluon.jit
def list_columns(
    row: gl.tensor,
    length: gl.tensor,
    part: gl.tuple,
    floor: gl.tensor,
    shared: gl.tensor,
    ROOM: gl.constexpr,
) -> gl.tensor:
    """Counts the columns of `part` that are not below `floor`, and lists them while they fit.

    A window that would pass the row's end is moved back, so that no load needs a mask.
    """
    STEP: gl.constexpr = WINDOW * gl.num_warps()
    begin, size = part
    lane, offset, count = thread_index() & 31, (thread_index() >> 5) * WINDOW, 0
    lanes, last = row + begin + lane, length - begin - WINDOW
    x = gl.load(lanes + gl.minimum(offset, last) + 32 * own_range(32))
    for step in range((size - 1) // STEP + 1):
        bits, column = 0, gl.minimum(offset, last) + 32 * lane
        if offset < size:
            bits = ~pack_bits(x.to(gl.float32) < floor)
            if offset < size - STEP:
                x = gl.load(lanes + gl.minimum(offset + STEP, last) + 32 * own_range(32))
            repeated = gl.maximum(offset - column, 0)
            bits = gl.where(repeated < 32, transpose_bits(bits, 32) & (-1 << repeated), 0)
        before, total = prefix_sum(count_bits(bits), shared + SUMS + 128 * (step & 1))
        place = list_address(shared, count + before)
        count += total
        bits = gl.where(count <= ROOM, bits, 0)
        while bits != 0:
            store_shared(place, begin + column + highest_bit(bits & -bits), True)
            bits, place = bits & (bits - 1), place - 4
        offset += STEP
    sync_threads()
    return count


@gluon.jit
def save_list(
    scratch: gl.tensor, count: gl.tensor, shared: gl.tensor, ROOM: gl.constexpr, LISTS: gl.constexpr
) -> None:
    """Its columns, their logits if there are two LISTS, and the count."""
    saved = scratch + gl.program_id(0) * (LISTS * ROOM + COUNT_WORDS)
    store_global(saved + LISTS * ROOM, count, thread_index() == 0)
    entry = thread_index()
    while entry < gl.minimum(count, ROOM):
        for first in gl.static_range(0, LISTS * ROOM, ROOM):
            word = load_shared(list_address(shared, first + entry))
            store_global(saved + first + entry, word, True)
        entry += 32 * gl.num_warps()


@gluon.jit
def join_lists(
    scratch: gl.tensor, parts: gl.tensor, shared: gl.tensor, ROOM: gl.constexpr, LISTS: gl.constexpr
) -> gl.tensor:
    """A warp copies a part's. It loads the first entries before it knows how many there are."""
    WORDS: gl.constexpr = LISTS * ROOM + COUNT_WORDS
    warp, lane = thread_index() >> 5, thread_index() & 31
    saved = scratch + gl.program_id(0) * parts * WORDS
    counts = gl.load(saved + lane * WORDS + LISTS * ROOM, lane < parts, other=0)
    entry = 32 * (own_range(16 * LISTS) % 16)
    offset = entry + own_range(16 * LISTS) // 16 * ROOM
    source = saved + gl.minimum(warp, parts - 1) * WORDS + lane
    words = gl.load(source + offset)
    count, before = warp_sum(counts), warp_sum(gl.where(lane < warp, counts, 0))
    left = warp_sum(gl.where((lane == warp) & (count <= ROOM), counts, 0)) - lane
    place = list_address(shared, before + lane)
    while left > 0:
        store_shared(place - 4 * offset, words, entry < left)
        left, source, place = left - 512, source + 512, place - 4 * 512
        if left > 0:
            words = gl.load(source + offset)
    sync_threads()
    return count


hash_in_order(globals())
