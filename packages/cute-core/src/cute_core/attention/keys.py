"""Which keys of the cache a request reads."""

from typing import Any

from .. import Address, Record, Sequences, Span
from ..fast_math import Divisor, clamp, select
from .mask import Mask
from .sequences import entry


class Keys(Record):
    requests: Sequences
    # Left padding; this and `run` are None unless the kernel is paged or split-KV.
    starts: Address
    mask: Mask
    run: Divisor | None  # keys in one TMA load from a page; 1 if loads need no alignment

    def read(self, request: Any, queries: Span) -> tuple[Span, Any]:
        """The keys to load, and how many at their start are only there for alignment.

        Those are masked and not read. TMA can clip a run at either end but not at both, so keys
        that fit into one run are not aligned.
        """
        if self.run is None:
            return self.mask.visible(queries, self.requests.read(request)), None
        keys = self.mask.visible(queries, self.requests.read(request), self._padding(request))
        lead = self.run.divide(keys.offset)[1]
        lead = select(lead + keys.length > self.run.value, lead, 0)
        return keys.replace(offset=keys.offset - lead, length=keys.length + lead), lead

    def length(self, request: Any) -> Any:
        """The number of the request's keys, visible or not, without the left padding."""
        length = self.requests.read(request).length
        return length if self.run is None else length - clamp(self._padding(request), 0, length)

    def _padding(self, request: Any) -> Any:
        return entry(self.starts, request, request < self.requests.batch, 0)
