"""A CTA's tensor memory: 128 lanes of 512 columns of 32 bits."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from .errors import OutOfBounds, Race, TensorMemoryLeak, UndefinedBehaviour
from .memory import poisoned
from .races import (
    LOADS_FENCED,
    LOADS_WAITED,
    ORDERED,
    STORES_FENCED,
    STORES_WAITED,
    Access,
    Clock,
    Footprint,
    History,
)
from .registers import POISON

if TYPE_CHECKING:
    from .warp import Site, Warp

LANES, COLUMNS = 128, 512
_BAND = 16  # lanes


@lru_cache(maxsize=1 << 10)
def _footprint(lanes: range, columns: range) -> Footprint:
    """A cell of the history is one column of the fewest lanes that an access can have."""
    bands = np.array(lanes[::_BAND]) // _BAND
    return Footprint(bands * COLUMNS + columns.start, len(columns))


class _TensorHistory(History):
    def describe(self, cell: int) -> str:
        band, column = divmod(cell, COLUMNS)
        return f"{self._name} at lane {_BAND * band}, column {column}"


class Issue:
    """What a warp may rely on as it issues a tcgen05 instruction."""

    def __init__(self, warp: Warp, *, needs_fences: bool = True) -> None:
        self.needs_fences = needs_fences  # as the asynchronous instructions do
        self.follows_reads = True  # of its own queue; the manual does not say so of tcgen05.cp
        self.device = warp.device
        self.site = warp.site
        self.agent, self.epoch = warp.time.agent, warp.time.epoch
        self.fenced = warp.time.at_tcgen05_fence
        if needs_fences:
            self.device.idle[warp.time.tcgen05_fence_line] = False
        self.clock: Clock = warp.time.release()

    def lacks(self, old: Access) -> str | None:
        """The fence or wait that the manual asks for after an earlier access, if it is absent."""
        if old.asynchronous:  # an MMA: its commit stands in for the wait and the first fence
            seen = old.epoch <= self.fenced.item(ORDERED, old.agent)
            return None if seen or not self.needs_fences else "tcgen05.fence::after_thread_sync"
        waited, fenced = (
            (STORES_WAITED, STORES_FENCED) if old.writes else (LOADS_WAITED, LOADS_FENCED)
        )
        if old.epoch > self.clock.item(waited, old.agent):
            return "tcgen05.wait::st" if old.writes else "tcgen05.wait::ld"
        if old.agent == self.agent or not self.needs_fences:
            return None
        if old.epoch > self.clock.item(fenced, old.agent):
            return "tcgen05.fence::before_thread_sync"
        seen = old.epoch <= self.fenced.item(fenced, old.agent)
        return None if seen else "tcgen05.fence::after_thread_sync"


class TensorMemory:
    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.cells = poisoned(LANES * COLUMNS * 4).view(np.uint32).reshape(LANES, COLUMNS)
        self.may_allocate = True
        self.pair_calls = 0  # allocations and deallocations begun with .cta_group::2
        self._allocations: dict[range, Site] = {}
        self._last_size = COLUMNS
        self._history = _TensorHistory(f"the tensor memory of {owner}")

    def free_range(self, size: int) -> range | None:
        for start in range(0, COLUMNS, size):
            if not any(r.start < start + size and start < r.stop for r in self._allocations):
                return range(start, start + size)
        return None

    def check_request(self, size: int) -> None:
        if size not in (32, 64, 128, 256, 512):
            raise UndefinedBehaviour(f"cannot allocate {size} columns of tensor memory")
        if not self.may_allocate:
            raise UndefinedBehaviour("an allocation after tcgen05.relinquish_alloc_permit")
        if size > self._last_size:
            raise UndefinedBehaviour(f"an allocation of {size} columns after {self._last_size}")
        self._last_size = size

    def allocate(self, size: int, site: Site) -> int:
        columns = self.free_range(size)
        assert columns is not None
        self._allocations[columns] = site
        return columns.start

    def free(self, columns: range, issue: Issue) -> None:
        if columns not in self._allocations:
            raise UndefinedBehaviour(f"columns {columns.start} to {columns.stop} are no allocation")
        access = Access(issue.agent, issue.epoch, issue.site, writes=True)
        self.use(range(LANES), columns, access, issue)[...] = POISON >> 32
        del self._allocations[columns]
        self._history.forget(access)

    def check_all_freed(self) -> None:
        for columns, site in self._allocations.items():
            error = TensorMemoryLeak(f"{len(columns)} columns are still allocated at exit")
            error.locate(site)
            raise error

    def use(self, lanes: range, columns: range, access: Access, issue: Issue) -> np.ndarray:
        """Check an access, and return a view of its cells."""
        held = sum(
            max(0, min(columns.stop, own.stop) - max(columns.start, own.start))
            for own in self._allocations
        )
        if held != len(columns) or lanes.stop > LANES:
            raise OutOfBounds(
                f"lanes {lanes.start} to {lanes.stop}, columns {columns.start} to {columns.stop} "
                f"of the tensor memory of {self.owner} are not allocated"
            )

        def report(race: Race, old: Access) -> None:
            if access.asynchronous or old.asynchronous or (access.writes and old.writes):
                raise race
            # A load of several columns may race for one that its kernel then ignores.
            issue.device.breach(issue.site, "no race of tcgen05.ld and .st", race)

        for old in self._history.record(_footprint(lanes, columns), access, issue.clock, report):
            in_one_queue = access.asynchronous and old.agent == access.agent
            in_one_queue &= old.writes or issue.follows_reads
            if not in_one_queue and (lack := issue.lacks(old)):
                issue.device.missing_fence(issue.site, lack, old)
        return self.cells[lanes.start : lanes.stop, columns.start : columns.stop]
