"""The compute warp groups: 64 keys each, whose dK and dV stay in registers for the whole tile.

S is transposed, with a row for each key, so P and dS are A operands as they stand. dQ sums over the
keys of both groups, which therefore exchange dS through shared memory and compute half of dQ each.
"""

from cutlass import Float32, Int32, Int64, cute

from cute_core.device.rows import Rows
from cute_core.device.sm90 import fragments, transposed, wgmma
from cute_core.device.tma import CHUNK, ELEMENT_BYTES, ROW_BYTES, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, asm, load_shared, pin, store_shared

from ....block_lists.params import Entry
from ...params import Step, Tile
from ...scratch import DQ_ACCUM_BYTES, offset_in_dq_accum
from ..worker import DELTA, Position
from .config import GROUP_KEYS, GROUPS, SCORE_STAGES, DqSlice
from .worker import WorkerSm90

Registers = tuple[Value, ...]


class Compute(WorkerSm90):
    """`tile_idx` counts the CTA's tiles, and `step_idx` its steps."""

    warp: int  # among the compute warps

    @cute.jit
    def run(self) -> None:
        config = self.config
        walk = self.params.replace(step_lists=None)  # through a list's places; see `listed`
        tile_idx = Int32(0)
        step_idx = Int32(0)
        tile = self.receive(tile_idx)
        while tile.active:
            grad_k, grad_v = self.zeros(config.dk_dim), self.zeros(config.dv_dim)
            self.k.wait(tile_idx)
            self.v.wait(tile_idx)
            step = walk.first_step(tile)
            while step.head < tile.end_head:
                p, ds = self.p_and_ds(tile_idx, step, step_idx)
                grad_k, grad_v = self.accumulate(tile_idx, step_idx, p, ds, grad_k, grad_v)
                step = walk.step_after(tile, step)
                step_idx += 1
            self.v.release(tile_idx)
            self.k.release(tile_idx)
            self.store(tile_idx, grad_k, grad_v)
            tile_idx += 1
            tile = self.receive(tile_idx)

    def listed(self, step: Step, step_idx: Value) -> Step:
        """With a block mask, the step at this place in the list. It comes with the statistics.

        From global memory, its load would stand between two steps, with no MMA in flight.
        """
        if not self.config.block_sparse:
            return step
        entry = Entry(*load_shared(self.entry_at(step_idx), [Int32]))
        return Step(step.head, entry.block, place=step.block, entry=entry)

    def p_and_ds(self, tile_idx: Value, step: Step, step_idx: Value) -> tuple[Registers, Registers]:
        """`S = K @ Q.T` and `dP = V @ dO.T`; returns P and dS as A operands. exp runs under dP."""
        config = self.config
        self.q.wait(step_idx)
        scores = self.issue_s_or_dp(self.k.buffer(tile_idx), self.q.buffer(step_idx), config.qk_dim)
        self.statistics.wait(step_idx)
        step = self.listed(step, step_idx)
        has_large_lse = self.has_large_lse(step_idx)  # so early that the assembler cannot delay it
        self.grad_out.wait(step_idx)
        dp = self.issue_s_or_dp(
            self.v.buffer(tile_idx), self.grad_out.buffer(step_idx), config.v_dim
        )
        qk = fragments.as_scores(wgmma.wait(scores, pending=1))
        at, rows = Position(tile_idx, step, step_idx), self.rows()
        p_and_slopes = self.compute_p(at, rows, qk, has_large_lse)
        grad_p = fragments.as_scores(wgmma.wait(dp))
        deltas = self.query_statistics(step_idx, DELTA)
        if partials := p_and_slopes[1:-1]:
            self.add_gradients(at, rows, partials, grad_p, deltas, when=self.channel_part() == 0)
        ds = self.compute_ds(p_and_slopes[-1], grad_p, deltas)
        return fragments.as_operand(p_and_slopes[0], config.dtype), fragments.as_operand(
            ds, config.dtype
        )

    def accumulate(
        self,
        tile_idx: Value,
        step_idx: Value,
        p: Registers,
        ds: Registers,
        grad_k: Registers,
        grad_v: Registers,
    ) -> tuple[Registers, Registers]:
        """`dV += P @ dO`, `dQ.T = K.T @ dS` and `dK += dS @ Q`.

        An MMA is always in flight: over the exchange of dS, and while a slice of dQ is staged.
        """
        config = self.config
        p, ds = map(pin, (p, ds))
        grad_out = self.grad_out.buffer(step_idx) + self.own_channels(config.dv_dim)
        grad_v = wgmma.mma_rs_nn(grad_v, p, grad_out, config.dtype)
        shared_ds = self.exchange_ds(ds, step_idx)
        first, *others = config.dq_slices(self.group())
        dq_slice = self.issue_dq(tile_idx, shared_ds, first)
        grad_v = wgmma.wait(grad_v, pending=1)
        self.grad_out.release(step_idx)
        for i, part in enumerate(others):
            earlier = dq_slice
            dq_slice = self.issue_dq(tile_idx, shared_ds, part)
            self.stage(tile_idx, step_idx, i, wgmma.wait(earlier, pending=1))
        q = self.q.buffer(step_idx) + self.own_channels(config.dk_dim)
        grad_k = wgmma.mma_rs_nn(grad_k, ds, q, config.dtype)
        self.stage(tile_idx, step_idx, len(others), wgmma.wait(dq_slice, pending=1))
        grad_k = wgmma.wait(grad_k)
        self.q.release(step_idx)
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
        """The byte at which this group's channels start, in a tile of Q or dO."""
        rows = self.config.tile_m
        skipped = self.first_channel * (rows * ELEMENT_BYTES)
        return skipped + self.channel_part() * tile_bytes(rows, dim // GROUPS)

    def zeros(self, dim: int) -> Registers:
        return (Float32(0.0),) * (dim // self.config.channel_parts // 2)

    def issue_s_or_dp(self, keys: Value, queries: Value, dim: int) -> Registers:
        config = self.config
        own = keys + self.key_group() * GROUP_KEYS * ROW_BYTES
        sizes = config.tile_m, dim, config.dtype
        return wgmma.mma_nt(own, config.tile_n, queries, *sizes)

    def query_statistics(self, step_idx: Value, statistic: int) -> list[Value]:
        size = self.config.tile_m
        start = self.statistics.buffer(step_idx) + 4 * (statistic * size + transposed.rows(8)[0])
        return [x for i in range(0, size, 8) for x in load_shared(start + 4 * i, [Float32] * 2)]

    def exchange_ds(self, ds: Registers, step_idx: Value) -> Value:
        """Write this group's dS and wait for the other's. Returns the tile, a row for each query.

        Its stage is free: at the last exchange, both had finished with the step before that.
        """
        config = self.config
        tile = (
            self.q.base + config.scores_start + (step_idx & SCORE_STAGES - 1) * config.score_bytes
        )
        chunk = tile + self.key_group() * tile_bytes(config.tile_m, GROUP_KEYS)
        writes = None if config.channel_parts == 1 else self.group() == 0
        transposed.store_operand(chunk, self.warp & 3, ds, writes)
        cute.arch.fence_proxy("async.shared", space="cta")
        asm(f"bar.sync 1, {GROUPS * WARP_GROUP * WARP_SIZE};")
        return tile

    def issue_dq(self, tile_idx: Value, shared_ds: Value, part: DqSlice) -> Registers:
        """Start a slice of `dQ.T = K.T @ dS`: a chunk of channels, by a multiple of 8 queries."""
        config = self.config
        ds = shared_ds + part.query * ROW_BYTES
        k = self.k.buffer(tile_idx) + part.chunk * tile_bytes(config.tile_n, CHUNK)
        k += self.first_channel * (config.tile_n * ELEMENT_BYTES)
        sizes = config.tile_m, config.dtype, part.rows
        return wgmma.mma_ss_tt(k, config.tile_n, ds, *sizes)

    def stage(self, tile_idx: Value, step_idx: Value, index: int, dq_slice: Registers) -> None:
        """Pass a slice of dQ to this group's reducer. A thread's two channels lie side by side."""
        item = self.dq_item(step_idx, index, self.group())
        row = self.reread(tile_idx).row
        channel = fragments.rows_of(self.warp & 3)[0]
        starts = [
            self.dq_accum.buffer(item)
            + query * DQ_ACCUM_BYTES
            + offset_in_dq_accum(row + query, channel)
            for query in transposed.rows(8)
        ]
        self.dq_accum.acquire(item)
        for column in range(len(dq_slice) // 2):
            pair = [x for i, x in enumerate(dq_slice) if transposed.row_of(i) == column]
            store_shared(starts[column & 1] + column // 2 * 8 * DQ_ACCUM_BYTES, pair)
        cute.arch.fence_proxy("async.shared", space="cta")
        self.dq_accum.publish(item)

    def store(self, tile_idx: Value, grad_k: Registers, grad_v: Registers) -> None:
        params = self.params
        tile = self.reread(tile_idx)
        self.tiles.done(tile_idx)
        keys, values = params.targets
        self.write(tile, grad_v, values, params.value_dim, 1.0)
        self.write(tile, grad_k, keys, params.key_dim, params.scale)

    def write(self, tile: Tile, values: Registers, target: Rows, dim: Value, factor: Value) -> None:
        keys = [tile.key + row for row in self.rows()]
        first = self.first_channel + self.channel_part() * 2 * len(values)
        factors = [select(key < tile.keys.length, factor, 0.0) for key in keys]
        places = ((tile.keys.batch, tile.token_of(key), tile.grad_head) for key in keys)
        addresses = [target.address(*at) + Int64(first * ELEMENT_BYTES) for at in places]
        values = fragments.normalise_rows(values, factors)
        wanted = [x < tile.keys.capacity for x in keys]
        fragments.store_rows(values, addresses, wanted, dim - first, self.config.dtype)
