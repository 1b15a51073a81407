"""The warp group that takes gradients out of tensor memory, for the adders or for good."""

import cutlass
from cutlass import Int32, Int64, cute, range_constexpr

from cute_core.device.rows import Rows
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync, fence_before_sync
from cute_core.device.tma import CHUNK, ELEMENT_BYTES
from cute_core.fast_math import select
from cute_core.ptx import Value, pack_all, store_global, store_shared

from ...params import Tile
from ...scratch import DQ_ACCUM_BYTES, offset_in_dq_accum
from .config import QUERIES
from .worker import TensorWorker

_PIECE = 32  # channels in registers at a time


class Epilogue(TensorWorker):
    @cute.jit
    def run(self) -> None:
        number, count = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            for _step in cutlass.range(tile.steps, unroll=1):
                for i in range_constexpr(len(self.config.first_chunks)):
                    self.stage(tile.row, count, i)
                count += 1
            self.store(number)
            number += 1
            tile = self.receive(number)
        self.finished.publish(0)

    def stage(self, row: Value, count: Value, index: int) -> None:
        """A thread has one channel of every query, and two warps have an adder's chunk."""
        self.grad_q.wait(product := self.product_item(count, index))
        fence_after_sync()
        values = tmem.load(tmem.own_lanes(self.columns("grad_q")), QUERIES)
        fence_before_sync()
        self.grad_q.done(product)
        item, channel = self.piece_item(count, index, self.lane() >> 6), self.lane() & (CHUNK - 1)
        starts = [
            self.dq_accum.buffer(item) + offset_in_dq_accum(row + i, channel) for i in range(8)
        ]
        self.dq_accum.acquire(item)
        for query, value in enumerate(values):
            store_shared(starts[query & 7] + query * DQ_ACCUM_BYTES, [value])
        cute.arch.fence_proxy("async.shared", space="cta")
        self.dq_accum.publish(item)

    def store(self, number: Value) -> None:
        params, tile = self.params, self.reread(number)
        self.tiles.done(number)
        self.totals.wait(number)
        fence_after_sync()
        keys, values = params.targets
        self.write(tile, self.columns("grad_v"), values, params.value_dim, 1.0)
        self.write(tile, self.columns("grad_k"), keys, params.key_dim, params.scale)
        fence_before_sync()
        self.totals.done(number)

    @cute.jit
    def write(self, tile: Tile, columns: Value, target: Rows, dim: Value, factor: Value) -> None:
        """A tile without steps has written nothing to its columns."""
        key = tile.key + self.lane()
        row = target.address(tile.keys.batch, tile.token_of(key), tile.grad_head)
        is_seen, wanted = (key < tile.keys.length) & (tile.steps > 0), key < tile.keys.capacity
        for first in cutlass.range(0, dim, _PIECE, unroll=1):
            values = tmem.load_scaled(tmem.own_lanes(columns) + first, _PIECE, factor)
            words = [select(is_seen, word, 0) for word in pack_all(values, self.config.dtype)]
            for i in range_constexpr(0, _PIECE, 8):
                address = row + Int64((first + i) * ELEMENT_BYTES)
                store_global(address, words[i // 2 : i // 2 + 4], wanted & (first + i < dim))
