"""Tickets from an int32 counter in global memory, which every launch leaves at zero.

The first worker that finds no tile closes the counter, by setting its sign bit and clearing the
rest. From then on it counts the workers that leave, and the last one resets it. So its final value
follows from the number of workers alone, whatever lengths and offsets the launch was given.

A whole warp makes these calls. On the host, a counter is a list of one int.
"""

from typing import Any

from cute_core import Address
from cute_core.fast_math import select

from .orders import MAX_TILES

_CLOSED = -(1 << 31)


def draw(counter: Address, when: Any = True) -> Any:
    """The next ticket; negative once the counter is closed. Unless `when`, 0."""
    if isinstance(counter, list):
        ticket = counter[0] if when else 0
        counter[0] += int(when)
        return ticket
    from cutlass import Int32, cute

    from cute_core.ptx import asm

    text = "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;"
    (ticket,) = asm(text, counter, updates=[Int32(0)], when=_one_lane(counter, when))
    return cute.arch.shuffle_sync(ticket, 0)


def index_of(ticket: Any, first: Any = 0) -> Any:
    """The index that a ticket stands for, if ticket 0 stands for `first`."""
    return select(ticket < 0, MAX_TILES, first + ticket)


def leave(counter: Address, ticket: Any, workers: Any, when: Any) -> None:
    """Each of the `workers` does this once, with the `ticket` that got it no tile, or with 0."""
    uncounted = when & (ticket >= 0)  # a draw from the closed counter has counted its worker
    _close(counter, uncounted)
    place = select(uncounted, draw(counter, uncounted), ticket)
    _reset(counter, when & (place == _CLOSED + (workers - 1)))


def _close(counter: Address, when: Any) -> None:
    if not isinstance(counter, list):
        _issue(f"red.relaxed.gpu.global.max.u32 [$0], {-_CLOSED};", counter, when)
    elif when and counter[0] >= 0:
        counter[0] = _CLOSED


def _reset(counter: Address, when: Any) -> None:
    if not isinstance(counter, list):
        _issue("st.relaxed.gpu.global.b32 [$0], 0;", counter, when)
    elif when:
        counter[0] = 0


def _issue(text: str, counter: Address, when: Any) -> None:
    from cute_core.ptx import asm

    asm(text, counter, when=_one_lane(counter, when))


def _one_lane(counter: Address, when: Any) -> Any:
    from cutlass import cute

    return (counter != 0) & (cute.arch.lane_idx() == 0) & when
