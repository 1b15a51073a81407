"""CUDA's view of a program, for kernels that need what Gluon lacks: atomics, and bulk copies.

Triton keeps a copy of each scalar in every thread, and never compares them. So a scalar that
depends on `thread_index` is a thread's own variable, and a tensor from `own_range` is its own
array. Only `gl.store` would notice, as it lets one thread write for all: use `store_global`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ._cache import hash_in_order

#: Triton 3.7 renamed it.
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
_FOUR_WORDS = gl.constexpr((gl.int32,) * 4)
_LOAD_RUN = gl.constexpr(
    (
        "ld.shared.b32 $0, [$1];",
        "ld.shared.v2.b32 {$0, $1}, [$2];",
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
    )
)
_RUN_OPERANDS = gl.constexpr(tuple(",".join(["=r"] * n + ["r"] * n) for n in (1, 2, 4)))


@gluon.jit
def _value(ptx: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(ptx, constraints, operands, gl.int32, is_pure=True, pack=1)


@gluon.jit
def _effect(ptx: gl.constexpr, constraints: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    """Keeps its place in the program. `$0` is the result, even if the instruction has none."""
    return gl.inline_asm_elementwise(ptx, constraints, operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def thread_index() -> gl.tensor:
    return _value("mov.u32 $0, %tid.x;", "=r", ())


@gluon.jit
def unhoisted(x: gl.tensor) -> gl.tensor:
    """What depends on it is worked out in the loop that asks, and holds no registers outside."""
    return _effect("mov.b32 $0, $1;", "=r,r", (x,))


@gluon.jit
def own_range(SIZE: gl.constexpr) -> gl.tensor:
    """0 to SIZE - 1, all in each thread's registers."""
    return gl.arange(0, SIZE, gl.BlockedLayout([SIZE], [32], [gl.num_warps()], [0]))


