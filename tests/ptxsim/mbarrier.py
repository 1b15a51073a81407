"""The state of an mbarrier. It is kept beside shared memory, since its bits are opaque."""

from __future__ import annotations

from .errors import Race, UndefinedBehaviour
from .races import ORDERED, Access, Agents, Clock, advanced, join

_LIMIT = (1 << 20) - 1  # of arrival and byte counts


class MBarrier:
    def __init__(self, name: str, count: int, init: Access, agents: Agents) -> None:
        if not 1 <= count <= _LIMIT:
            raise UndefinedBehaviour(f"an mbarrier cannot count {count} arrivals")
        self.name = name
        self.count = self.pending = count
        self.bytes = 0
        self.phase = 0
        self.completed = agents.zero  # what a successful wait acquires
        self._gathered = agents.zero
        self._init = init
        self._agents = agents
        self._agent: int | None = None  # stands for the copies that land here
        self._copies = 0

    def __str__(self) -> str:
        return (
            f"{self.name} (in phase {self.phase}, lacking {self.pending} of {self.count} "
            f"arrivals and {self.bytes} bytes)"
        )

    def check_initialised(self, clock: Clock) -> None:
        if self._init.epoch > clock.item(ORDERED, self._init.agent):
            raise Race(f"this use of {self.name} races with {self._init}")

    def has_passed(self, parity: int) -> bool:
        return self.phase & 1 != parity

    def expect(self, size: int) -> None:
        self.bytes += size
        if abs(self.bytes) > _LIMIT:
            raise UndefinedBehaviour(f"the byte count of {self} is out of range")

    def arrive(self, count: int, clock: Clock) -> None:
        if count > self.pending:
            raise UndefinedBehaviour(f"{count} more arrivals are too many for {self}")
        self.pending -= count
        self._gather(clock)

    def next_copy(self) -> tuple[int, int]:
        """The agent and epoch of a copy that lands now. Whoever sees the phase end has it."""
        if self._agent is None:
            self._agent = self._agents.new()
        self._copies += 1
        return self._agent, self._copies

    def complete_bytes(self, size: int, clock: Clock) -> None:
        self.expect(-size)
        if self._agent is not None:
            clock = advanced(clock, ORDERED, self._agent, self._copies)
        self._gather(clock)

    def _gather(self, clock: Clock) -> None:
        self._gathered = join(self._gathered, clock)
        if self.pending == 0 and self.bytes == 0:
            self.phase += 1
            self.pending = self.count
            self.completed = self._gathered
