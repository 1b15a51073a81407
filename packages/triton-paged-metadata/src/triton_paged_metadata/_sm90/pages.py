"""A ring of tiles of the indexer's cache in shared memory. The code is a thread's.

A box is a page, or a tile's part of a larger one. It lies in the ring as a page does in the cache,
keys and then scales, so one bulk copy brings it. A warp's rows are all in one box.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._cache import hash_in_order
from .._threads import (
    copy_bulk,
    expect_bytes,
    init_barrier,
    load_shared,
    load_shared_runs,
    shared_start,
    thread_index,
    wait_barrier,
)
from .._tiles import SM90_PAGED_KEYS

KEYS = gl.constexpr(SM90_PAGED_KEYS)
WARP_KEYS = gl.constexpr(SM90_PAGED_KEYS // 4)


class Cache(NamedTuple):
    start: gl.tensor
    pages: gl.tensor
    page_stride: gl.tensor
    policy: gl.tensor  # of L2


@dataclass(frozen=True)
class Ring:
    start: int  # in bytes, from `shared_start`
    stages: int
    page: int
    dim: int
    barriers: int  # they follow the tiles
    end: int


@gluon.constexpr_function
def ring_at(start: int, stages: int, page: int, dim: int) -> Ring:
    barriers = start + stages * SM90_PAGED_KEYS * (dim + 4)
    return Ring(start, stages, page, dim, barriers, end=barriers + 8 * stages)


@gluon.jit
def open_ring(RING: gl.constexpr) -> None:
    """A barrier of the threads must follow."""
    if thread_index() < RING.stages:
        init_barrier(shared_start() + RING.barriers + 8 * thread_index(), max(KEYS // RING.page, 1))


@gluon.jit
def own_box(PAGE: gl.constexpr) -> gl.tensor:
    """The first row of this warp's box."""
    return (thread_index() >> 5) * WARP_KEYS & -PAGE if PAGE < KEYS else gl.to_tensor(0)


@gluon.jit
def has_page(cache: Cache, page: gl.tensor) -> gl.tensor:
    return page.to(gl.uint32) < cache.pages.to(gl.uint32)


@gluon.jit
def _stage(RING: gl.constexpr, count: gl.tensor) -> gl.tuple:
    """The addresses of this warp's box of the tile, and of the tile's barrier."""
    stage = (count % RING.stages).to(gl.int32)
    box = shared_start() + RING.start + (stage * KEYS + own_box(RING.page)) * (RING.dim + 4)
    return box, shared_start() + RING.barriers + 8 * stage


@gluon.jit
def fetch(
    RING: gl.constexpr, count: gl.tensor, cache: Cache, page: gl.tensor, key: gl.tensor
) -> None:
    """Starts this warp's box of the tile that begins at `key`. One thread calls it for each box."""
    PAGE: gl.constexpr = RING.page
    DIM: gl.constexpr = RING.dim
    BYTES: gl.constexpr = min(PAGE, KEYS) * (DIM + 4)
    box, barrier = _stage(RING, count)
    expect_bytes(barrier, gl.where(has_page(cache, page), BYTES, 0))
    if has_page(cache, page):
        source = cache.start + page.to(gl.uint32).to(gl.int64) * cache.page_stride
        if PAGE <= KEYS:
            copy_bulk(box, source, BYTES, barrier, cache.policy)
        else:
            row = (key % PAGE).to(gl.int32)
            copy_bulk(box, source + row * DIM, KEYS * DIM, barrier, cache.policy)
            scales = source + PAGE * DIM + 4 * row
            copy_bulk(box + KEYS * DIM, scales, 4 * KEYS, barrier, cache.policy)


@gluon.jit
def deal_channels(words: gl.tensor) -> gl.tensor:
    """e4m3 rows from their words, in the order that gives a lane of the MMA whole runs of words.

    A bulk copy cannot swizzle, so without this a warp's loads would meet in four banks. A dot
    product does not depend on the order, if K and Q have the same.
    """
    ROWS: gl.constexpr = words.shape[0]
    DIM: gl.constexpr = 4 * words.shape[1]
    words = gl.permute(gl.reshape(words, (ROWS, 2, 4, DIM // 32)), (0, 1, 3, 2))
    twice = gl.join(words, words)
    each_byte = gl.reshape(gl.join(twice, twice), (ROWS, DIM))
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r,r,r", [each_byte], gl.float8e4nv, is_pure=True, pack=4
    )


@gluon.jit
def read(RING: gl.constexpr, count: gl.tensor, MMA: gl.constexpr, SCALES: gl.constexpr) -> gl.tuple:
    """Waits for a tile. Returns its keys, as the MMA's operand, and its scales' bits."""
    DIM: gl.constexpr = RING.dim
    BOX: gl.constexpr = min(RING.page, KEYS)
    RUNS: gl.constexpr = gl.DotOperandLayout(0, MMA, DIM // 32)
    box, barrier = _stage(RING, count)
    row = gl.arange(0, KEYS, gl.SliceLayout(1, RUNS))[:, None] % BOX
    word = gl.arange(0, DIM // 4, gl.SliceLayout(0, RUNS))[None, :]
    wait_barrier(barrier, (count // RING.stages & 1).to(gl.int32))
    keys = deal_channels(load_shared_runs(box + row * DIM + 4 * word, DIM // 32))
    scales = load_shared(box + BOX * DIM + 4 * (gl.arange(0, KEYS, SCALES) % BOX))
    return gl.convert_layout(keys, gl.DotOperandLayout(0, MMA, 4), assert_trivial=True), scales


hash_in_order(globals())
