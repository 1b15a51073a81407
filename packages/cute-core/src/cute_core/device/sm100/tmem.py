"""Tensor memory. An address is `lane << 16 | column`; each thread of a warp reaches one lane."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from ...fast_math import WARP_SIZE
from ...ptx import Value, asm, operands, pin
from ..pipeline import Pipeline, make_pipelines, meet_cluster
from ..warp_layout import WarpLayout
from .tcgen05 import fence_before_sync

_LOADED, _STORED = 32, 16  # columns in one instruction


def open_with_tmem(warp_layout: WarpLayout, slot: Value) -> tuple[dict[str, Pipeline], Value]:
    """Every thread's start: the team's rings, and its columns, which pass through shared `slot`."""
    pipelines = make_pipelines(warp_layout)
    meet_cluster(warp_layout)  # a pair may allocate only once both have started
    _allocate(
        warp_layout,
        slot,
        cute.arch.warp_idx() == warp_layout.role(warp_layout.leaders[0]).warps.start,
    )
    cute.arch.sync_threads()
    return pipelines, asm("ld.shared.b32 $0, [$1];", slot, returns=[Int32])[0]


@cute.jit
def _allocate(warp_layout: WarpLayout, slot: Value, when: Value) -> None:
    if when:
        group = f"cta_group::{warp_layout.cluster}.sync.aligned"
        asm(f"tcgen05.alloc.{group}.shared::cta.b32 [$0], {warp_layout.tmem_columns};", slot)
        asm(f"tcgen05.relinquish_alloc_permit.{group};")


def free(warp_layout: WarpLayout, start: Value, finished: Pipeline) -> None:
    """The first leading role's end, in each CTA, once the last users of the columns have broadcast.

    It also keeps the CTA alive for as long as its partner may signal it.
    """
    finished.wait(0)
    group = f"cta_group::{warp_layout.cluster}.sync.aligned"
    asm(f"tcgen05.dealloc.{group}.b32 $0, {warp_layout.tmem_columns};", start)


def load(address: Value, columns: int) -> tuple[Value, ...]:
    values: tuple[Value, ...] = ()
    for column in range(0, columns, _LOADED):
        text = (
            f"tcgen05.ld.sync.aligned.32x32b.x{_LOADED}.b32 {operands(0, _LOADED)}, [${_LOADED}];"
        )
        values += asm(text, address + column, returns=[Float32] * _LOADED)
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
    """After this, a barrier can announce the stores."""
    asm("tcgen05.wait::st.sync.aligned;")
    fence_before_sync()
