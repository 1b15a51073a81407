"""Exact top-k. A program takes a row, and the code is a thread's: see `_threads.py`.

1. If the row is long, list the columns that may win (`_topk_list.py`, `_topk_staged.py`). A launch
   before this one may have done so, with a program for each part of the row.
2. Find the k-th best of the list or of the short row (`_topk_search.py`).
3. Write out the winners, in order.

If the list has fewer than k columns or overflows, as with heavy ties, step 2 takes the whole row,
and reads it for each histogram. So the sample decides only the time, never the result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import _formats
from ._cache import hash_in_order
from ._threads import (
    append_shared,
    count_bits,
    follow_previous_kernel,
    highest_bit,
    load_shared,
    own_range,
    pack_bits,
    prefetch_few,
    prefix_sum,
    quotient,
    reserve_shared,
    store_global,
    sync_threads,
    thread_index,
    transpose_bits,
)
from ._topk_list import WINDOW, join_lists, list_columns, sample_floor, save_list
from ._topk_search import (
    BINS,
    HISTOGRAM,
    OWN,
    SUMS,
    clear_histogram,
    list_address,
    load_keys,
    search,
    warp_has_entries,
)
from ._topk_staged import list_staged, open_ring, ring_bytes

MISSING_INDEX = gl.constexpr(_formats.MISSING_INDEX)
WINNERS = HISTOGRAM  # a tile's take its place once the search is over


@gluon.jit
def _slots(
    row: gl.tensor, column: gl.tensor, exists: gl.tensor, has_nan: gl.tensor, paging: gl.tuple
) -> gl.tensor:
    """What the result says for these columns."""
    ids, width, page_size = paging
    result = column
    if page_size > 0:
        entry = quotient(column, page_size)
        page = gl.load(ids + entry, exists & (entry < width), other=-1)
        slot = page.to(gl.int64) * page_size + (column - entry * page_size)
        result = gl.where((slot >= 0) & (slot <= 0x7FFFFFFF), slot, MISSING_INDEX).to(gl.int32)
    if has_nan:
        x = gl.load(row + column, exists, other=0.0).to(gl.float32)
        result = gl.where(x != x, MISSING_INDEX, result)
    return result


@gluon.jit
def _stage_winners(marks: gl.tensor, ties: gl.tensor, shared: gl.tensor) -> gl.tuple:
    """Lists a tile's winners in order. Returns how many, and how many of them are among the `ties`.

    The low half of `marks` has a bit for each entry that wins, and the high half for each tie.
    """
    chosen, tied = marks & 0xFFFF, (marks >> 16) & 0xFFFF
    before, total = prefix_sum(count_bits(chosen) + (count_bits(tied) << 16), shared + SUMS)
    allowed = ties - (before >> 16)
    tied = gl.where(allowed > 0, tied, 0)
    while count_bits(tied) > gl.maximum(allowed, 0):  # in one thread at most
        tied ^= 1 << highest_bit(tied)
    chosen |= tied
    place = shared + WINNERS + 4 * ((before & 0xFFFF) + gl.minimum(before >> 16, ties))
    if chosen != 0:
        for i in gl.static_range(OWN):
            place = append_shared(place, OWN * thread_index() + i, chosen, i)
    sync_threads()
    ties = gl.minimum(total >> 16, ties)
    return (total & 0xFFFF) + ties, ties


@gluon.jit
def _write_winners(
    keys: gl.tensor,
    entries: gl.tuple,
    first: gl.tensor,
    found: gl.tuple,
    out: gl.tensor,
    paging: gl.tuple,
    shared: gl.tensor,
) -> gl.tuple:
    """Of the tile from entry `first`. Returns how many, and how many of them were ties."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    row, count, is_listed = entries[0], entries[1], entries[2]
    low, high, ties, all_win, has_nan = found
    marks = 0
    if warp_has_entries(count - first):
        marks = pack_bits(keys <= high)
        if not all_win:
            better = pack_bits(keys < low)
            marks = better | (marks ^ better) << 16
        marks = transpose_bits(marks, OWN)  # now a thread's entries are neighbours
    won, tied = _stage_winners(marks, ties, shared)
    for done in range(0, won, 4 * THREADS):
        place = done + thread_index() + THREADS * own_range(4)
        exists = place < won
        column = first + gl.where(exists, load_shared(shared + WINNERS + 4 * place), 0)
        if is_listed:
            column = load_shared(list_address(shared, column))
        store_global(out + place, _slots(row, column, exists, has_nan, paging), exists)
    return won, tied


