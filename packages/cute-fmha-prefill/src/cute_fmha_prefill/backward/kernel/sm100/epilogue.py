"""The epilogue warp group: passes dQ from tensor memory to the reduce warps; stores dK and dV."""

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

_COLUMNS_AT_ONCE = 32  # channels in registers at a time


class Epilogue(TensorWorker):
    @cute.jit
    def run(self) -> None:
        tile_idx = Int32(0)
        step_idx = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            for _step in cutlass.range(tile.steps, unroll=1):
                for i in range_constexpr(len(self.config.first_chunks)):
                    self.stage(tile.row, step_idx, i)
                step_idx += 1
            self.store(tile_idx)
            tile_idx += 1
            tile = self.receive(tile_idx)
        self.finished.publish(0)

    def stage(self, row: Value, step_idx: Value, index: int) -> None:
        """Move dQ to shared memory. A thread has one channel, and two warps have one reducer's."""
        self.grad_q.wait(mma_item := self.dq_mma_item(step_idx, index))
        fence_after_sync()
        values = tmem.load(tmem.own_lanes(self.columns("grad_q")), QUERIES)
        fence_before_sync()
        self.grad_q.done(mma_item)
        item = self.dq_item(step_idx, index, self.lane() >> 6)
        channel = self.lane() & (CHUNK - 1)
        starts = [
            self.dq_accum.buffer(item) + offset_in_dq_accum(row + i, channel) for i in range(8)
        ]
        self.dq_accum.acquire(item)
        for query, value in enumerate(values):
            store_shared(starts[query & 7] + query * DQ_ACCUM_BYTES, [value])
        cute.arch.fence_proxy("async.shared", space="cta")
        self.dq_accum.publish(item)

    def store(self, tile_idx: Value) -> None:
        params = self.params
        tile = self.reread(tile_idx)
        self.tiles.done(tile_idx)
        self.dkv.wait(tile_idx)
        fence_after_sync()
        keys, values = params.targets
        self.write(tile, self.columns("grad_v"), values, params.value_dim, 1.0)
        self.write(tile, self.columns("grad_k"), keys, params.key_dim, params.scale)
        fence_before_sync()
        self.dkv.done(tile_idx)

    @cute.jit
    def write(self, tile: Tile, columns: Value, target: Rows, dim: Value, factor: Value) -> None:
        """Store dK or dV. A tile without steps never wrote its columns, and gets zeros."""
        key = tile.key + self.lane()
        row = target.address(tile.keys.batch, tile.token_of(key), tile.grad_head)
        is_seen = (key < tile.keys.length) & (tile.steps > 0)
        wanted = key < tile.keys.capacity
        for first in cutlass.range(0, dim, _COLUMNS_AT_ONCE, unroll=1):
            values = tmem.load_scaled(tmem.own_lanes(columns) + first, _COLUMNS_AT_ONCE, factor)
            words = [select(is_seen, word, 0) for word in pack_all(values, self.config.dtype)]
            for i in range_constexpr(0, _COLUMNS_AT_ONCE, 8):
                address = row + Int64((first + i) * ELEMENT_BYTES)
                store_global(address, words[i // 2 : i // 2 + 4], wanted & (first + i < dim))
