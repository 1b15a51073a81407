"""The compute warp groups: 64 keys each, whose gradients stay in registers for the whole tile.

Scores are transposed, a row for each key. So the weights and the scores' gradients are left
operands as they stand. The queries' gradients sum over the keys of both groups, which therefore
trade the scores' gradients through shared memory, and then take half of that product each.
"""

from cutlass import Float32, Int32, Int64, cute

from cute_core import Static
from cute_core.device.rows import Rows
from cute_core.device.sm90 import fragments, transposed, wgmma
from cute_core.device.tma import CHUNK, ELEMENT_BYTES, ROW_BYTES, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, asm, load_shared, pin, store_shared

from ...params import Step, Tile
from ...scratch import DQ_ACCUM_BYTES, offset_in_dq_accum
from ..worker import Position, Worker
from .config import GROUP_KEYS, GROUPS, SCORE_STAGES, BackwardSm90

Registers = tuple[Value, ...]


class Compute(Worker):
    """`number` counts the CTA's tiles, and `count` its steps."""

    config: Static[BackwardSm90]
    warp: int  # among the compute warps

    @cute.jit
    def run(self) -> None:
        config, number, count = self.config, Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            grad_k, grad_v = self.zeros(config.qk_dim), self.zeros(config.v_dim)
            self.k.wait(number)
            self.v.wait(number)
            step = tile.first_step()
            while step.head < tile.end_head:
                p, ds = self.weights_and_gradients(number, step, count)
                grad_k, grad_v = self.accumulate(number, count, p, ds, grad_k, grad_v)
                step, count = tile.after(step), count + 1
            self.v.release(number)
            self.k.release(number)
            self.store(number, grad_k, grad_v)
            number += 1
            tile = self.receive(number)

    def weights_and_gradients(
        self, number: Value, step: Step, count: Value
    ) -> tuple[Registers, Registers]:
        """Both as operands. The exponentials run under the second product."""
        config = self.config
        self.q.wait(count)
        scores = self.start_scores(self.k.buffer(number), self.q.buffer(count), config.qk_dim)
        self.statistics.wait(count)
        has_large_lse = self.has_large_lse(count)  # so early that the assembler cannot delay it
        self.grad_out.wait(count)
        dp = self.start_scores(self.v.buffer(number), self.grad_out.buffer(count), config.v_dim)
        products = fragments.as_scores(wgmma.wait(scores, later=1))
        found = self.weigh(Position(number, step, count), self.rows(), products, has_large_lse)
        gradients = fragments.as_scores(wgmma.wait(dp))
        ds = self.differentiate(found[-1], gradients, self.of_queries(count, 1))
        return fragments.as_operand(found[0], config.dtype), fragments.as_operand(ds, config.dtype)

    def accumulate(
        self,
        number: Value,
        count: Value,
        p: Registers,
        ds: Registers,
        grad_k: Registers,
        grad_v: Registers,
    ) -> tuple[Registers, Registers]:
        """A product is always in flight: over the groups' meeting, and while a piece is staged."""
        config, (p, ds) = self.config, map(pin, (p, ds))
        grad_out = self.grad_out.buffer(count) + self.own_channels(config.v_dim)
        grad_v = wgmma.add_product(grad_v, p, grad_out, config.dtype)
        traded = self.trade(ds, count)
        first, *others = config.dq_slices(self.group())
        piece = self.start_piece(number, traded, *first)
        grad_v = wgmma.wait(grad_v, later=1)
        self.grad_out.release(count)
        for i, at in enumerate(others):
            earlier, piece = piece, self.start_piece(number, traded, *at)
            self.stage(number, count, i, wgmma.wait(earlier, later=1))
        q = self.q.buffer(count) + self.own_channels(config.qk_dim)
        grad_k = wgmma.add_product(grad_k, ds, q, config.dtype)
        self.stage(number, count, len(others), wgmma.wait(piece, later=1))
        grad_k = wgmma.wait(grad_k)
        self.q.release(count)
        return grad_k, grad_v

    def group(self) -> Value:
        return self.warp >> 2

    def key_group(self) -> Value:
        return self.group() if self.config.channel_parts == 1 else 0

    def channel_part(self) -> Value:
        return 0 if self.config.channel_parts == 1 else self.group()

    def rows(self) -> list[Value]:
        return fragments.rows_of(self.key_group() * WARP_GROUP + (self.warp & 3))

    def own_channels(self, dim: int) -> Value:
        """Where they start in a step's tile."""
        return self.channel_part() * tile_bytes(self.config.tile_m, dim // GROUPS)

    def zeros(self, dim: int) -> Registers:
        return (Float32(0.0),) * (dim // self.config.channel_parts // 2)

    def start_scores(self, keys: Value, queries: Value, dim: int) -> Registers:
        config, own = self.config, keys + self.key_group() * GROUP_KEYS * ROW_BYTES
        sizes = config.tile_m, dim, config.dtype
        return wgmma.times_transposed(own, config.tile_n, queries, *sizes)

    def of_queries(self, count: Value, statistic: int) -> list[Value]:
        size = self.config.tile_m
        start = self.statistics.buffer(count) + 4 * (statistic * size + transposed.rows(8)[0])
        return [x for i in range(0, size, 8) for x in load_shared(start + 4 * i, [Float32] * 2)]

    def trade(self, ds: Registers, count: Value) -> Value:
        """Returns the tile that has both groups' gradients of scores, a row for each query.

        Its stage is free: at the last meeting, all had finished with the step before that.
        """
        config = self.config
        tile = self.q.base + config.scores_start + (count & SCORE_STAGES - 1) * config.score_bytes
        chunk = tile + self.key_group() * tile_bytes(config.tile_m, GROUP_KEYS)
        writes = None if config.channel_parts == 1 else self.group() == 0
        transposed.store_operand(chunk, self.warp & 3, ds, writes)
        cute.arch.fence_proxy("async.shared", space="cta")
        asm(f"bar.sync 1, {GROUPS * WARP_GROUP * WARP_SIZE};")
        return tile

    def start_piece(self, number: Value, traded: Value, chunk: Value, query: Value) -> Registers:
        """Transposed too: a chunk of channels, by any multiple of eight queries."""
        config, ds = self.config, traded + query * ROW_BYTES
        k = self.k.buffer(number) + chunk * tile_bytes(config.tile_n, CHUNK)
        sizes = config.tile_m, config.dtype, config.dq_slice_rows
        return wgmma.transposed_product(k, config.tile_n, ds, *sizes)

    def stage(self, number: Value, count: Value, index: int, piece: Registers) -> None:
        """For this group's adder. A thread's two channels of a query lie side by side."""
        item, row = self.piece_item(count, index, self.group()), self.reread(number).row
        channel = fragments.rows_of(self.warp & 3)[0]
        starts = [
            self.dq_accum.buffer(item)
            + query * DQ_ACCUM_BYTES
            + offset_in_dq_accum(row + query, channel)
            for query in transposed.rows(8)
        ]
        self.dq_accum.acquire(item)
        for column in range(len(piece) // 2):
            pair = [x for i, x in enumerate(piece) if transposed.row_of(i) == column]
            store_shared(starts[column & 1] + column // 2 * 8 * DQ_ACCUM_BYTES, pair)
        cute.arch.fence_proxy("async.shared", space="cta")
        self.dq_accum.publish(item)

    def store(self, number: Value, grad_k: Registers, grad_v: Registers) -> None:
        params, tile = self.params, self.reread(number)
        self.tiles.done(number)
        keys, values = params.targets
        self.write(tile, grad_v, values, params.value_dim, 1.0)
        self.write(tile, grad_k, keys, params.key_dim, params.scale)

    def write(self, tile: Tile, values: Registers, target: Rows, dim: Value, factor: Value) -> None:
        keys, first = [tile.key + row for row in self.rows()], self.channel_part() * 2 * len(values)
        factors = [select(key < tile.keys.length, factor, 0.0) for key in keys]
        places = ((tile.keys.batch, tile.token_of(key), tile.grad_head) for key in keys)
        addresses = [target.address(*at) + Int64(first * ELEMENT_BYTES) for at in places]
        values, wanted = (
            fragments.normalise_rows(values, factors),
            [x < tile.keys.capacity for x in keys],
        )
        fragments.store_rows(values, addresses, wanted, dim - first, self.config.dtype)
