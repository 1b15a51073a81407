"""Tensor memory. An address is `lane << 16 | column`; each thread of a warp reaches one lane."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from ...fast_math import WARP_SIZE
from ...ptx import Value, asm, operands, pin
from ..pipeline import Pipeline, make_pipelines, sync_cluster
from ..warp_layout import WarpLayout
from .tcgen05 import fence_before_sync

_LOADED = 32  # columns in one `tcgen05.ld`
_STORED = 16  # and in one `tcgen05.st`


def open_with_tmem(warp_layout: WarpLayout, mailbox: Value) -> tuple[dict[str, Pipeline], Value]:
    """Set up the pipelines and allocate tensor memory. Every thread calls this first.

    Returns both. The address reaches the threads through the word `mailbox` of shared memory.
    """
    pipelines = make_pipelines(warp_layout)
    sync_cluster(warp_layout)  # a pair may allocate only once both have started
    _allocate(
        warp_layout,
        mailbox,
        cute.arch.warp_idx() == warp_layout.role(warp_layout.leaders[0]).warps.start,
    )
    cute.arch.sync_threads()
    return pipelines, asm("ld.shared.b32 $0, [$1];", mailbox, returns=[Int32])[0]


@cute.jit
def _allocate(warp_layout: WarpLayout, mailbox: Value, when: Value) -> None:
    if when:
        group = f"cta_group::{warp_layout.cluster}.sync.aligned"
        asm(f"tcgen05.alloc.{group}.shared::cta.b32 [$0], {warp_layout.tmem_columns};", mailbox)
        asm(f"tcgen05.relinquish_alloc_permit.{group};")


def free(warp_layout: WarpLayout, start: Value, finished: Pipeline) -> None:
    """Free tensor memory once `finished` is ready. The warp that allocated it calls this last.

    It also keeps the CTA alive for as long as its partner may signal it.
    """
    finished.wait(0)
    group = f"cta_group::{warp_layout.cluster}.sync.aligned"
    asm(f"tcgen05.dealloc.{group}.b32 $0, {warp_layout.tmem_columns};", start)


def load(address: Value, columns: int) -> tuple[Value, ...]:
    values: tuple[Value, ...] = ()
    for column in range(0, columns, _LOADED):
        count = min(columns - column, _LOADED)
        text = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {operands(0, count)}, [${count}];"
        values += asm(text, address + column, returns=[Float32] * count)
    asm("tcgen05.wait::ld.sync.aligned;")
    return pin(values)


def store(address: Value, words: Sequence[Value]) -> None:
    for i in range(0, len(words), _STORED):
        count = min(len(words) - i, _STORED)
        text = f"tcgen05.st.sync.aligned.32x32b.x{count}.b32 [$0], {operands(1, count)};"
        asm(text, address + i, *words[i : i + count])


def load_scaled(address: Value, columns: int, factor: Value) -> list[Value]:
    values = load(address, columns)
    pairs = (values[i : i + 2] for i in range(0, columns, 2))
    return [x for pair in pairs for x in cute.arch.mul_packed_f32x2(pair, (factor, factor))]


def own_lanes(address: Value) -> Value:
    """`address` in the lanes that this warp can reach."""
    return address + ((cute.arch.warp_idx() & 3) * WARP_SIZE << 16)


def finish_stores() -> None:
    """Wait for the stores to tensor memory, so that a barrier can announce them."""
    asm("tcgen05.wait::st.sync.aligned;")
    fence_before_sync()
