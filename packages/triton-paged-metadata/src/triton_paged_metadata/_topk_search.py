"""Finds the k-th best of some entries, by radix selection. The code is a thread's.

Entries are a row's columns, or those of a list. A program holds a tile of them in its registers. A
histogram of their keys' top bits shows the bin of the k-th, the next bits split that bin, and so on
until a bin ends at the k-th.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ._cache import hash_in_order
from ._threads import (
    increment_shared,
    load_shared,
    load_shared_four,
    own_range,
    prefix_sum,
    store_shared,
    store_shared_four,
    sync_threads,
    thread_index,
)

OWN = gl.constexpr(16)  # a thread's entries in a tile
BITS = gl.constexpr(11)  # of a key, for one histogram
BINS = gl.constexpr(1 << BITS.value)

# Shared memory, in bytes from `shared`. The list lies before it, and grows downwards.
SUMS = gl.constexpr(0)  # two sets of slots for `prefix_sum`
FOUND = gl.constexpr(256)  # what a histogram showed
BARRIERS = gl.constexpr(288)  # of the ring in `_topk_staged.py`
HISTOGRAM = gl.constexpr(384)  # and one more bin, for the keys that are outside it


@gluon.jit
def key_of(x: gl.tensor) -> gl.tensor:
    """Unsigned, and smallest for the best logit. All NaNs have one key, as have the zeros."""
    NAN: gl.constexpr = 0x007EFFFF if x.dtype == gl.bfloat16 else 0x007FFFFE
    x = x.to(gl.float32)
    bits = x.to(gl.int32, bitcast=True)
    return gl.where(x < 0, bits, gl.maximum(~bits & 0x7FFFFFFF, NAN)).to(gl.uint32)


@gluon.jit
def logit_of(key: gl.tensor) -> gl.tensor:
    bits = key.to(gl.int32)
    return gl.where(bits < 0, bits, bits ^ 0x7FFFFFFF).to(gl.float32, bitcast=True)


@gluon.jit
def list_address(shared: gl.tensor, entry: gl.tensor) -> gl.tensor:
    return shared - 4 - 4 * entry


@gluon.jit
def warp_has_entries(left: gl.tensor) -> gl.tensor:
    return (thread_index() >> 5) * (32 * OWN) < left


@gluon.jit
def load_keys(entries: gl.tuple, first: gl.tensor, shared: gl.tensor) -> gl.tensor:
    """Of the tile from entry `first`. Half a warp has 256 entries, and a lane every 16th of them.

    Entries are the listed columns, or else all. The padding is -inf, and loses its ties because it
    comes last. `logits` is the address of the listed columns' logits, or None.
    """
    row, count, is_listed, logits = entries
    first += (thread_index() & -16) * OWN + (thread_index() & 15)
    offset = 16 * own_range(OWN)
    # The masks are spelt differently, or the compiler would work them out first and spill them.
    if is_listed:
        if logits is None:
            column = load_shared(list_address(shared, first) - 4 * offset)
            x = gl.load(row + column, offset < count - first, other=float("-inf"))
        else:
            bits = load_shared(list_address(logits, first) - 4 * offset)
            if row.dtype.element_ty == gl.bfloat16:
                bits = bits.to(gl.int16)
            x = bits.to(row.dtype.element_ty, bitcast=True)
            x = gl.where(offset < count - first, x, float("-inf")).to(x.dtype)
    else:
        x = gl.load(row + first + offset, offset <= count - 1 - first, other=float("-inf"))
    return key_of(x)


@gluon.jit
def clear_histogram(shared: gl.tensor) -> None:
    THREADS: gl.constexpr = 32 * gl.num_warps()
    for first in gl.static_range(0, BINS, 4 * THREADS):
        store_shared_four(shared + HISTOGRAM + 4 * first + 16 * thread_index(), (0, 0, 0, 0))


@gluon.jit
def _find_bin(wanted: gl.tensor, shared: gl.tensor) -> gl.tuple:
    """The bin of the `wanted`-th key, how many keys it must give, and how many more it has.

    The last result is 0 if a histogram of the top bits has no NaN. The bins are left empty.
    """
    SHARE: gl.constexpr = BINS // (32 * gl.num_warps())
    thread = thread_index()
    sync_threads()
    sizes: gl.tuple = ()
    ends: gl.tuple = ()  # how many keys the thread's bins have, up to each
    total = 0
    for i in gl.static_range(0, SHARE, 4):
        sizes += load_shared_four(shared + HISTOGRAM + 4 * (SHARE * thread + i))
    for i in gl.static_range(SHARE):
        total += sizes[i]
        ends += (total,)
    store_shared(shared + FOUND + 16, total, thread == (0x007FFFFF >> 32 - BITS) // SHARE)
    wanted -= prefix_sum(total, shared + SUMS)[0]
    if (wanted > 0) & (wanted <= total):
        # As unsigned, the least is that of the wanted bin, and the most that of the one before.
        found, least, most = SHARE * thread, (total - wanted).to(gl.uint32), (-wanted).to(gl.uint32)
        for i in gl.static_range(SHARE - 1):
            difference = (ends[i] - wanted).to(gl.uint32)
            least, most = gl.minimum(least, difference), gl.maximum(most, difference)
            found += (difference >> 31).to(gl.int32)
        store_shared_four(
            shared + FOUND, (found, -most.to(gl.int32), least, load_shared(shared + FOUND + 16))
        )
    clear_histogram(shared)
    sync_threads()
    return load_shared_four(shared + FOUND)


@gluon.jit
def _add_keys(
    keys: gl.tensor, low: gl.tensor, span: gl.tensor, shift: gl.tensor, shared: gl.tensor
) -> None:
    bins = gl.minimum(keys - low, span) >> shift.to(gl.uint32)
    increment_shared(shared + HISTOGRAM + 4 * bins.to(gl.int32))


@gluon.jit
def search(
    keys: gl.tensor, entries: gl.tuple, k: gl.tensor, slack: gl.tensor, shared: gl.tensor
) -> gl.tuple:
    """Narrows a range of keys around the k-th until at most `slack` follow it, or all are equal.

    `keys` are those of the only tile, or None. Returns the range's ends; how many of the k are in
    it, and whether that is all it has; and whether any entry may be NaN.
    """
    TILE: gl.constexpr = 32 * gl.num_warps() * OWN
    SAME_BITS: gl.constexpr = 16 if entries[0].dtype.element_ty == gl.bfloat16 else 0
    count, low, span = entries[1], gl.to_tensor(0).to(gl.uint32), gl.to_tensor(0xFFFFFFFF)
    shift, wanted, spare, nans = 32, k, 0x7FFFFFFF, -1
    while (shift > SAME_BITS) & (spare > slack):
        shift = gl.maximum(shift - BITS, 0)
        if keys is None:
            for tile in range((count - 1) // TILE + 1):
                _add_keys(load_keys(entries, tile * TILE, shared), low, span, shift, shared)
        elif warp_has_entries(count):
            _add_keys(keys, low, span, shift, shared)
        found, wanted, spare, top = _find_bin(wanted, shared)
        low, span = low + (found << shift).to(gl.uint32), (1 << shift).to(gl.uint32)
        nans = gl.where(nans < 0, top, nans)
    return low, low + span - 1, wanted, spare == 0, nans > 0


hash_in_order(globals())
