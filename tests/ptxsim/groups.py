"""Asynchronous work that a warp commits in groups and later waits for."""

from __future__ import annotations

from collections.abc import Callable

from .errors import SimulationError


class Deferred:
    """The effect of an asynchronous instruction. It happens once; errors name the instruction."""

    __slots__ = ("_effect", "site")

    def __init__(self, site: object, effect: Callable[[], None]) -> None:
        self.site = site
        self._effect: Callable[[], None] | None = effect

    @property
    def done(self) -> bool:
        return self._effect is None

    def __call__(self) -> None:
        effect, self._effect = self._effect, None
        if effect:
            try:
                effect()
            except SimulationError as error:
                error.locate(self.site)
                raise


class CommitGroups:
    """Work is done as late as the kernel allows: in the wait that covers its group."""

    def __init__(self) -> None:
        self.open: list[Deferred] = []
        self._committed: list[list[Deferred]] = []

    def commit(self) -> None:
        self._committed.append(self.open)
        self.open = []

    def wait(self, pending: int) -> list[Deferred]:
        """Finish all committed groups but the newest `pending`, and return their work."""
        finished = []
        while len(self._committed) > pending:
            finished += self._committed.pop(0)
        for work in finished:
            work()
        return finished

    def all(self) -> list[Deferred]:
        """The work that no wait has covered."""
        return [work for group in (*self._committed, self.open) for work in group]
