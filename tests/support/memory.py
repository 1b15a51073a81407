"""Global memory by address, for test and benchmark kernels."""

from cutlass import AddressSpace, cute


def array(dtype, address):
    pointer = cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=4)
    return cute.make_tensor(pointer, cute.make_layout(1 << 30))


def global_thread():
    return cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]
