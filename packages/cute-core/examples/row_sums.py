"""The smallest kernel in this library's manner: a warp sums each row of a float32 matrix."""

from dataclasses import dataclass
from typing import Any

from cute_core import Address, Record
from cute_core.fast_math import WARP_SIZE, warp_sum
from cute_core.runtime.launch import device_of, launcher
from cute_core.runtime.spec import Block, Launch, Pointer, Spec
from cute_core.runtime.tensors import current_stream, views_of


class Params(Record):
    """Everything that may differ from call to call."""

    matrix: Address
    sums: Address
    columns: int
    row_bytes: int


@dataclass(frozen=True)
class RowSums(Spec):
    """Everything that changes the code. Its fields are the cache key."""

    most_columns: int = 128

    @property
    def block(self) -> Block:
        return Block(threads=WARP_SIZE)

    def example(self) -> Params:
        return Params(Pointer(0), Pointer(1), 0, 0)

    def trace(self, params: Params) -> None:
        # Only a cache miss gets here, so only a miss imports the DSL.
        from cutlass import Float32, Int64, cute

        from cute_core.ptx import load_global, store_global

        row, lane = Int64(cute.arch.block_idx()[0]), cute.arch.lane_idx()
        total = Float32(0)
        for first in range(0, self.most_columns, WARP_SIZE):
            address = params.matrix + row * params.row_bytes + 4 * (first + lane)
            total += load_global(address, [Float32(0)], first + lane < params.columns)[0]
        store_global(params.sums + 4 * row, [warp_sum(total)], lane == 0)


def row_sums(matrix: Any, sums: Any) -> None:
    """For DLPack tensors whose last stride is 1."""
    views = list(views_of({"matrix": matrix, "sums": sums}).values())
    (rows, columns), place = views[0].info.shape, views[0].device
    device = device_of(*place)
    spec = RowSums(device.arch, most_columns=-(-columns // 128) * 128)
    params = Params(Pointer(0), Pointer(1), columns, 4 * views[0].info.strides[0])
    run = launcher(Launch(spec, rows, params, tuple(x.info for x in views)), device)
    run(tuple(x.address for x in views), current_stream(matrix, place))
