"""`list_columns` for a program that has its SM's shared memory to itself. The code is a thread's.

Bulk copies bring the row into a ring while the sample is searched. A thread then has neighbouring
columns, and lists their logits too, so that the selection need not gather them from L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ._cache import hash_in_order
from ._threads import (
    bytes_of,
    copy_bulk,
    count_bits,
    expect_bytes,
    highest_bit,
    init_barrier,
    l2_policy,
    load_shared_bits,
    load_shared_four,
    prefix_sum,
    shift_in,
    store_shared,
    sync_threads,
    thread_index,
    wait_barrier,
)
from ._topk_search import BARRIERS, SUMS, list_address

RUN = gl.constexpr(32)  # a thread's columns in a step
STAGES = gl.constexpr(2)  # of a step's columns each


@gluon.constexpr_function
def ring_bytes(dtype: gl.dtype, threads: int) -> int:
    return STAGES.value * RUN.value * threads * dtype.primitive_bitwidth // 8


@gluon.jit
def _stage_address(
    row: gl.tensor, step: gl.tensor, shared: gl.tensor, ROOM: gl.constexpr
) -> gl.tensor:
    """The ring lies before the lists of columns and of logits."""
    STEP: gl.constexpr = RUN * 32 * gl.num_warps()
    return shared - 8 * ROOM - ((step & (STAGES - 1)) + 1) * bytes_of(row, STEP)


@gluon.jit
def _copy_step(
    row: gl.tensor, part: gl.tuple, step: gl.tensor, shared: gl.tensor, ROOM: gl.constexpr
) -> None:
    """A row's width is a multiple of 16 bytes, so its length may be rounded up."""
    STEP: gl.constexpr = RUN * 32 * gl.num_warps()
    begin, size = part
    if step <= (size - 1) // STEP:
        barrier = shared + BARRIERS + 8 * (step & (STAGES - 1))
        nbytes = (bytes_of(row, gl.minimum(size - step * STEP, STEP)) + 15) & -16
        expect_bytes(barrier, nbytes)
        target = _stage_address(row, step, shared, ROOM)
        copy_bulk(target, row + begin + step * STEP, nbytes, barrier, l2_policy(False))


@gluon.jit
def open_ring(shared: gl.tensor) -> None:
    """A barrier of the threads must follow."""
    if thread_index() < STAGES:
        init_barrier(shared + BARRIERS + 8 * thread_index(), 1)


@gluon.jit
def fill_ring(row: gl.tensor, part: gl.tuple, shared: gl.tensor, ROOM: gl.constexpr) -> None:
    if thread_index() == 32 * gl.num_warps() - 1:
        for step in gl.static_range(STAGES):
            _copy_step(row, part, step, shared, ROOM)


@gluon.jit
def _sign_if_below(x: gl.tensor, floor: gl.tensor) -> gl.tensor:
    """Comparisons and shifts share a slow pipe, so this subtracts. Saturation makes NaN zero."""
    ptx: gl.constexpr = """{
        .reg .f32 gap;
        sub.sat.f32 gap, $2, $1;
        sub.f32 $0, 0f00000000, gap;
    }"""
    return gl.inline_asm_elementwise(ptx, "=r,f,f", [x, floor], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _not_below(row: gl.tensor, run: gl.tensor, floor: gl.tensor) -> gl.tensor:
    """A bit for each logit of the run at that address.

    Lanes begin at different pieces of 16 bytes, which are in different banks.
    """
    PIECE: gl.constexpr = 128 // row.dtype.element_ty.primitive_bitwidth  # columns
    PIECES: gl.constexpr = RUN // PIECE
    turn, below = (thread_index() * PIECES >> 3) & (PIECES - 1), 0
    for piece in gl.static_range(PIECES - 1, -1, -1):
        words = load_shared_four(run + 16 * ((turn + piece) & (PIECES - 1)))
        for i in gl.static_range(PIECE - 1, -1, -1):
            if PIECE == 4:
                bits = words[i]
            elif i % 2:
                bits = words[i // 2] & -0x10000
            else:
                bits = words[i // 2] << 16
            below = shift_in(below, _sign_if_below(bits.to(gl.float32, bitcast=True), floor), 1)
    return ~shift_in(below, below, PIECE * turn)


@gluon.jit
def list_staged(
    row: gl.tensor, part: gl.tuple, floor: gl.tensor, shared: gl.tensor, ROOM: gl.constexpr
) -> gl.tensor:
    """Counts the columns of `part` that are not below `floor`, and lists them while they fit."""
    STEP: gl.constexpr = RUN * 32 * gl.num_warps()
    begin, size = part
    steps, column, count = (size - 1) // STEP + 1, RUN * thread_index(), 0
    for step in range(steps):
        run = _stage_address(row, step, shared, ROOM) + bytes_of(row, RUN) * thread_index()
        bits, left = 0, size - step * STEP - RUN * thread_index()
        wait_barrier(shared + BARRIERS + 8 * (step & (STAGES - 1)), step // STAGES & 1)
        if left > 0:
            bits = _not_below(row, run, floor)
            bits = gl.where(left < RUN, bits & ~(-1 << left), bits)
        before, total = prefix_sum(count_bits(bits), shared + SUMS + 128 * (step & 1))
        place = list_address(shared, count + before)
        count += total
        bits = gl.where(count <= ROOM, bits, 0)
        while bits != 0:
            own = highest_bit(bits & -bits)
            logit = load_shared_bits(run + bytes_of(row, own), row.dtype.element_ty)
            store_shared(place, begin + column + own, True)
            store_shared(place - 4 * ROOM, logit, True)
            bits, place = bits & (bits - 1), place - 4
        if step + STAGES < steps:
            sync_threads()
            if thread_index() == 0:
                _copy_step(row, part, step + STAGES, shared, ROOM)
        column += STEP
    sync_threads()
    return count


hash_in_order(globals())
