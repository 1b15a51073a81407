"""One CTA's `out = a @ b.T`, with no descriptor and no operand address written out here."""

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import SmemAllocator, blackwell_helpers

_TYPES = {"e4m3": cutlass.Float8E4M3FN, "e5m2": cutlass.Float8E5M2}
_COLUMNS = 256  # of tensor memory: the result, then A
_THREADS = 128


@cute.kernel
def _product(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    (m, k), n = a.shape, b.shape[0]
    thread, _, _ = cute.arch.thread_idx()
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    operation = tcgen05.MmaF8F6F4Op(
        a.element_type,
        b.element_type,
        Float32,
        (m, n, 32),
        tcgen05.CtaGroup.ONE,
        tcgen05.OperandSource.TMEM,
        OperandMajorMode.K,
        OperandMajorMode.MN,
    )
    mma = cute.make_tiled_mma(operation)
    share = mma.get_slice(0)

    allocator = SmemAllocator()
    done, slot = allocator.allocate_array(Int64, 1), allocator.allocate_array(Int32, 1)
    layout = blackwell_helpers.make_smem_layout_b(mma, (m, n, k), b.element_type, 1)
    staged = allocator.allocate_tensor(b.element_type, layout.outer, 1024, layout.inner)
    staged = staged[None, None, None, 0]
    if warp == 0:
        cute.arch.alloc_tmem(_COLUMNS, slot)
    if thread == 0:
        cute.arch.mbarrier_init(done, 1)
    cute.arch.mbarrier_init_fence()
    b_values = share.partition_B(b)
    for index in range(thread, n * k, _THREADS):
        staged[index] = b_values[index]
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_threads()

    base = cute.arch.retrieve_tmem_ptr(Float32, 16, slot)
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

    load = cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition(32)), Float32)
    load = tcgen05.make_tmem_copy(load, sums)
    results = load.get_slice(thread).partition_D(share.partition_C(out))
    registers = cute.make_rmem_tensor(results.shape, Float32)
    cute.copy(load, load.get_slice(thread).partition_S(sums), registers)
    cute.arch.fence_view_async_tmem_load()
    results.store(registers.load())
    cute.arch.sync_threads()
    if warp == 0:
        cute.arch.dealloc_tmem(base, _COLUMNS)


@cute.jit
def _launch(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    _product(a, b, out).launch(grid=(1, 1, 1), block=(_THREADS, 1, 1))


def compile_product(a_kind, b_kind, m, n, k):
    """All three tensors are row-major. Their layouts are static, so a parameter is an address."""

    def tensor(dtype, *shape):
        return cute.runtime.make_fake_tensor(dtype, shape, (shape[1], 1), assumed_align=16)

    a, b = tensor(_TYPES[a_kind], m, k), tensor(_TYPES[b_kind], n, k)
    cute.compile(_launch, a, b, tensor(Float32, m, n))
