"""One CTA's `out = values`. CuTe DSL alone says which element a thread's register stands for."""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import tcgen05
from cutlass.utils import SmemAllocator

_THREADS = 128


def _tiled_copy(operation, held):
    atom = cute.make_copy_atom(getattr(tcgen05, operation)(tcgen05.Repetition(8)), Float32)
    return tcgen05.make_tmem_copy(atom, held)


def _pass_through(values, out, held, store, load):
    thread = cute.arch.thread_idx()[0]
    store, load = _tiled_copy(f"St{store}Op", held), _tiled_copy(f"Ld{load}Op", held)
    own = store.get_slice(thread).partition_S(values)
    registers = cute.make_rmem_tensor(own.shape, Float32)
    registers.store(own.load())
    cute.copy(store, registers, store.get_slice(thread).partition_D(held))
    cute.arch.fence_view_async_tmem_store()

    own = load.get_slice(thread).partition_D(out)
    registers = cute.make_rmem_tensor(own.shape, Float32)
    cute.copy(load, load.get_slice(thread).partition_S(held), registers)
    cute.arch.fence_view_async_tmem_load()
    own.store(registers.load())


@cute.kernel
def _copy(values: cute.Tensor, out: cute.Tensor, store: cutlass.Constexpr, load: cutlass.Constexpr):
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    slot = SmemAllocator().allocate_array(Int32, 1)
    if warp == 0:
        cute.arch.alloc_tmem(values.shape[1], slot)
    cute.arch.sync_threads()
    base = cute.arch.retrieve_tmem_ptr(Float32, 16, slot)
    held = cute.make_tensor(base, cute.make_layout(values.shape, stride=(1 << 16, 1)))
    _pass_through(values, out, held, store, load)
    cute.arch.sync_threads()
    if warp == 0:
        cute.arch.dealloc_tmem(base, values.shape[1])


@cute.jit
def _launch(
    values: cute.Tensor, out: cute.Tensor, store: cutlass.Constexpr, load: cutlass.Constexpr
):
    _copy(values, out, store, load).launch(grid=(1, 1, 1), block=(_THREADS, 1, 1))


def compile_copy(store, load, rows, columns):
    def tensor():
        shape = rows, columns
        return cute.runtime.make_fake_tensor(Float32, shape, (columns, 1), assumed_align=16)

    cute.compile(_launch, tensor(), tensor(), store, load)
