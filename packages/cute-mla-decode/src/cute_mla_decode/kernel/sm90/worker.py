"""What the roles of the Hopper kernel hold."""

from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline, shared_start
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value, asm, load_shared, store_shared

from ..dequantise import QuantisedRows
from ..rows import RowOutput
from ..worker import Worker
from .config import KEYS, ROW_OUTPUT_BYTES, MlaSm90


def sync_qk_group() -> None:
    """A barrier for the four warps of the QK group."""
    asm("bar.sync 1, 128;")


def group_thread() -> Value:
    """This thread's index in its warp group."""
    return cute.arch.thread_idx()[0] & 127


def fence_for_mma() -> None:
    """Make this thread's writes to shared memory visible to the MMAs."""
    cute.arch.fence_proxy("async.shared", space="cta")


class GroupWorker(Worker):
    """`tile_idx` counts the CTA's tiles, and `step` its key blocks.

    `p` counts steps, and `row_outputs` and `queries` tiles. A Q of 64 rows has the shape of a key
    block and comes through its stages, ahead of its keys; `keys` then counts both, and `queries` is
    only the memory for the channels that no register holds.
    """

    config: Static[MlaSm90]
    keys: Pipeline
    # Its stages hold the rescale factors; P replaces its block's rotary chunk.
    p: Pipeline
    row_outputs: Pipeline
    queries: Pipeline
    landed: Any  # this and the next count steps, if the PV group dequantises
    dequantised: Any

    def item(self, tile_idx: Value, step: Value) -> Value:
        """A step's item in `keys`."""
        return step if self.config.swaps_qk else tile_idx + step + 1

    def quantised_rows(self, item: Value, first: Value, rows: Value) -> QuantisedRows:
        start = self.keys.buffer(item) + first * ROW_BYTES
        config = self.config
        return QuantisedRows(
            start,
            rows,
            self.params.part_descales,
            parts=config.dequantised_chunks,
            cache_format=config.cache_format,
            dtype=config.dtype,
            scales_by_lane=config.cache_format.scales_apart,  # the other way has been timed
        )

    def p_at(self, item: Value) -> Value:
        return self.keys.buffer(item) + self.config.latent_bytes

    def exchange(self, index: int) -> Value:
        return shared_start() + self.config.warp_layout.spare + index * self.config.exchange_bytes

    def key_ends(self, tile_idx: Value, block: Value, rows: list[Value]) -> list[Value]:
        """For each row, the first of the block's keys that it does not see."""
        params = self.params
        tile = self.reread(tile_idx)
        positions = (tile.position + params.heads.divide(tile.row + row)[0] for row in rows)
        return [params.mask.last_key(p, tile.key_count) + 1 - block * KEYS for p in positions]

    def factor(self, step: Value, row: Value) -> Value:
        return load_shared(self.p.buffer(step) + 4 * row, [Float32])[0]

    def write_row_output(
        self, tile_idx: Value, row: Value, row_output: RowOutput, when: Value
    ) -> None:
        words = [
            row_output.factor,
            row_output.earlier_factor,
            Int32(row_output.address),
            Int32(row_output.address >> 32),
        ]
        store_shared(self.row_outputs.buffer(tile_idx) + ROW_OUTPUT_BYTES * row, words, when)

    def read_row_output(self, tile_idx: Value, row: Value) -> RowOutput:
        address = self.row_outputs.buffer(tile_idx) + ROW_OUTPUT_BYTES * row
        factor, earlier_factor, low, high = load_shared(address, [Float32, Float32, Uint32, Int32])
        return RowOutput(factor, earlier_factor, Int64(high) << 32 | Int64(low))

    def warp(self) -> Value:
        """This warp's index in its warp group."""
        return cute.arch.warp_idx() & 3