@gluon.jit
def quotient(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Neither is negative, which saves instructions."""
    return (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)


@gluon.jit
def count_bits(x: gl.tensor) -> gl.tensor:
    return _value("popc.b32 $0, $1;", "=r,r", (x,))


@gluon.jit
def highest_bit(x: gl.tensor) -> gl.tensor:
    return _value("bfind.u32 $0, $1;", "=r,r", (x,))


@gluon.jit
def shift_in(high: gl.tensor, low: gl.tensor, count: gl.tensor) -> gl.tensor:
    """`high << count`, filled up with the top bits of `low`."""
    return _value("shf.l.wrap.b32 $0, $2, $1, $3;", "=r,r,r,r", (high, low, count))


@gluon.jit
def bytes_of(pointer: gl.tensor, elements: gl.tensor) -> gl.tensor:
    return elements * (pointer.dtype.element_ty.primitive_bitwidth // 8)


@gluon.jit
def pack_bits(flags: gl.tensor) -> gl.tensor:
    """Of a thread's array."""
    return gl.sum(gl.where(flags, 1 << own_range(flags.shape[0]), 0), 0)


@gluon.jit
def shared_start() -> gl.tensor:
    """The address of a kernel's only allocation."""
    return _value("mov.u32 $0, global_smem;", "=r", ())


@gluon.jit
def reserve_shared(BYTES: gl.constexpr) -> gl.tensor:
    """The address of the kernel's shared memory. It must have no other use for any."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    THREADS: gl.constexpr = 32 * gl.num_warps()
    ROWS: gl.constexpr = (BYTES - 1) // (4 * THREADS) + 1
    words = gl.allocate_shared_memory(gl.int32, [ROWS, THREADS], layout)
    # Triton declares `global_smem` only if it has used it itself.
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    words.index(ROWS - 1).store(gl.zeros([THREADS], gl.int32, spread))
    return shared_start()


@gluon.jit
def load_shared(address: gl.tensor) -> gl.tensor:
    return _effect("ld.shared.b32 $0, [$1];", "=r,r", (address,))


@gluon.jit
def load_shared_bits(address: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """One element, in the low bits of a word."""
    if DTYPE.primitive_bitwidth == 16:
        return _effect("ld.shared.u16 $0, [$1];", "=r,r", (address,))
    else:
        return load_shared(address)


@gluon.jit
def load_shared_four(address: gl.tensor) -> gl.tuple:
    return gl.inline_asm_elementwise(
        _LOAD_RUN.value[2], "=r,=r,=r,=r,r", [address], _FOUR_WORDS.value, is_pure=False, pack=1
    )


@gluon.jit
def load_shared_runs(addresses: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """A tensor of words, in whose layout a thread has aligned runs of 1, 2 or 4."""
    ptx: gl.constexpr = _LOAD_RUN.value[RUN // 2]
    return gl.inline_asm_elementwise(
        ptx, _RUN_OPERANDS.value[RUN // 2], [addresses], gl.int32, is_pure=False, pack=RUN
    )


@gluon.jit
def store_shared(address: gl.tensor, x: gl.tensor, wanted: gl.tensor) -> None:
    _effect("@$3 st.shared.b32 [$1], $2;", "=r,r,r,b", (address, x, wanted))


@gluon.jit
def store_shared_four(address: gl.tensor, x: gl.tuple) -> None:
    _effect(
        "st.shared.v4.b32 [$1], {$2, $3, $4, $5};",
        "=r,r,r,r,r,r",
        (address, x[0], x[1], x[2], x[3]),
    )


@gluon.jit
def append_shared(
    address: gl.tensor, x: gl.tensor, bits: gl.tensor, BIT: gl.constexpr
) -> gl.tensor:
    """Stores `x` if that bit is set, and returns the next free address."""
    ptx: gl.constexpr = """{
        .reg .pred wanted;
        .reg .b32 bit;
        and.b32 bit, $3, $4;
        setp.ne.b32 wanted, bit, 0;
        @wanted st.shared.b32 [$1], $2;
        @wanted add.s32 $0, $1, 4;
    }"""
    return _effect(ptx, "=r,0,r,r,n", (address, x, bits, 1 << BIT))


@gluon.jit
def load_strided(first: gl.tensor, step: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """With one instruction for each address."""
    offsets = own_range(SIZE) * (first.dtype.element_ty.primitive_bitwidth // 8)
    ptx: gl.constexpr = "mad.wide.u32 $0, $1, $2, $3;"
    addresses = gl.inline_asm_elementwise(
        ptx, "=l,r,r,l", [step, offsets, first], gl.int64, is_pure=True, pack=1
    )
    return gl.load(addresses.to(first.dtype))


@gluon.jit
def increment_shared(address: gl.tensor) -> None:
    """Lanes with the same address take one turn together."""
    _effect("red.shared.add.u32 [$1], 1;", "=r,r", (address,))


@gluon.jit
def store_global(pointer: gl.tensor, x: gl.tensor, wanted: gl.tensor) -> None:
    _effect("@$3 st.global.b32 [$1], $2;", "=r,l,r,b", (pointer, x, wanted))


@gluon.jit
def init_barrier(barrier: gl.tensor, ARRIVALS: gl.constexpr) -> None:
    ptx: gl.constexpr = """mbarrier.init.shared::cta.b64 [$1], $2;
        fence.mbarrier_init.release.cluster;"""
    _effect(ptx, "=r,r,n", (barrier, ARRIVALS))


@gluon.jit
def expect_bytes(barrier: gl.tensor, size: gl.tensor) -> None:
    """And arrives."""
    _effect("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", "=r,r,r", (barrier, size))


@gluon.jit
def l2_policy(evicts_first: gl.tensor) -> gl.tensor:
    ptx: gl.constexpr = """{
        .reg .b64 first, normal;
        createpolicy.fractional.L2::evict_first.b64 first, 1.0;
        createpolicy.fractional.L2::evict_normal.b64 normal, 1.0;
        selp.b64 $0, first, normal, $1;
    }"""
    return gl.inline_asm_elementwise(ptx, "=l,b", [evicts_first], gl.int64, is_pure=True, pack=1)


@gluon.jit
def copy_bulk(
    target: gl.tensor, source: gl.tensor, size: gl.tensor, barrier: gl.tensor, policy: gl.tensor
) -> None:
    """Into shared memory. The addresses and the size are multiples of 16 bytes."""
    ptx: gl.constexpr = (
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [$1], [$2], $3, [$4], $5;"
    )
    _effect(ptx, "=r,r,l,r,r,l", (target, source, size, barrier, policy))


@gluon.jit
def wait_barrier(barrier: gl.tensor, phase: gl.tensor) -> None:
    ptx: gl.constexpr = """{
        .reg .pred done;
        again:
        mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
        @!done bra again;
    }"""
    _effect(ptx, "=r,r,r", (barrier, phase))


@gluon.jit
def prefetch(pointer: gl.tensor, elements: gl.tensor) -> None:
    """Starts to bring a range into L2, but for its unaligned ends."""
    size = (bytes_of(pointer, elements) - 15) & -16
    if (thread_index() == 32 * gl.num_warps() - 1) & (size > 0):
        first = (pointer.to(gl.int64) + 15) & -16
        _effect("cp.async.bulk.prefetch.L2.global [$1], $2;", "=r,l,r", (first, size))


@gluon.jit
def prefetch_line(pointer: gl.tensor, wanted: gl.tensor) -> None:
    _effect("@$2 prefetch.global.L2 [$1];", "=r,l,b", (pointer, wanted))


@gluon.jit
def prefetch_few(pointer: gl.tensor, elements: gl.tensor) -> None:
    """Up to 16 elements for each thread. It holds up its warp for less time than `prefetch`."""
    first = 16 * thread_index()
    prefetch_line(pointer + first, first < elements)


@gluon.jit
def follow_previous_kernel() -> None:
    """Waits for its results, and lets the next kernel start, which must wait likewise."""
    _effect("griddepcontrol.wait;", "=r", ())
    _effect("griddepcontrol.launch_dependents;", "=r", ())


@gluon.jit
def ballot(flag: gl.tensor) -> gl.tensor:
    return _effect("vote.sync.ballot.b32 $0, $1, -1;", "=r,b", (flag,))


@gluon.jit
def from_lane(x: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    return _effect("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,n", (x, LANE))


@gluon.jit
def warp_sum(x: gl.tensor) -> gl.tensor:
    return _effect("redux.sync.add.s32 $0, $1, -1;", "=r,r", (x,))


@gluon.jit
def transpose_bits(x: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """In each group of SIZE lanes, bit i of lane j becomes bit j of lane i.

    With 16, the word's halves are two matrices.
    """
    lane = thread_index()
    for step in gl.static_range(5):
        if 1 << step < SIZE:
            is_upper = lane & (1 << step) != 0
            low_bits = gl.to_tensor(0xFFFFFFFF // ((1 << (1 << step)) + 1))
            kept = gl.where(is_upper, ~low_bits, low_bits)
            other = _effect("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", (x, 1 << step))
            turn = gl.where(is_upper, 32 - (1 << step), 1 << step)
            other = shift_in(other, other, turn)
            x = (x & kept) | (other & ~kept)
    return x


@gluon.jit
def prefix_sum(x: gl.tensor, slots: gl.tensor) -> gl.tuple:
    """The sum over all earlier threads, and over all.

    `slots` has a word for each warp, and is free again after another barrier.
    """
    ptx: gl.constexpr = """{
        .reg .pred inside;
        .reg .b32 other;
        shfl.sync.up.b32 other|inside, $1, $2, 0, -1;
        mov.b32 $0, $1;
        @inside add.s32 $0, $0, other;
    }"""
    warp, lane, running = thread_index() >> 5, thread_index() & 31, x
    for step in gl.static_range(5):
        running = _effect(ptx, "=r,r,r", (running, 1 << step))
    store_shared(slots + 4 * warp, running, lane == 31)
    sync_threads()
    sums = load_shared(slots + 4 * (lane & (gl.num_warps() - 1)))
    before = warp_sum(gl.where(lane < warp, sums, 0))
    return before + running - x, warp_sum(gl.where(lane < gl.num_warps(), sums, 0))


hash_in_order(globals())
