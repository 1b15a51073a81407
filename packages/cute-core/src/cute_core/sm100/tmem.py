"""Tensor memory. An address is `lane << 16 | column`; each thread of a warp reaches one lane."""

from collections.abc import Sequence

from cutlass import Float32, cute

from ..ptx import Value, asm, operands, pin
from ..roles import Team
from .tcgen05 import fence_before_sync

_LOADED, _STORED = 32, 16  # columns in one instruction


@cute.jit
def allocate(team: Team, slot: Value, when: Value) -> None:
    """One warp of each CTA takes the team's columns, and their address goes to shared `slot`."""
    if when:
        group = f"cta_group::{team.cluster}.sync.aligned"
        asm(f"tcgen05.alloc.{group}.shared::cta.b32 [$0], {team.tmem_columns};", slot)
        asm(f"tcgen05.relinquish_alloc_permit.{group};")


@cute.jit
def free(team: Team, start: Value, when: Value) -> None:
    if when:
        group = f"cta_group::{team.cluster}.sync.aligned"
        asm(f"tcgen05.dealloc.{group}.b32 $0, {team.tmem_columns};", start)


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
        text = f"tcgen05.st.sync.aligned.32x32b.x{_STORED}.b32 [$0], {operands(1, _STORED)};"
        asm(text, address + i, *words[i : i + _STORED])


def finish_stores() -> None:
    """After this, a barrier can announce the stores."""
    asm("tcgen05.wait::st.sync.aligned;")
    fence_before_sync()
