"""Blackwell's cluster launch control as a dispatch."""

from typing import Any

from cute_core import Static
from cute_core.device.branch import branch
from cute_core.fast_math import divide, on_host, select

from .dispatch import Dispatch
from .orders import MAX_TILES, Order
from .tiles import Cursor


class LaunchControl(Dispatch):
    """A cluster for each tile is launched, and those that run cancel the rest and take their tiles.

    That balances like `Atomic`, with no counter and with clusters. It needs sm_100a. On the host,
    nothing is ever cancelled.
    """

    scratch: int = 0
    sharers: Static[int] = 1

    def shared(self, sharers: int) -> Dispatch:
        return self.replace(sharers=sharers)

    def grid(self, order: Order) -> Any:
        return order.size

    def opened(self, scratch: Any, cluster: int) -> Dispatch:
        from .cancelling import set_up

        set_up(scratch, cluster)
        return self.replace(scratch=scratch)

    def advance(self, order: Order, cta: Any, cursor: Cursor) -> Cursor:
        def cancelled_index() -> Any:
            if on_host(cta):
                return MAX_TILES
            from .cancelling import cancel_cluster

            ctas, attempt = order.cluster * self.sharers, cursor.round - 1
            cancelled, other = cancel_cluster(self.scratch, ctas, attempt)
            return select(cancelled, divide(other, self.sharers)[0], MAX_TILES)

        asks = order.is_last(cursor._index) ^ True
        index = branch(asks, cancelled_index, lambda: cursor._index + order.cluster)
        # The hardware promises no order, and a ragged search only goes forwards.
        behind = index < cursor._passed
        request, passed = select(behind, 0, cursor._request), select(behind, 0, cursor._passed)
        return order.locate(index, cursor.replace(_request=request, _passed=passed))
