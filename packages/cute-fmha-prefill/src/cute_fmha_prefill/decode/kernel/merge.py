"""Merges partial results by their LSE: first a team's warps', then the teams' of a split tile.

A team leaves its result in the workspace, and the last to arrive copies them all into shared memory
and goes round again. So nobody waits for another CTA, and the sum's order is fixed. More than
`radix` partial results are merged as a tree.

A partial result keeps the accumulator's layout. For each pair of rows it has 128 bytes for every 16
channels, in which eight lanes have four floats each, and then the two LSEs.
"""

import math
import operator
from itertools import cycle

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_core import Record
from cute_core.attention.lse import Lse
from cute_core.attention.softmax import Softmax
from cute_core.device import arrivals
from cute_core.device.sm90 import transposed
from cute_core.device.warp_mma import M
from cute_core.fast_math import WARP_SIZE, clamp, divide, log2, maximum, minimum, select
from cute_core.ptx import Value, asm, load_shared, store_global, store_shared
from cute_schedulers.proportional import slot_of

from ..config import GROUP_ROWS, SECTOR
from ..params import slot_bytes
from .epilogue import Epilogue
from .mma import Registers, scale_rows

_PAIRS = GROUP_ROWS // 2
_SHARERS = WARP_SIZE // _PAIRS  # lanes that have the same rows
_TILE_BYTES = 16 * _SHARERS


class Level(Record):
    """A level of the tree. This team has partial result `index` of `count`."""

    first_worker: int
    index: int
    count: int
    step: int  # workers from one to the next


class Partials(Record):
    """In the team's shared memory."""

    count: int
    stride: int


