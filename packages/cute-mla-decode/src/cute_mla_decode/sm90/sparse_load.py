"""A sparse kernel's loading warps. Each gathers some of a block's keys, and dequantises them."""

import cutlass
from cutlass import Int32, cute

from cute_core.gather import streaming
from cute_core.ptx import Value, asm
from cute_core.tma import ROW_BYTES

from ..sizes import GROUP, LATENT
from ..sparse.params import SparseParams
from ..sparse.picks import read_slots, slot_address
from ..sparse.records import Records
from .load import Loader
from .spec import KEYS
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
            for _block in cutlass.range(tile.last - tile.first + 1, unroll=1):
                self.load_keys(step, self.item(number, step))
                step += 1
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    def load_keys(self, step: Value, item: Value) -> None:
        params, (first, count) = self.params, self.share(KEYS)
        (slot,), policy = read_slots(self.picks, step, [first], count), streaming(params.streams)
        addresses = [slot_address(params, part, slot) for part in (params.latent, params.rotary)]
        if not self.spec.packed:
            return self.gather(addresses, KEYS, self.keys, item, policy)
        start = self.keys.buffer(item) + first * ROW_BYTES
        records = Records(start, count, 0, LATENT // GROUP, self.spec.dtype, rotary=True)
        self.keys.acquire(item)
        records.gather(addresses[0], policy)
        asm("cp.async.wait_all;")
        records.dequantise()
        to_tensor_cores()
        self.keys.publish(item)
