"""The end of a query row: its sink, its variant, its LSE and its output."""

import math

import cutlass
from cutlass import Int32, Int64, cute

from cute_core.attention.lse import Lse, merge_factors
from cute_core.attention.sequences import entry
from cute_core.attention.variants import emit
from cute_core.device.sm90 import transposed
from cute_core.device.warp_mma import M
from cute_core.fast_math import WARP_SIZE, divide, maximum, select, warp_max
from cute_core.ptx import Value, pack_all, store_global

from ..config import DecodeConfig
from ..params import Params, Tile
from .mma import Registers
from .worker import Worker


class Epilogue(Worker):
    """A thread has the two rows of a `pair`."""

    tile: Tile
    v_descale: float | None

    def read_sinks(self, pair: Value, when: Value) -> Registers:
        rows = (self.token_and_head(2 * pair + i) for i in (0, 1))
        return tuple(self.params.sink.read(head, when, -math.inf) for _, head in rows)

    def finish_rows(
        self,
        pair: Value,
        inverses: Registers,
        lses: tuple[Lse, ...],
        sinks: Registers,
        writes: Value,
    ) -> Registers:
        """Write the LSEs, if this warp `writes`. Returns the factors of the output."""
        params, tile = self.params, self.tile
        factors = []
        for i, (inverse, lse, sink) in enumerate(zip(inverses, lses, sinks, strict=True)):
            token, head = self.token_and_head(2 * pair + i)
            inverse, lse = _with_sink(params.sink.start != 0, sink, inverse, lse)
            if self.v_descale is not None:
                inverse *= self.v_descale
            place, used = (tile.position + token, head), token < tile.used
            state = emit.statistics(params.variant, tile.place, place, (inverse, lse.value))
            factor, value = (select(lse.value != lse.value, math.nan, x) for x in state)
            leads = writes & (self.lane < 4) & (params.lse.start != 0)
            lse.replace(value=value).where(used, Lse(-math.inf)).store(
                params.lse.address(tile.batch, tile.token + token, head),
                when=leads & (token < tile.capacity),
                has_residual=params.lse_words == 2,
            )
            factors.append(select(used, factor, 0.0))
        return tuple(factors)

    def store(
        self, pair: Value, channel_tile: Value, values: Registers, factors: Registers
    ) -> None:
        """Write 16 channels of the output, which have been multiplied by the `factors`."""
        config, params, tile = self.config, self.params, self.tile
        channel = channel_tile * M + transposed.first_channel(0, config.fp8_cache)
        for i, factor in enumerate(factors):
            token, head = self.token_and_head(2 * pair + i)
            place = tile.position + token, head
            two = transposed.channel_pair(values, i, config.fp8_cache)
            two = emit.output(params.variant, tile.place, place, two, (channel, (0, 1)), factor)
            address = params.out.address(tile.batch, tile.token + token, head) + Int64(2 * channel)
            wanted = (token < tile.capacity) & (channel < params.value_dim)
            store_global(address, pack_all(two, config.out_dtype), wanted)


@cute.jit
def _with_sink(exists: Value, sink: Value, inverse: Value, lse: Lse) -> tuple[Value, Lse]:
    if exists:
        factor, _rest, lse = merge_factors(lse, Lse(sink))
        inverse *= factor
    return inverse, lse


@cute.jit
def clear_margins(config: DecodeConfig, params: Params) -> None:
    """Write zeros for the tokens that lie before the first request or after the last."""
    queries = params.line.queries
    starts = queries.cu_seqlens
    if (entry(starts, 0, True, 0) > 0) | (
        entry(starts, queries.batch, True, queries.tokens) < queries.tokens
    ):
        lane = cute.arch.lane_idx()
        covered = Int32(0)
        for first in cutlass.range(0, queries.batch, WARP_SIZE, unroll=1):
            span = queries.read(first + lane)
            covered = maximum(
                covered, select(first + lane < queries.batch, span.offset + span.capacity, 0)
            )
        covered = warp_max(covered)
        heads = params.kv_heads.value * params.pack.value
        warp = cute.arch.warp_idx() * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
        warps = config.warps * cute.arch.grid_dim()[0]
        for margin in cutlass.range(queries.MARGINS, unroll=1):
            span = queries.read(queries.batch + margin, covered)
            for row in cutlass.range(warp, span.capacity * heads, warps, unroll=1):
                token, head = divide(row, heads)
                _clear_row(config, params, span.offset + token, head)


def _clear_row(config: DecodeConfig, params: Params, token: Value, head: Value) -> None:
    lane = cute.arch.lane_idx()
    for first in range(0, config.v_dim, 8 * WARP_SIZE):
        channel = first + 8 * lane
        address = params.out.address(0, token, head) + Int64(2 * channel)
        store_global(address, [Int32(0)] * 4, channel < params.value_dim)
    writes = (lane == 0) & (params.lse.start != 0)
    Lse(-math.inf).store(params.lse.address(0, token, head), writes, params.lse_words == 2)
