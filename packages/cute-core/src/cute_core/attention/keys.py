"""Which keys of the cache a request reads."""

from typing import Any

from .. import Address, Record, Sequences, Span
from ..fast_math import Divisor, clamp, select
from .mask import Mask
from .sequences import entry


class Keys(Record):
    requests: Sequences
    starts: Address  # this and `run` are None, unless the kernel serves
    mask: Mask
    run: Divisor | None  # keys that TMA takes from a page at a time; 1 if it need not align

    def read(self, request: Any, queries: Span) -> tuple[Span, Any]:
        """The keys to load, and how many of them, at the start, must be masked and not read.

        A run can be clipped at either end, but not at both. Keys that fit one need no alignment.
        """
        if self.run is None:
            return self.mask.visible(queries, self.requests.read(request)), None
        keys = self.mask.visible(queries, self.requests.read(request), self._padding(request))
        lead = self.run.divide(keys.offset)[1]
        lead = select(lead + keys.length > self.run.value, lead, 0)
        return keys.replace(offset=keys.offset - lead, length=keys.length + lead), lead

    def length(self, request: Any) -> Any:
        """Of all the request's keys, seen or not, less the padding."""
        length = self.requests.read(request).length
        return length if self.run is None else length - clamp(self._padding(request), 0, length)

    def _padding(self, request: Any) -> Any:
        return entry(self.starts, request, request < self.requests.batch, 0)