@gluon.jit
def _select(
    entries: gl.tuple, k: gl.tensor, out: gl.tensor, paging: gl.tuple, shared: gl.tensor
) -> None:
    """Writes the best k of at least k entries."""
    TILE: gl.constexpr = 32 * gl.num_warps() * OWN
    count = entries[1]
    if count <= TILE:
        keys = gl.zeros_like(own_range(OWN)).to(gl.uint32)
        if warp_has_entries(count):
            keys = load_keys(entries, 0, shared)
        _write_winners(keys, entries, 0, search(keys, entries, k, 0, shared), out, paging, shared)
    else:
        low, high, ties, all_win, has_nan = search(None, entries, k, 0, shared)
        for tile in range((count - 1) // TILE + 1):
            found = low, high, ties, all_win, has_nan
            more = load_keys(entries, tile * TILE, shared)
            won, tied = _write_winners(more, entries, tile * TILE, found, out, paging, shared)
            out, ties = out + won, ties - tied


@gluon.jit
def _keep_all(
    row: gl.tensor,
    length: gl.tensor,
    k: gl.tensor,
    padding: gl.tensor,
    out: gl.tensor,
    paging: gl.tuple,
) -> None:
    """No logit changes the choice, but only a NaN shows that a slot is outside the cache."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    for first in range(0, k, 4 * THREADS):
        column = first + thread_index() + THREADS * own_range(4)
        slots = _slots(row, column, column < length, paging[2] > 0, paging)
        store_global(out + column, gl.where(column < length, slots, padding), column < k)


@gluon.jit
def _divide(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """The divisor is usually 1, and a row's first load waits for this."""
    if b > 1:
        a = quotient(a, b)
    return a


@gluon.jit
def all_positions(
    lengths: gl.tensor,
    out: gl.tensor,
    columns: gl.int32,
    k: gl.int32,
    lengths_stride: gl.int64,
    out_stride: gl.int64,
) -> None:
    """`topk` of up to k `columns`, without starts or a table. Its time is that of its start.

    So it has little code, few parameters and no shared memory.
    """
    THREADS: gl.constexpr = 32 * gl.num_warps()
    index = gl.program_id(0)
    follow_previous_kernel()
    length = gl.load(lengths + index * lengths_stride)
    out += index * out_stride
    for first in range(0, k, 4 * THREADS):
        column = first + thread_index() + THREADS * own_range(4)
        kept = gl.where(column < length, column, -1)
        store_global(out + column, gl.where(length > columns, MISSING_INDEX, kept), column < k)


@gluon.jit
def topk(
    logits: gl.tensor,
    lengths: gl.tensor,
    starts: gl.tensor,
    table: gl.tensor,
    scratch: gl.tensor,
    out: gl.tensor,
    only_lists: gl.int32,
    parts: gl.int32,
    longest_whole: gl.int32,
    early: gl.int32,
    ahead: gl.int32,
    columns: gl.int32,
    k: gl.int32,
    logits_stride: gl.int64,
    tokens: gl.int32,
    lengths_stride: gl.int64,
    lengths_token_stride: gl.int64,
    has_starts: gl.int32,
    starts_stride: gl.int64,
    sharing: gl.int32,
    table_stride: gl.int64,
    width: gl.int32,
    page_size: gl.int32,
    out_stride: gl.int64,
    ROOM: gl.constexpr,
    STAGED: gl.constexpr,
) -> None:
    """A program takes a row; or with `only_lists`, one of its `parts`, for the next launch.

    Rows of up to `longest_whole` columns have no parts. `early` columns are prefetched before the
    row's length is known, and `ahead` during the sample. `sharing` rows have one row of the table.
    Without a table, `page_size` is 0. A STAGED row comes through shared memory.
    """
    # The ring and the lists; then 512 bytes of small things, and the histogram or up to k winners.
    LISTS: gl.constexpr = 2 if STAGED else 1
    RING: gl.constexpr = ring_bytes(logits.dtype.element_ty, 32 * gl.num_warps())
    BEFORE: gl.constexpr = 4 * LISTS * ROOM + (RING if STAGED else 0)
    shared = reserve_shared(BEFORE + 512 + max(4 * BINS, 2 * ROOM)) + BEFORE
    if STAGED:
        open_ring(shared)
    index = _divide(gl.program_id(0), gl.where(only_lists != 0, parts, 1))
    request = _divide(index, tokens)
    lengths += request * lengths_stride + (index - request * tokens) * lengths_token_stride
    row = logits + index * logits_stride
    prefetch_few(row, early)
    follow_previous_kernel()
    start = gl.load(starts + index * starts_stride, has_starts != 0, other=0)
    length = gl.load(lengths)
    clear_histogram(shared)
    sync_threads()
    if page_size > 0:
        table += _divide(index, sharing) * table_stride
    paging = table, width, page_size
    outside = (length > 0) & ((start < 0) | (length > columns - start))
    length = gl.where(outside, 0, length)
    row, out = row + start, out + index * out_stride

    count, has_parts = 0, length > longest_whole
    if has_parts & (only_lists == 0):
        count = join_lists(scratch, parts, shared, ROOM, LISTS)
    elif has_parts | ((length > ROOM) & (only_lists == 0)):
        begin, size = 0, length
        if has_parts:
            windows = (length - 1) // WINDOW + 1
            share = quotient(windows - 1, parts) + 1
            begin = gl.minimum((gl.program_id(0) - index * parts) * share, windows)
            size = gl.minimum(length - begin * WINDOW, share * WINDOW)
            begin *= WINDOW
        if size > 0:
            floor = sample_floor(row, length, k, (begin, size), ahead, shared, ROOM, STAGED)
            if STAGED:
                count = list_staged(row, (begin, size), floor, shared, ROOM)
            else:
                count = list_columns(row, length, (begin, size), floor, shared, ROOM)
        if has_parts:
            save_list(scratch, count, shared, ROOM, LISTS)
    if only_lists == 0:
        if length > k:
            is_listed = (count >= k) & (count <= ROOM)
            count, values = gl.where(is_listed, count, length), shared - 4 * ROOM
            _select((row, count, is_listed, values if STAGED else None), k, out, paging, shared)
        else:
            _keep_all(row, length, k, gl.where(outside, MISSING_INDEX, -1), out, paging)


hash_in_order(globals())
