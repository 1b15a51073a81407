"""A sparse kernel's loading warps. Each gathers some of a block's keys, and may dequantise them."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core.device.gather import streaming
from cute_core.ptx import Value, asm

from ...sparse_params import SparseParams
from ..topk_slots import read_slots, slot_address
from .config import KEYS
from .load import Loader
from .worker import to_tensor_cores


class SparseLoader(Loader):
    params: SparseParams

    @cute.jit
    def run(self) -> None:
        number, step = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.tiles.done(number)
            self.load_queries(tile, number, number + step)
            first, end = step, step + tile.last - tile.first + 1
            # With three stages, a block's copies are under way while the last is dequantised.
            late = int(self.config.output_dequantises)
            for own in cutlass.range(first, end + late, unroll=1):
                if own < end:
                    self.load_keys(own, self.item(number, own))
                if const_expr(self.config.packed):
                    asm("cp.async.commit_group;")
                    if own - late >= first:
                        self.dequantise(self.item(number, own - late), late)
            step = end
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    def load_keys(self, step: Value, item: Value) -> None:
        params, (first, count) = self.params, self.split(KEYS)
        (slot,), policy = (
            read_slots(self.topk_slots, step, [first], count),
            streaming(params.streams),
        )
        addresses = [slot_address(params, part, slot) for part in (params.latent, params.rotary)]
        if not self.config.packed:
            return self.gather(addresses, KEYS, self.keys, item, policy)
        records = self.records(item, first, count)
        self.keys.acquire(item)
        records.gather(addresses[0], policy)
        if self.config.output_dequantises:
            self.landed.publish_copies(step)

    def dequantise(self, item: Value, later: int) -> None:
        asm(f"cp.async.wait_group {later};")
        self.records(item, *self.split(KEYS)).dequantise()
        to_tensor_cores()
        self.keys.publish(item)
