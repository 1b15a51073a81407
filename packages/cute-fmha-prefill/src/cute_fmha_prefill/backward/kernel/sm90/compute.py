"""What the compute warp groups do at every head dim. `staggered` and `wide` order their steps.

S is transposed, with a row for each key, so P and dS are A operands as they stand. dQ needs all of
dS, which therefore goes through shared memory, and each group computes half of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cute_core.device.rows import Rows
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import fragments, transposed, wgmma
from cute_core.device.tma import CHUNK, ELEMENT_BYTES, ROW_BYTES, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, asm, load_shared, pin, store_shared

from ....block_lists.params import Entry
from ...params import Step, Tile
from ...scratch import DQ_ACCUM_BYTES, offset_in_dq_accum
from ..large_lse import any_marked, load_marks
from ..worker import DELTA, LSE, Position
from .config import GROUP_KEYS, GROUPS, SCORE_STAGES, DqSlice
from .sink import add_sink_sum
from .worker import WorkerSm90

Registers = tuple[Value, ...]

GROUP_THREADS = WARP_GROUP * WARP_SIZE
_EARLY_LSES = 8  # a thread loads so many before S; more would spill


class Scores(NamedTuple):
    """A step's S in flight, and what was loaded before it."""

    at: Position  # `listed`
    qk: Registers
    marks: Registers  # see `load_marks`
    lses: Registers  # of the first columns


def sync_groups(barrier: Value, when: Value = None) -> None:
    """Wait at a named barrier until the other group has reached it, or `signal`led it."""
    asm(f"bar.sync $0, {GROUPS * GROUP_THREADS};", barrier, when=when)


def signal(barrier: Value) -> None:
    asm(f"bar.arrive $0, {GROUPS * GROUP_THREADS};", barrier)


