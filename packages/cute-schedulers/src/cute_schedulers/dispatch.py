"""Dispatches: which index a CTA takes next. Its first index is always its own."""

from abc import ABC, abstractmethod
from typing import Any

from cute_core import Address, Record
from cute_core.fast_math import divide, maximum, minimum, on_host, select

from .orders import Order, check_counts
from .tiles import START, Cursor


class Dispatch(Record, ABC):
    """For annotations. Only a `Scheduler` calls its methods, and they may change."""

    @abstractmethod
    def grid(self, order: Order) -> Any:
        """How many CTAs to launch."""

    @abstractmethod
    def advance(self, order: Order, cta: Any, cursor: Cursor) -> Cursor:
        """The CTA's cursor in round `cursor._round`, which is not its first."""

    def shared(self, sharers: int) -> "Dispatch":
        """This dispatch, for groups of `sharers` CTAs in place of single ones."""
        return self

    def opened(self, scratch: Any, cluster: int) -> "Dispatch":
        """This dispatch, set up in a kernel; see `Scheduler.opened`."""
        return self


class Single(Dispatch):
    """One tile per CTA; the GPU's own scheduler starts them in order."""

    def grid(self, order: Order) -> Any:
        return order.size

    def advance(self, order: Order, cta: Any, cursor: Cursor) -> Cursor:
        return START


class Strided(Dispatch):
    """At most `ctas` persistent CTAs, which take the indices a grid at a time.

    Every other round is dealt backwards, so that with longest-first no CTA always gets the longest.
    """

    ctas: int

    def __post_init__(self) -> None:
        check_counts(1, ctas=self.ctas)

    def shared(self, sharers: int) -> "Dispatch":
        return self.replace(ctas=divide(self.ctas, sharers)[0])

    def grid(self, order: Order) -> Any:
        clusters = maximum(divide(self.ctas, order.cluster)[0], 1)
        return minimum(clusters * order.cluster, order.size)

    def advance(self, order: Order, cta: Any, cursor: Cursor) -> Cursor:
        return order.locate(self._dealt(order, cta, cursor._round), cursor)

    def _dealt(self, order: Order, cta: Any, round: Any) -> Any:
        grid, rank = self.grid(order), divide(cta, order.cluster)[1]
        mirrored = grid - order.cluster - (cta - rank) + rank
        return round * grid + select(round & 1 == 1, mirrored, cta)


class Atomic(Strided):
    """At most `ctas` persistent CTAs; whichever asks first gets the next index.

    `counter` is the address of an int32 zero. The launch leaves it zero again, so the next launch
    on the stream, or a graph's next replay, can use it as it is. Launches that may overlap need a
    counter each. With a null `counter`, this is `Strided`.
    """

    counter: Address

    def shared(self, sharers: int) -> "Dispatch":
        if sharers > 1:
            raise ValueError(f"Atomic takes sharers=1, got {sharers}")
        return self

    def grid(self, order: Order) -> Any:
        if order.cluster > 1:
            raise ValueError(f"Atomic takes orders with cluster=1, got {order.cluster}")
        return super().grid(order)

    def advance(self, order: Order, cta: Any, cursor: Cursor) -> Cursor:
        if on_host(self.counter) and self.counter == 0:
            return super().advance(order, cta, cursor)
        ticket, dealt = draw(self.counter), self._dealt(order, cta, cursor._round)
        cursor = order.locate(select(self.counter != 0, self.grid(order) + ticket, dealt), cursor)
        # Each tile is followed by one ticket, so whoever drew ticket `tiles - 1` drew the last.
        reset(self.counter, when=select(cursor.active, False, ticket == cursor._passed - 1))
        return cursor


def draw(counter: Address) -> Any:
    if isinstance(counter, list):
        counter[0] += 1
        return counter[0] - 1
    from cutlass import Int32, cute

    from cute_core.ptx import asm

    when = (counter != 0) & (cute.arch.lane_idx() == 0)
    text = "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;"
    return cute.arch.shuffle_sync(asm(text, counter, updates=[Int32(0)], when=when)[0], 0)


def reset(counter: Address, when: Any) -> None:
    if isinstance(counter, list):
        counter[0] = 0 if when else counter[0]
        return
    from cutlass import cute

    from cute_core.ptx import asm

    when = when & (counter != 0) & (cute.arch.lane_idx() == 0)
    asm("st.relaxed.gpu.global.b32 [$0], 0;", counter, when=when)
