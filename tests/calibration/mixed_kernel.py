"""One CTA's `out = a @ b.T`, with no descriptor and no operand address written out here."""

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import SmemAllocator, blackwell_helpers
from flash_attn.cute.blackwell_helpers import gemm_ws_ptx_partial

_TYPES = {"e4m3": cutlass.Float8E4M3FN, "e5m2": cutlass.Float8E5M2}
_COLUMNS = 256  # of tensor memory: the result, then A
_THREADS = 128


def _tiled_mma(a, b, a_source):
    operation = tcgen05.MmaF8F6F4Op(
        a.element_type,
        b.element_type,
        Float32,
        (a.shape[0], b.shape[0], 32),
        tcgen05.CtaGroup.ONE,
        a_source,
        OperandMajorMode.K,
        OperandMajorMode.MN,
    )
    return cute.make_tiled_mma(operation)


def _staged(allocator, layout, values):
    staged = allocator.allocate_tensor(values.element_type, layout.outer, 1024, layout.inner)
    _fill(staged := staged[None, None, None, 0], values)
    return staged


@cute.jit
def _fill(staged, values):
    for index in range(cute.arch.thread_idx()[0], cute.size(values), _THREADS):
        staged[index] = values[index]


@cute.jit
def _open(done, slot):
    """Tensor memory, once the barrier and the staged operands are ready too."""
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
        cute.arch.alloc_tmem(_COLUMNS, slot)
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(done, 1)
    cute.arch.mbarrier_init_fence()
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_threads()
    return cute.arch.retrieve_tmem_ptr(Float32, 16, slot)


def _write(sums, out, thread):
    load = cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition(32)), Float32)
    load = tcgen05.make_tmem_copy(load, sums)
    results = load.get_slice(thread).partition_D(out)
    registers = cute.make_rmem_tensor(results.shape, Float32)
    cute.copy(load, load.get_slice(thread).partition_S(sums), registers)
    cute.arch.fence_view_async_tmem_load()
    results.store(registers.load())
    cute.arch.sync_threads()


@cute.kernel
def _product(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    (m, k), n = a.shape, b.shape[0]
    thread, _, _ = cute.arch.thread_idx()
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    mma = _tiled_mma(a, b, tcgen05.OperandSource.TMEM)
    share = mma.get_slice(0)

    allocator = SmemAllocator()
    done, slot = allocator.allocate_array(Int64, 1), allocator.allocate_array(Int32, 1)
    layout = blackwell_helpers.make_smem_layout_b(mma, (m, n, k), b.element_type, 1)
    staged = _staged(allocator, layout, share.partition_B(b))
    base = _open(done, slot)

    sums = cute.make_tensor(base, mma.make_fragment_C(mma.partition_shape_C((m, n))).layout)
    held = cute.make_tensor(
        cute.recast_ptr(base + n, dtype=a.element_type),
        mma.make_fragment_A(mma.partition_shape_A((m, k))).layout,
    )
    store = cute.make_copy_atom(tcgen05.St32x32bOp(tcgen05.Repetition(8)), a.element_type)
    store = tcgen05.make_tmem_copy(store, held)
    a_values = store.get_slice(thread).partition_S(share.partition_A(a))
    registers = cute.make_rmem_tensor(a_values.shape, a.element_type)
    registers.store(a_values.load())
    cute.copy(store, registers, store.get_slice(thread).partition_D(held))
    cute.arch.fence_view_async_tmem_store()
    cute.arch.sync_threads()

    if warp == 0:
        right = mma.make_fragment_B(staged)
        for step in cutlass.range_constexpr(k // 32):
            mma.set(tcgen05.Field.ACCUMULATE, step > 0)
            cute.gemm(mma, sums, held[None, None, step], right[None, None, step], sums)
        with cute.arch.elect_one():
            tcgen05.commit(done)
    cute.arch.mbarrier_wait(done, 0)

    _write(sums, share.partition_C(out), thread)
    if warp == 0:
        cute.arch.dealloc_tmem(base, _COLUMNS)


@cute.kernel
def _folded_product(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    """With 64 rows. The upper lanes of tensor memory get the later half of the columns."""
    (m, k), n = a.shape, b.shape[0]
    thread, _, _ = cute.arch.thread_idx()
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    mma = _tiled_mma(a, b, tcgen05.OperandSource.SMEM)
    share = mma.get_slice(0)

    allocator = SmemAllocator()
    done, slot = allocator.allocate_array(Int64, 1), allocator.allocate_array(Int32, 1)
    layout = blackwell_helpers.make_smem_layout_a(mma, (m, n, k), a.element_type, 1)
    left = _staged(allocator, layout, share.partition_A(a))
    layout = blackwell_helpers.make_smem_layout_b(mma, (m, n, k), b.element_type, 1)
    right = _staged(allocator, layout, share.partition_B(b))
    base = _open(done, slot)

    if warp == 0:
        fragments = mma.make_fragment_A(left), mma.make_fragment_B(right)
        gemm_ws_ptx_partial(mma.op, Int32(base.toint()), *fragments, left, right, zero_init=True)
        with cute.arch.elect_one():
            tcgen05.commit(done)
    cute.arch.mbarrier_wait(done, 0)

    sums = cute.make_tensor(base, cute.make_layout((2 * m, n // 2), stride=(1 << 16, 1)))
    folded = cute.make_layout(((m, 2), n // 2), stride=((n, n // 2), 1))
    _write(sums, cute.make_tensor(out.iterator, folded), thread)
    if warp == 0:
        cute.arch.dealloc_tmem(base, _COLUMNS)


@cute.jit
def _launch(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    kernel = _product if cutlass.const_expr(a.shape[0] == _THREADS) else _folded_product
    kernel(a, b, out).launch(grid=(1, 1, 1), block=(_THREADS, 1, 1))


def compile_product(a_kind, b_kind, m, n, k):
    """All three tensors are row-major. Their layouts are static, so a parameter is an address."""

    def tensor(dtype, *shape):
        return cute.runtime.make_fake_tensor(dtype, shape, (shape[1], 1), assumed_align=16)

    a, b = tensor(_TYPES[a_kind], m, k), tensor(_TYPES[b_kind], n, k)
    cute.compile(_launch, a, b, tensor(Float32, m, n))
