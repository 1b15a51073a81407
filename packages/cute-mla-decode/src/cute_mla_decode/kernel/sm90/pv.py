"""`O += P @ V` for 64 rows, which fill the M axis. The QK group takes the first channels."""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from cute_core.device.sm90 import fragments, wgmma
from cute_core.device.tma import tile_bytes
from cute_core.device.warp_layout import WARP_GROUP
from cute_core.fast_math import select
from cute_core.ptx import Value, pin, store_global

from ...params import Tile
from ..rows import RowOutput
from .config import KEYS
from .worker import GroupWorker, fence_for_mma

Registers = tuple[Value, ...]

#: How many blocks ahead it dequantises: one stage is in the MMAs, one dequantised and one loading.
_AHEAD = 2


class Pv(GroupWorker):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        first = self.config.own_channels
        tile = self.receive(tile_idx)
        while tile.active:
            out = tuple([Float32(0.0) for i in range((self.config.latent - first) // 2)])
            end = step + tile.last - tile.first + 1
            if const_expr(self.config.pv_dequantises):
                for own in cutlass.range(step - _AHEAD, end, unroll=1):
                    if own >= step:
                        out = self.add_block(out, tile_idx, own)
                    if own + _AHEAD < end:
                        self.dequantise(tile_idx, own + _AHEAD)
            else:
                # There is at least one block, which saves the code that would clear O for none.
                more = Boolean(True)
                while more:
                    out = self.add_block(out, tile_idx, step)
                    step += 1
                    more = step < end
            self.row_outputs.wait(tile_idx)
            store(self, tile_idx, out, first)
            self.row_outputs.done(tile_idx)
            tile_idx += 1
            step = end
            tile = self.receive(tile_idx)

    @cute.jit
    def add_block(self, out: Registers, tile_idx: Value, step: Value) -> Registers:
        self.p.wait(step)
        factors = [self.factor(step, row) for row in fragments.rows_of(self.warp())]
        if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
            out = fragments.scale_rows(out, factors)
        item = self.item(tile_idx, step)
        p = self.p_at(item)
        values = self.keys.buffer(item) + tile_bytes(KEYS, self.config.own_channels)
        out = wgmma.wait(wgmma.mma_ss_nn(pin(out), p, values, KEYS, self.config.dtype))
        self.keys.done(item)
        return out

    def dequantise(self, tile_idx: Value, step: Value) -> None:
        item = self.item(tile_idx, step)
        rows = KEYS // WARP_GROUP
        self.landed.wait(step)
        self.quantised_rows(item, self.warp() * rows, rows).dequantise(1)
        fence_for_mma()
        self.dequantised.publish(step)


@cute.jit
def store(worker: GroupWorker, tile_idx: Value, out: Sequence[Value], first: int) -> None:
    """Write a finished tile's channels from `first` on, and free the tile."""
    tile = worker.reread(tile_idx)
    rows = fragments.rows_of(worker.warp())
    worker.tiles.done(tile_idx)
    row_outputs = [worker.read_row_output(tile_idx, row) for row in rows]
    out = fragments.scale_rows(out, [row_output.factor for row_output in row_outputs])
    upper, lower = [(x.factor == 0.0) & (x.address != 0) for x in row_outputs]
    is_rare = (tile.earlier >= 0) | cute.arch.vote_any_sync(upper | lower)
    if const_expr(worker.config.sparse):  # with many short tiles, the loop below costs 1%
        if is_rare:
            out = _joined(worker, tile, out, first, row_outputs)
        _store_rows(worker, tile, out, first, row_outputs)
    else:
        # As a loop, the rare step lies after the stores, which a launch then fetches in advance.
        for is_ready in cutlass.range(select(is_rare, 0, 1), 2, unroll=1):
            if is_ready == 1:
                _store_rows(worker, tile, out, first, row_outputs)
            else:
                out = _joined(worker, tile, out, first, row_outputs)


def _joined(
    worker: GroupWorker, tile: Tile, out: Sequence[Value], first: int, row_outputs: list[RowOutput]
) -> Registers:
    """Add any earlier segments. Before that, a factor of zero clears NaN."""
    is_empty = [row_output.factor == 0.0 for row_output in row_outputs]
    out = [select(is_empty[fragments.row_of(i)], 0.0, x) for i, x in enumerate(out)]
    rows = fragments.rows_of(worker.warp())
    earlier = [worker.params.partial.out.address(tile.earlier, r, 0) + 4 * first for r in rows]
    factors = [select(tile.earlier >= 0, x.earlier_factor, 0.0) for x in row_outputs]
    return fragments.add_float_rows(out, earlier, factors)


@cute.jit
def _store_rows(
    worker: GroupWorker, tile: Tile, out: Sequence[Value], first: int, row_outputs: list[RowOutput]
) -> None:
    wanted = [row_output.address != 0 for row_output in row_outputs]
    addresses = [
        row_output.address + Int64(first * select(tile.slot >= 0, 4, 2))
        for row_output in row_outputs
    ]
    if tile.slot >= 0:
        # The QK group's copy lies ahead of PV's loop, so it takes the shorter code.
        is_qk = first < worker.config.own_channels
        (fragments.store_float_rows if is_qk else _store_wide)(out, addresses, wanted)
    else:
        out = apply_output_hook(worker, tile, out, first, row_outputs)
        fragments.store_rows(out, addresses, wanted, 2 * len(out), worker.config.out_dtype)


def _store_wide(out: Sequence[Value], addresses: list[Value], wanted: list[Value]) -> None:
    """`fragments.store_float_rows`, in half as many requests to L2. Lanes trade values first."""
    lane = cute.arch.lane_idx()
    odd = lane & 1 == 1
    rows = fragments.as_scores(out).values
    for values, address, when in zip(rows, addresses, wanted, strict=True):
        start = address + Int64(32 * (lane & 1) + 8 * (lane & 2))
        for i in range(0, len(values), 4):
            (a, c), (b, d) = (fragments.trade(odd, values[j], values[j + 2], 1) for j in (i, i + 1))
            store_global(start + 16 * i, [a, b, c, d], when)


def apply_output_hook(
    worker: GroupWorker, tile: Tile, out: Sequence[Value], first: int, row_outputs: list[RowOutput]
) -> tuple[Value, ...]:
    rows = fragments.rows_of(worker.warp())
    return fragments.map_rows(
        out,
        lambda i, values, at: worker.apply_output_hook(
            tile, rows[i], values, (first + at[0], at[1]), row_outputs[i].factor
        ),
    )
