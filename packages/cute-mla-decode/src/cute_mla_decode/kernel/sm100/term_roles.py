"""The roles that differ in a kernel that works `in_terms`: 16 rows over plain e4m3 keys.

The keys are never converted. Q and P are rounded to fp16, as on Hopper, and their `terms` fill the
64 rows of FP8 MMAs that would otherwise be mostly padding.
"""

from functools import reduce

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.device.tma import CHUNK, ROW_BYTES
from cute_core.device.upconvert import fp16_scale
from cute_core.fast_math import divide, warp_max
from cute_core.ptx import (
    Value,
    load_global,
    load_shared,
    pack_all,
    store_shared,
    unpack,
)

from ...params import Tile
from ..addresses import query_address
from ..rows import RowOutput
from . import terms
from .config import CHUNK_BYTES, KEYS, ROWS, TERMS
from .epilogue import COLUMNS_AT_ONCE
from .load import Loader
from .qk import Qk
from .quantised_keys import part_descales
from .softmax import SoftmaxWarps

_LANE_CHANNELS = CHUNK // TERMS  # of each 64 in a row of Q, which a quad loads
_LANE_KEYS = KEYS // 2 // TERMS


def _quad() -> Value:
    """Its number among two warps, which is its row."""
    return (cute.arch.thread_idx()[0] & (ROWS - 1)) >> 2


def _load_channels(row_start: Value, channel: Value) -> tuple[Value, ...]:
    """The lane's words of a row's 64 channels from `channel` on."""
    own = row_start + Int64(2 * _LANE_CHANNELS * terms.place_in_quad()) + 2 * channel
    halves = (load_global(own + 16 * i, [Int32(0)] * 4, row_start != 0) for i in (0, 1))
    return sum(halves, ())


class TermLoader(Loader):
    def _load_queries(self, tile: Tile, tile_idx: Value) -> None:
        """A row that fp16 cannot hold is scaled by a power of two, which `q_scales` undoes.

        The row is read for its size and then again, from L1, as keeping it would spill.
        """
        config, row = self.config, _quad()
        starts = [query_address(self.params, rows, tile, row) for rows in self.params.q_parts]
        channels = range(config.latent), range(config.latent, config.cache_format.key)
        parts = list(zip(starts, channels, part_descales(self.params), strict=False))
        sizes = (self._size(start, len(own)) * cute.math.abs(x) for start, own, x in parts)
        scale, inverse = fp16_scale(warp_max(reduce(cute.arch.fmax, sizes), TERMS))
        self.q.acquire(tile_idx)
        for start, own, descale in parts:
            self._write_part(start, own, descale * scale)
        self.q.publish(tile_idx)  # as after `cp.async`, the QK warp has the proxy fence
        self.q_scales.acquire(tile_idx)
        store_shared(
            self.q_scales.buffer(tile_idx) + 4 * row, [inverse], terms.place_in_quad() == 0
        )
        self.q_scales.publish(tile_idx)

    def _size(self, start: Value, channels: int) -> Value:
        """The largest among the lane's channels of a part."""
        words = (x for channel in range(0, channels, CHUNK) for x in _load_channels(start, channel))
        values = (x for word in words for x in unpack(word, self.config.dtype))
        return reduce(cute.arch.fmax, map(cute.math.abs, values))

    @cute.jit
    def _write_part(self, start: Value, channels: cutlass.Constexpr[range], factor: Value) -> None:
        for channel in cutlass.range(0, len(channels), CHUNK, unroll=1):
            self._write(_load_channels(start, channel), channels.start + channel, factor)

    def _write(self, words: tuple[Value, ...], channel: Value, factor: Value) -> None:
        values = [x * factor for word in words for x in unpack(word, self.config.dtype)]
        chunk, column = divide(channel + _LANE_CHANNELS * terms.place_in_quad(), ROW_BYTES)
        target = self.q.buffer(0) + chunk * CHUNK_BYTES
        terms.store(target, _quad(), column, terms.split(pack_all(values, "float16")))


class TermQk(Qk):
    def wait_for_q(self, tile_idx: Value, step: Value, relays: bool) -> None:
        """All of Q moves to tensor memory, so the next tile's is prepared during this one."""
        self.scores.acquire(step)  # so that no MMA reads the last tile's Q any more
        fence_after_sync()
        self.wait_loaded(self.q, tile_idx, gathered=True)
        cores = self.cores()
        cores.copy_to_tmem(self.column("queries"), self.q.buffer(0), self.config.held_bytes // 2)
        cores.commit(self.q.free(tile_idx))

    def free_q(self, tile_idx: Value) -> None:
        """It was freed after the copy."""


class TermSoftmax(SoftmaxWarps):
    """A row has a quad in each fold. With its terms summed, a lane has 8 of every 32 columns."""

    score_weight: Value = None  # of the lane's term of Q, in the present tile

    def row(self) -> Value:
        return _quad()

    def for_tile(self, tile_idx: Value) -> "TermSoftmax":
        self.q_scales.wait(tile_idx)
        (inverse,) = load_shared(self.q_scales.buffer(tile_idx) + 4 * self.row(), [Float32])
        self.q_scales.done(tile_idx)
        return self.replace(score_weight=inverse * terms.weight())

    def score_tile(self, values: tuple[Value, ...]) -> ScoreTile:
        scores = tuple(terms.summed(values, self.score_weight))
        return ScoreTile((scores,), self._first_key(), lanes_per_row=TERMS)

    def _first_key(self) -> Value:
        return (TERMS * self.fold() + terms.place_in_quad()) * _LANE_KEYS

    def write_p(self, words: list[Value]) -> None:
        terms.store(self.p.buffer(0), self.row(), self._first_key(), terms.split(words))
        cute.arch.fence_proxy("async.shared", space="cta")

    def leads(self) -> Value:
        return (self.fold() == 0) & (terms.place_in_quad() == 0)

    def from_leader(self, value: Value, turn: Value) -> Value:
        first = cute.arch.lane_idx() & -TERMS
        return super().from_leader(cute.arch.shuffle_sync(value, first), turn)

    def normaliser(self, inverse: Value) -> Value:
        """Q takes the descales in place of the keys, and O the first in place of the values."""
        return inverse * part_descales(self.params)[0]

    def load_output(self, column: Value, factor: Value) -> tuple[list[Value], Value]:
        values = tmem.load(tmem.own_lanes(self.column("output")) + column, COLUMNS_AT_ONCE)
        sums = terms.summed(values, terms.weight())
        first = self.channel(column) + len(sums) * terms.place_in_quad()
        return [x * factor for x in sums], first

    def targets(self, row_output: RowOutput) -> list[Value]:
        return [row_output.address]

    write = SoftmaxWarps.write_directly
