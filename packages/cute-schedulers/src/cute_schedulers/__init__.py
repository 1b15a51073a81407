"""Which CTA takes which tile, for CuTe DSL kernels. Importing this does not import the DSL."""

from pathlib import Path

from cute_core.runtime.sources import as_imported

from .balanced import Balanced, Piece, balanced
from .dispatch import Atomic, Dispatch, Single, Strided
from .launch_control import LaunchControl
from .orders import Order, backward, linear, longest_first
from .ragged import ragged
from .scheduler import Scheduler
from .tiles import Cursor, WorkTile

__all__ = [
    "Atomic",
    "Balanced",
    "Cursor",
    "Dispatch",
    "LaunchControl",
    "Order",
    "Piece",
    "Scheduler",
    "Single",
    "Strided",
    "WorkTile",
    "backward",
    "balanced",
    "linear",
    "longest_first",
    "ragged",
]

as_imported(Path(__file__).parent)  # for the keys of kernels that use it
