"""What the roles of the Hopper kernel hold."""

from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_core import Static
from cute_core.device.pipeline import Pipeline
from cute_core.device.tma import ROW_BYTES
from cute_core.ptx import Value, asm, load_shared, store_shared

from ..packed_fp8 import PackedFp8
from ..rows import Total
from ..worker import Worker
from .config import KEYS, TOTAL_BYTES, MlaSm90


def meet() -> None:
    """Of the score group."""
    asm("bar.sync 1, 128;")


def to_tensor_cores() -> None:
    cute.arch.fence_proxy("async.shared", space="cta")


class GroupWorker(Worker):
    """`number` counts the CTA's tiles, and `step` its key blocks.

    `weights` counts steps, and `totals` and `queries` tiles. Queries of 64 rows have the shape of a
    key block and come through its stages, ahead of their keys; `keys` then counts both, and
    `queries` is only the memory for the channels that no register holds.
    """

    config: Static[MlaSm90]
    keys: Pipeline
    weights: Pipeline  # holds each row's rescaling; the weights replace their block's rotary chunk
    totals: Pipeline
    queries: Pipeline
    landed: Any  # `Pipeline`s that count steps, if the output group dequantises
    dequantised: Any

    def item(self, number: Value, step: Value) -> Value:
        return step if self.config.swaps_qk else number + step + 1

    def records(self, item: Value, first: Value, rows: Value) -> PackedFp8:
        start, config = self.keys.buffer(item) + first * ROW_BYTES, self.config
        return PackedFp8(start, rows, 0, config.dequantised_groups, config.dtype, rotary=True)

    def weights_at(self, item: Value) -> Value:
        return self.keys.buffer(item) + self.config.latent_bytes

    def key_ends(self, number: Value, block: Value, rows: list[Value]) -> list[Value]:
        """For each row, the first of the block's keys that it does not see."""
        params, tile = self.params, self.reread(number)
        positions = (tile.position + params.heads.divide(tile.row + row)[0] for row in rows)
        return [params.mask.last_key(p, tile.key_count) + 1 - block * KEYS for p in positions]

    def factor(self, step: Value, row: Value) -> Value:
        return load_shared(self.weights.buffer(step) + 4 * row, [Float32])[0]

    def write_total(self, number: Value, row: Value, total: Total, when: Value) -> None:
        words = [total.factor, total.kept, Int32(total.address), Int32(total.address >> 32)]
        store_shared(self.totals.buffer(number) + TOTAL_BYTES * row, words, when)

    def read_total(self, number: Value, row: Value) -> Total:
        address = self.totals.buffer(number) + TOTAL_BYTES * row
        factor, kept, low, high = load_shared(address, [Float32, Float32, Uint32, Int32])
        return Total(factor, kept, Int64(high) << 32 | Int64(low))

    def warp(self) -> Value:
        """In its warp group."""
        return cute.arch.warp_idx() & 3
