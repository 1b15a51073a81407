"""Loading warps that are sent slots. Each gathers some of a block's keys, and may dequantise."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.ptx import Value, asm

from ..dequantise import key_addresses
from ..key_slots import read_slots, slot_address
from .config import KEYS
from .load import Loader
from .worker import fence_for_mma


class SlotLoader(Loader):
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
                if const_expr(self.config.dequantises):  # noqa: SIM102
                    if own - late >= first:
                        self.dequantise(own - late, self.item(tile_idx, own - late))
            step = end
            tile_idx += 1
            tile = self.receive(tile_idx)
        asm("cp.async.wait_all;")

    def load_keys(self, step: Value, item: Value) -> None:
        params = self.params
        first, count = self.own_rows(KEYS)
        (slot,) = read_slots(self.key_slots, step, [first], count)
        policy = self.key_policy()
        if not self.config.dequantises:
            parts = ("latent", "rotary") if self.config.rotary else ("latent",)
            starts = [slot_address(params, part, slot) for part in parts]
            return self.gather(starts, KEYS, self.config.element_bytes, self.keys, item, policy)
        addresses = key_addresses(params, self.config.cache_format, slot)
        rows = self.quantised_rows(item, first, count)
        self.keys.acquire(item)
        rows.gather(addresses, policy)
        if self.config.pv_dequantises:
            self.landed.publish_copies(step)

    def dequantise(self, step: Value, item: Value) -> None:
        if self.config.pv_dequantises:
            self.landed.wait(step)
        else:
            asm("cp.async.wait_all;")
        self.quantised_rows(item, *self.own_rows(KEYS)).dequantise()
        fence_for_mma()
        self.keys.publish(item)
