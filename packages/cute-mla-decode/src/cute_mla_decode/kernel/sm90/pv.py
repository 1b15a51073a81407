"""The output for many rows, which fill the M axis. The score group takes the first channels."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from cute_core.device.sm90 import fragments, wgmma
from cute_core.device.tma import tile_bytes
from cute_core.device.warp_layout import WARP_GROUP
from cute_core.fast_math import select
from cute_core.ptx import Value, pin

from ...params import Tile
from ...sizes import LATENT
from ..rows import Total
from .config import KEYS
from .worker import GroupWorker, to_tensor_cores

Registers = tuple[Value, ...]

#: In blocks: one stage is being multiplied, one is dequantised and one is loading.
_AHEAD = 2


class Pv(GroupWorker):
    @cute.jit
    def run(self) -> None:
        number, step, first = Int32(0), Int32(0), self.config.own_channels
        tile = self.receive(number)
        while tile.active:
            out = tuple([Float32(0.0) for i in range((LATENT - first) // 2)])
            end = step + tile.last - tile.first + 1
            if const_expr(self.config.output_dequantises):
                for own in cutlass.range(step - _AHEAD, end, unroll=1):
                    if own >= step:
                        out = self.add_block(out, number, own)
                    if own + _AHEAD < end:
                        self.dequantise(number, own + _AHEAD)
            else:
                for own in cutlass.range(step, end, unroll=1):
                    out = self.add_block(out, number, own)
            self.totals.wait(number)
            store(self, number, out, first)
            self.totals.done(number)
            number, step = number + 1, end
            tile = self.receive(number)

    @cute.jit
    def add_block(self, out: Registers, number: Value, step: Value) -> Registers:
        self.weights.wait(step)
        factors = [self.factor(step, row) for row in fragments.rows_of(self.warp())]
        if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
            out = fragments.scale_rows(out, factors)
        item = self.item(number, step)
        weights = self.weights_at(item)
        values = self.keys.buffer(item) + tile_bytes(KEYS, self.config.own_channels)
        out = wgmma.wait(
            wgmma.add_shared_product(pin(out), weights, values, KEYS, self.config.dtype)
        )
        self.keys.done(item)
        return out

    def dequantise(self, number: Value, step: Value) -> None:
        item, rows = self.item(number, step), KEYS // WARP_GROUP
        self.landed.wait(step)
        self.records(item, self.warp() * rows, rows).dequantise(1)
        to_tensor_cores()
        self.dequantised.publish(step)


@cute.jit
def store(worker: GroupWorker, number: Value, out: Sequence[Value], first: int) -> None:
    """Write a finished tile's channels from `first` on, and free the tile."""
    tile, rows = worker.reread(number), fragments.rows_of(worker.warp())
    worker.tiles.done(number)
    totals = [worker.read_total(number, row) for row in rows]
    out = fragments.normalise_rows(out, [total.factor for total in totals])
    if tile.earlier >= 0:
        earlier = [worker.params.partial.out.address(tile.earlier, r, 0) + 4 * first for r in rows]
        out = fragments.add_float_rows(out, earlier, [total.kept for total in totals])
    wanted = [total.address != 0 for total in totals]
    addresses = [total.address + Int64(first * select(tile.slot >= 0, 4, 2)) for total in totals]
    if tile.slot >= 0:
        fragments.store_float_rows(out, addresses, wanted)
    else:
        out = hooked(worker, tile, out, first, totals)
        fragments.store_rows(out, addresses, wanted, 2 * len(out), worker.config.out_dtype)


def hooked(
    worker: GroupWorker, tile: Tile, out: Sequence[Value], first: int, totals: list[Total]
) -> tuple[Value, ...]:
    rows = fragments.rows_of(worker.warp())
    return fragments.map_rows(
        out,
        lambda i, values, at: worker.hooked(
            tile, rows[i], values, (first + at[0], at[1]), totals[i].factor
        ),
    )