class Compute(WorkerSm90):
    """`tile_idx` counts the CTA's tiles, and `step_idx` its steps."""

    warp: int  # among the compute warps
    #: The present one. Beside an MMA, a load from shared memory takes 200 cycles, so what every
    #: step needs comes from here. Rare branches `reread` the rest, which saves registers.
    tile: Tile | None

    def group(self) -> Value:
        return self.warp >> 2

    def key_group(self) -> Value:
        """Which 64 keys of the tile this group has."""
        return 0 if self.config.is_wide else self.group()

    def rows(self) -> list[Value]:
        return fragments.rows_of(self.key_group() * WARP_GROUP + (self.warp & 3))

    def first_step(self, tile: Tile) -> Step:
        """With a block mask, these steps are only places in its list; see `listed`."""
        return self.params.replace(step_lists=None).first_step(tile)

    def step_after(self, tile: Tile, step: Step) -> Step:
        return self.params.replace(step_lists=None).step_after(tile, step)

    def listed(self, at: Position) -> Position:
        """With a block mask, the step at this place in the list. It comes with the statistics."""
        if not self.config.block_sparse:
            return at
        entry = Entry(*load_shared(self.entry_at(at.step_idx), [Int32]))
        return at.replace(step=Step(at.step.head, entry.block, place=at.step.block, entry=entry))

    def query_statistics(
        self, step_idx: Value, statistic: int, columns: slice = slice(None)
    ) -> list[Value]:
        size = self.config.tile_m
        start = self.statistics.buffer(step_idx) + 4 * (statistic * size + transposed.rows(8)[0])
        pairs = range(size // 4)[columns][::2]
        return [x for i in pairs for x in load_shared(start + 16 * i, [Float32] * 2)]

    def all_lses(self, step_idx: Value, loaded: Sequence[Value]) -> Sequence[Value]:
        return *loaded, *self.query_statistics(step_idx, LSE, slice(len(loaded), None))

    def issue_s(self, at: Position) -> Scores:
        """Start `S = K @ Q.T`. The loads that P needs come first, or the MMA would delay them."""
        config = self.config
        self.statistics.wait(at.step_idx)
        at = self.listed(at)
        statistics = self.statistics.buffer(at.step_idx)
        marks = () if config.replaces_softmax else load_marks(statistics, config.tile_m)
        early = slice(0 if config.has_slopes else _EARLY_LSES)
        lses = tuple(self.query_statistics(at.step_idx, LSE, early))
        self.q.wait(at.step_idx)
        keys = self.own_keys(self.k.buffer(at.tile_idx))
        sizes = config.tile_m, config.qk_dim, config.dtype
        qk = wgmma.mma_nt(keys, config.tile_n, self.q.buffer(at.step_idx), *sizes)
        return Scores(at, qk, marks, lses)

    def issue_dp(self, at: Position) -> Registers:
        """Start `dP = V @ dO.T`."""
        config = self.config
        values = self.own_keys(self.v.buffer(at.tile_idx))
        self.grad_out.wait(at.step_idx)
        sizes = config.tile_m, config.v_dim, config.dtype
        return wgmma.mma_nt(values, config.tile_n, self.grad_out.buffer(at.step_idx), *sizes)

    def own_keys(self, buffer: Value) -> Value:
        return buffer + self.key_group() * GROUP_KEYS * ROW_BYTES

    def finish_p(self, scores: Scores, pending: int) -> tuple[ScoreTile, ...]:
        """Wait for S, and `compute_p`. So many later MMAs may be `pending`."""
        has_large_lse = any_marked(pin(scores.marks)) if scores.marks else False
        qk = fragments.as_scores(wgmma.wait(scores.qk, pending=pending))
        return self.compute_p(scores.at, self.rows(), qk, has_large_lse, scores.lses)

    def _needs_mask(self, tile: Tile, step: Step) -> Value:
        return super()._needs_mask(self.tile or tile, step)

    def finish_ds(
        self,
        at: Position,
        p_and_slopes: tuple[ScoreTile, ...],
        dp: Registers,
        deltas: Sequence = (),
    ) -> Registers:
        """dS as an A operand. The gradients of the sink and of learned tensors come with it.

        The `deltas` may be loaded already.
        """
        grad_p = fragments.as_scores(dp)
        if not self.config.has_slopes:
            self._add_to_sink(at, p_and_slopes[0], grad_p)
        deltas = deltas or self.query_statistics(at.step_idx, DELTA)
        if partials := p_and_slopes[1:-1]:
            self.add_gradients(at, self.rows(), partials, grad_p, deltas)
        ds = self.compute_ds(p_and_slopes[-1], grad_p, deltas)
        operand = fragments.as_operand(ds, self.config.dtype)
        if self.config.has_slopes and not self.config.replaces_softmax:
            operand = pin(operand)  # first, as it frees the slopes' registers
            self._add_to_sink(at, p_and_slopes[0], grad_p)
        return operand

    @cute.jit
    def _add_to_sink(self, at: Position, p: ScoreTile, grad_p: ScoreTile) -> None:
        if self.params.scratch.has_sink_sums & (self.first_channel == 0):
            add_sink_sum(self, at, self.rows()[0], p, grad_p)

    def add_product(self, total: Registers, p_or_ds: Registers, queries: Value) -> Registers:
        """Start `dV += P @ dO` or `dK += dS @ Q`; `queries` is the stage of dO or of Q."""
        skipped = self.first_channel * (self.config.tile_m * ELEMENT_BYTES)
        return wgmma.mma_rs_nn(total, p_or_ds, queries + skipped, self.config.dtype)

    def shared_ds(self, step_idx: Value) -> Value:
        """The step's tile of dS, with a row for each query."""
        stage = step_idx & SCORE_STAGES - 1
        return self.q.base + self.config.scores_start + stage * self.config.score_bytes

    def write_ds(self, shared_ds: Value, ds: Registers) -> None:
        chunk = shared_ds + self.key_group() * tile_bytes(self.config.tile_m, GROUP_KEYS)
        transposed.store_operand(chunk, self.warp & 3, ds)

    def issue_dq(self, tile_idx: Value, shared_ds: Value, part: DqSlice) -> Registers:
        """Start a slice of `dQ.T = K.T @ dS`: a chunk of channels, by a multiple of 8 queries."""
        config = self.config
        ds = shared_ds + part.query * ROW_BYTES
        k = self.k.buffer(tile_idx) + part.chunk * tile_bytes(config.tile_n, CHUNK)
        k += self.first_channel * (config.tile_n * ELEMENT_BYTES)
        sizes = config.tile_m, config.dtype, part.rows
        return wgmma.mma_ss_tt(k, config.tile_n, ds, *sizes)

    def send_dq(self, step_idx: Value, index: int, dq_slice: Registers) -> None:
        """Pass a slice of dQ to this group's reducer. A thread's two channels lie side by side."""
        assert self.tile is not None
        item = self.dq_item(step_idx, index, self.group())
        channel = fragments.rows_of(self.warp & 3)[0]
        starts = [
            self.dq_accum.buffer(item)
            + query * DQ_ACCUM_BYTES
            + offset_in_dq_accum(self.tile.row + query, channel)
            for query in transposed.rows(8)
        ]
        self.dq_accum.acquire(item)
        for column in range(len(dq_slice) // 2):
            pair = [x for i, x in enumerate(dq_slice) if transposed.row_of(i) == column]
            store_shared(starts[column & 1] + column // 2 * 8 * DQ_ACCUM_BYTES, pair)
        self.dq_accum.publish(item)

    def store_dv(self, tile: Tile, grad_v: Registers) -> None:
        self._store(tile, grad_v, self.params.targets[1], self.params.value_dim, 1.0)

    def store_dk(self, tile: Tile, grad_k: Registers) -> None:
        params = self.params
        self._store(tile, grad_k, params.targets[0], params.key_dim, params.scale)

    def _store(
        self, tile: Tile, values: Registers, target: Rows, dim: Value, factor: Value
    ) -> None:
        keys = [tile.key + row for row in self.rows()]
        first = self.first_channel
        factors = [select(key < tile.keys.length, factor, 0.0) for key in keys]
        places = ((tile.keys.batch, tile.token_of(key), tile.grad_head) for key in keys)
        addresses = [target.address(*at) + Int64(first * ELEMENT_BYTES) for at in places]
        values = fragments.normalise_rows(values, factors)
        wanted = [x < tile.keys.capacity for x in keys]
        fragments.store_rows(values, addresses, wanted, dim - first, self.config.dtype)


def zeros(channels: int) -> Registers:
    """An accumulator for 64 keys."""
    return (Float32(0.0),) * (channels // 2)