class Merger(Epilogue):
    @property
    def pairs(self) -> Value:
        """The team's pairs of rows."""
        rows = self.tile.capacity * self.params.pack.value - self.first_row
        return (clamp(rows, 0, self.config.tile_m) + 1) >> 1

    def leave_own(self, softmax: Softmax, out: Registers, missing: Value) -> None:
        """Put this warp's partial result in the place of its stages."""
        config, lane = self.config, self.lane
        inverses, lses = softmax.finish()
        out = scale_rows(config, out, inverses)
        missing = Boolean(cute.arch.vote_any_sync(missing))
        asm("cp.async.wait_all;")
        cute.arch.sync_warp()
        for group in range(config.row_groups):
            pair = self.memory + (group * _PAIRS + (lane & 3)) * config.pair_bytes
            for tile in range(config.v_dim // M):
                first = 4 * (tile * config.row_groups + group)
                store_shared(pair + tile * _TILE_BYTES + 16 * (lane >> 2), out[first : first + 4])
            own = (
                x.replace(value=select(missing, math.nan, x.value)) for x in lses[2 * group :][:2]
            )
            store_shared(pair + self._lse_offset, _words(*own), lane < _PAIRS)

    @cute.jit
    def run(self, level: Level) -> None:
        partials = Partials(self.team_warps, Int32(self.config.warp_bytes))
        while partials.count > 0:
            is_final = level.count == 1
            parent, lead, siblings = self.group_of(level)
            counter = self.counter(level, lead)
            counts = (siblings > 1) & (self.member == 0) & (self.lane == 0)
            seen = arrivals.peek(counter, counts)
            self.sync_team()
            self.merge(partials, is_final, self.slot(level, level.index))
            partials = partials.replace(count=Int32(0))
            if ~is_final:
                self.sync_team()
                is_last = arrivals.arrive(counter, seen, siblings, counts)
                if self.any_in_team(is_last | (siblings == 1)):
                    partials = self.fetch(level, lead, siblings)
            level = parent

    def group_of(self, level: Level) -> tuple[Level, Value, Value]:
        """The level above, and the first and the number of the results merged with this team's."""
        radix = self.params.radix
        index = radix.divide(level.index)[0]
        count = radix.divide(level.count + (radix.value - 1))[0]
        parent = level.replace(index=index, count=count, step=level.step * radix.value)
        return parent, index * radix.value, minimum(level.count - index * radix.value, radix.value)

    def counter(self, level: Level, lead: Value) -> Value:
        """A group's, in the slot of its second: that is the second of no other, at any level."""
        return self.slot(level, lead + 1) + self.config.partial_bytes

    def prefetch(self, level: Level) -> None:
        """Bring the first counter from DRAM while the keys are on their way."""
        _, lead, siblings = self.group_of(level)
        asm("prefetch.global.L2 [$0];", self.counter(level, lead), when=siblings > 1)

    def slot(self, level: Level, index: Value) -> Value:
        slot = slot_of(level.first_worker, index * level.step)
        slot = slot * self.params.kv_heads.value + self.kv_head
        slot = slot * self.params.row_tiles.value + self.row_tile
        return self.params.workspace + Int64(slot) * slot_bytes(self.config)

    @cute.jit
    def fetch(self, level: Level, lead: Value, count: Value) -> Partials:
        """Copy the partial results into shared memory, all in one trip to L2."""
        size = self.pairs * self.config.pair_bytes
        for i in cutlass.range(self.member, count, self.team_warps, unroll=1):
            source, target = self.slot(level, lead + i), self.team_memory + i * size
            for first in cutlass.range(0, size, 64 * WARP_SIZE, unroll=1):
                _copy(target, source, first + 16 * self.lane, size)
        asm("cp.async.wait_all;")
        return Partials(count, size)

    @cute.jit
    def merge(self, partials: Partials, is_final: Value, slot: Value) -> None:
        """The team's warps share out the groups of rows, and then a group's channels."""
        config = self.config
        parts = maximum(divide(self.team_warps, config.row_groups)[0], 1)
        group, part = self.member >> (cute.arch.popc(parts - 1)), self.member & (parts - 1)
        lane = self.lane
        step = config.merged_tiles
        while group * _PAIRS < self.pairs:
            pair = group * _PAIRS + (lane & 3)
            is_live = pair < self.pairs
            # Lanes without rows repeat the first pair, and store nothing.
            start = self.team_memory + select(is_live, pair, 0) * config.pair_bytes
            sinks = self.read_sinks(pair, is_final)
            factors, lses = self.weigh(partials, start + self._lse_offset)
            target = slot + Int64(pair * config.pair_bytes + 16 * (lane >> 2))
            if is_final:
                factors = self.finish_rows(pair, factors, lses, sinks, writes=part == 0)
            else:  # a whole sector, or L2 would fetch the rest from DRAM
                fills = is_live & (part == 0) & (16 * (lane >> 2) < SECTOR)
                store_global(target + self._lse_offset, _words(*lses), fills)
            for tile in cutlass.range(part * step, config.v_dim // M, parts * step, unroll=1):
                values = self.weighted_sum(partials, start + tile * _TILE_BYTES + 16 * (lane >> 2))
                values = _scaled(values, factors)
                if is_final:
                    for i in cutlass.range_constexpr(step):
                        self.store(pair, tile + i, values[4 * i : 4 * i + 4], factors)
                else:
                    at = target + Int64(tile * _TILE_BYTES)
                    for i in cutlass.range_constexpr(step):
                        store_global(at + i * _TILE_BYTES, values[4 * i : 4 * i + 4], is_live)
            group += self.team_warps

    @cute.jit
    def weigh(self, partials: Partials, start: Value) -> tuple[Registers, tuple[Lse, ...]]:
        """Fill the table of weights. Returns the two rows' `1 / sum of weights`, and LSEs."""
        own = self.lane >> 2
        highest = (Float32(-math.inf),) * 2
        for first in cutlass.range(0, partials.count, _SHARERS, unroll=1):
            lses = _read_lses(partials, start, first + own)
            highest = (
                cute.arch.fmax(highest[0], lses[0].value),
                cute.arch.fmax(highest[1], lses[1].value),
            )
        highest = tuple([transposed.across_lanes(x, cute.arch.fmax) for x in highest])
        cute.arch.sync_warp()  # every lane has read the last group's weights
        sums = (Float32(0.0),) * 2
        for first in cutlass.range(0, partials.count, _SHARERS, unroll=1):
            weights = tuple(map(_weight, _read_lses(partials, start, first + own), highest))
            store_shared(self._weights(first + own), weights)
            sums = tuple(map(operator.add, sums, weights))
        sums = tuple([transposed.across_lanes(x, operator.add) for x in sums])
        cute.arch.sync_warp()
        return self._totals(highest, sums)

    def _totals(self, highest: Registers, sums: Registers) -> tuple[Registers, tuple[Lse, ...]]:
        if self.config.replaces_softmax:  # every LSE is 0 or -inf, and the results are summed
            sums = tuple(select(x > 0.0, 1.0, x) for x in sums)
        inverses = tuple(select(x == 0.0, 0.0, cute.arch.rcp_approx(x)) for x in sums)
        return inverses, tuple(map(Lse.of, highest, map(log2, sums)))

    @cute.jit
    def weighted_sum(self, partials: Partials, start: Value) -> Registers:
        tiles = self.config.merged_tiles
        total = (Float32(0.0),) * (4 * tiles)
        for i in cutlass.range(partials.count, unroll=2):
            weights = load_shared(self._weights(i), [Float32] * 2)
            values = _read_tiles(start + i * partials.stride, tiles)
            total = tuple(map(cute.math.fma, values, weights * (2 * tiles), total))
        return total

    def _weights(self, partial: Value) -> Value:
        """The address of the weights of the thread's two rows in a partial result."""
        return self.weights + 8 * (self.lane & 3) + partial * (4 * GROUP_ROWS)

    @property
    def _lse_offset(self) -> int:
        return self.config.pair_bytes - SECTOR


def _copy(target: Value, source: Value, first: Value, size: Value) -> None:
    """A lane's part of 2 KiB."""
    for skipped in range(0, 64 * WARP_SIZE, 16 * WARP_SIZE):
        text = f"cp.async.cg.shared.global [$0 + {skipped}], [$1 + {skipped}], 16;"
        asm(text, target + first, source + Int64(first), when=first + skipped < size)


def _words(even: Lse, odd: Lse) -> list[Value]:
    return [Float32(x) for x in (even.value, even.residual, odd.value, odd.residual)]


def _read_tiles(start: Value, count: int) -> list[Value]:
    return [x for i in range(count) for x in load_shared(start + i * _TILE_BYTES, [Float32] * 4)]


def _read_lses(partials: Partials, start: Value, index: Value) -> tuple[Lse, ...]:
    exists = index < partials.count
    words = load_shared(start + index * partials.stride, [Float32] * 4, exists)
    return tuple(Lse(select(exists, words[i], -math.inf), words[i + 1]) for i in (0, 2))


def _weight(lse: Lse, highest: Value) -> Value:
    return lse.exp_minus(select(highest == -math.inf, 0.0, highest))


def _scaled(values: Registers, factors: Registers) -> Registers:
    """A factor of zero also clears NaN."""
    return tuple(select(f == 0.0, 0.0, x * f) for x, f in zip(values, cycle(factors)))
