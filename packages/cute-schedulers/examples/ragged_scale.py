"""A scheduler in an ordinary CuTe DSL kernel: multiply each request's values by its own factor."""

from typing import Any

from cutlass import Float32, Int32, cute

from cute_core import Sequences
from cute_schedulers import Scheduler, Strided, ragged

THREADS = 128


@cute.kernel
def kernel(
    values: cute.Tensor, factors: cute.Tensor, requests: Sequences, scheduler: Scheduler
) -> None:
    cursor = scheduler.first()
    while cursor.active:
        span = requests.read(cursor.tile.batch)
        token = cursor.tile.block * THREADS + cute.arch.thread_idx()[0]
        if cursor.tile.valid & (token < span.length):
            values[span.offset + token] *= factors[cursor.tile.batch]
        cursor = scheduler.next(cursor)


@cute.jit
def scale(
    values: cute.Tensor, factors: cute.Tensor, cu_seqlens: cute.Tensor, sm_count: Int32
) -> None:
    requests = Sequences(factors.shape[0], values.shape[0], cu_seqlens.iterator.toint())
    scheduler = Scheduler(ragged(requests, heads=1, block_rows=THREADS), Strided(sm_count))
    kernel(values, factors, requests, scheduler).launch(
        grid=(scheduler.grid, 1, 1), block=(THREADS, 1, 1)
    )


def compile_scale(arch: str = "sm_90a") -> Any:
    """`scale` as a function of three DLPack tensors and the number of SMs."""
    tensors = [
        cute.runtime.make_fake_compact_tensor(dtype, (cute.sym_int(),))
        for dtype in (Float32, Float32, Int32)
    ]
    return cute.compile(scale, *tensors, Int32(1), options=f"--enable-tvm-ffi --gpu-arch {arch}")
