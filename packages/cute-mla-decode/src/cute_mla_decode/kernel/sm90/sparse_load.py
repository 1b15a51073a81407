"""A sparse kernel's loading warps. Each gathers some of a block's keys, and may dequantise them."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.gather import streaming
from cute_core.ptx import Value, asm

from ...sparse_params import SparseParams
from ..topk_slots import read_slots, slot_address
from .config import KEYS
from .load import Loader
from .worker import fence_for_mma


class SparseLoader(Loader):
    params: SparseParams

    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            self.tiles.done(tile_idx)
            self.load_queries(tile, tile_idx, tile_idx + step)
            first, end = step, step + tile.last - tile.first + 1
            # With three stages, a block's copies are under way while the last is dequantised.
            late = int(self.config.pv_dequantises)
            for own in cutlass.range(first, end + late, unroll=1):
                if own < end:
                    self.load_keys(own, self.item(tile_idx, own))
                if const_expr(self.config.dequantises):
                    asm("cp.async.commit_group;")
                    if own - late >= first:
                        self.dequantise(self.item(tile_idx, own - late), late)
            step = end
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    def load_keys(self, step: Value, item: Value) -> None:
        params = self.params
        first, count = self.own_rows(KEYS)
        (slot,) = read_slots(self.topk_slots, step, [first], count)
        policy = streaming(params.streams)
        addresses = [slot_address(params, part, slot) for part in (params.latent, params.rotary)]
        if not self.config.dequantises:
            return self.gather(addresses, KEYS, self.keys, item, policy)
        packed_rows = self.packed_rows(item, first, count)
        self.keys.acquire(item)
        packed_rows.gather(addresses[0], policy)
        if self.config.pv_dequantises:
            self.landed.publish_copies(step)

    def dequantise(self, item: Value, pending: int) -> None:
        asm(f"cp.async.wait_group {pending};")
        self.packed_rows(item, *self.own_rows(KEYS)).dequantise()
        fence_for_mma()
        self.keys.publish(item)
