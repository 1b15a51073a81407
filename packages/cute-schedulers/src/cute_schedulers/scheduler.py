"""The one interface: an order and a dispatch, stepped through with a cursor."""

from collections.abc import Iterator
from typing import Any

from cute_core import Record

from .dispatch import Dispatch
from .orders import Order
from .tiles import START, Cursor, WorkTile


def _this_cta() -> Any:
    from cutlass import cute

    return cute.arch.block_idx()[0]


class Scheduler(Record):
    """Hands a CTA its tiles. Launch `grid` CTAs along x, in clusters of `order.cluster`.

    In a kernel, all lanes of a warp call `first` and `next` together, until the cursor is no longer
    active. With `Atomic`, just one warp of each CTA does, and tells the others. On the host, pass
    `cta` to play that CTA on Python ints.
    """

    order: Order
    dispatch: Dispatch

    @property
    def grid(self) -> Any:
        return self.dispatch.grid(self.order)

    def first(self, cta: Any = None) -> Cursor:
        return self.order.locate(_this_cta() if cta is None else cta, START)

    def next(self, cursor: Cursor, cta: Any = None) -> Cursor:
        cursor = cursor.replace(round=cursor.round + 1)
        return self.dispatch.advance(self.order, _this_cta() if cta is None else cta, cursor)

    def play(self) -> Iterator[tuple[int, WorkTile]]:
        """On the host: every (CTA, valid tile), with the CTAs taking one tile each in turn."""
        cursors = {cta: self.first(cta) for cta in range(self.grid)}
        while cursors := {cta: cursor for cta, cursor in cursors.items() if cursor.active}:
            yield from ((cta, cursor.tile) for cta, cursor in cursors.items() if cursor.tile.valid)
            cursors = {cta: self.next(cursor, cta) for cta, cursor in cursors.items()}
