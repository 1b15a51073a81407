"""Keeps the combine kernel's list of tasks right for a `Balanced` schedule. It imports the DSL."""

import cutlass
from cutlass import Int32, Int64, cute

from cute_core.attention.combine.params import TASK_BYTES
from cute_core.fast_math import WARP_SIZE
from cute_core.ptx import Value, store_global

from .balanced import Balanced, Piece


@cute.jit
def clear_tasks(tasks: Value, line: Balanced, piece: Piece, when: Value) -> None:
    """A warp of each worker of a `Balanced` line does this before it writes a job."""
    own = piece.worker + cute.arch.lane_idx() * line.workers
    for slot in cutlass.range(own, line.slots, WARP_SIZE * line.workers, unroll=1):
        store_global(
            tasks + Int64(slot) * TASK_BYTES, [Int32(0)], line.may_stay_empty(slot, piece) & when
        )
    cute.arch.sync_warp()
