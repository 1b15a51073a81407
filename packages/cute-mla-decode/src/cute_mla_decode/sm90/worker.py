"""What the roles of the Hopper kernel hold."""

from cutlass import Float32, Int32, Int64, Uint32, cute

from cute_core import Static
from cute_core.pipeline import Ring
from cute_core.ptx import Value, load_shared, store_shared

from ..rows import Total
from ..worker import Worker
from .spec import TOTAL_BYTES, MlaSm90


class GroupWorker(Worker):
    """`number` counts the CTA's tiles, and `step` its key blocks.

    `weights` counts steps and `totals` tiles. `keys` counts both, since a tile's queries have the
    shape of a key block and come through the same stages, ahead of its keys.
    """

    spec: Static[MlaSm90]
    keys: Ring
    weights: Ring  # holds each row's rescaling; the weights replace their block's rotary chunk
    totals: Ring
    queries: Ring  # only its memory is used: the channels that no register holds

    def item(self, number: Value, step: Value) -> Value:
        return number + step + 1

    def weights_at(self, item: Value) -> Value:
        return self.keys.buffer(item) + self.spec.latent_bytes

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
