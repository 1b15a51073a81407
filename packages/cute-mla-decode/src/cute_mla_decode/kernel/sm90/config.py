"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.device.warp_layout import Pipe, Role, WarpLayout, flag_pipe

from ...config import MlaConfig
from ...params import TILE_BYTES
from ...sizes import FP8, GROUP, KEY, LATENT

ROWS = KEYS = 64  # of the score product
CHUNK_BYTES = tile_bytes(KEYS, CHUNK)
TOTAL_BYTES = 16  # a `rows.Total`
EXCHANGE_BYTES = 3 * 4 * 32 * 4  # peaks, sums and references, of four warps and 32 rows
#: Up to here, the accumulator loses less than the rounding of fp16.
_SEGMENT_BLOCKS = 1024


@dataclass(frozen=True)
class MlaSm90(MlaConfig):
    registers: tuple[int, int, int] = (56, 104, 176)  # of a loading, score and output thread
    stages: int = 2  # more only lengthen DRAM's queues, unless the products hold two
    own_channels: int = 0  # of the output, that the score group computes itself
    l2_prefetch_keys: int = 48  # keys that a CTA prefetches
    loaders: int = 3  # warps; one less than whole groups

    @classmethod
    def choose(cls, dtype: str, row_class: int, gathers: bool) -> "MlaSm90":
        rows = min(row_class, ROWS)
        few = cls("sm_90a", dtype, rows, KEYS, gathers, overhead=1)
        many = replace(few, overhead=3, stages=3, l2_prefetch_keys=2 * KEYS)
        if dtype == FP8:
            return (
                replace(many, registers=(24, 72, 208))
                if rows == ROWS
                else replace(many, overhead=1)
            )
        if rows < ROWS:
            return replace(few, gathers=True)  # with so little else to do, that beats TMA
        # The assembler keeps 26 registers of every thread from the products. Four warp groups could
        # not hold the queries and this output, so there are three, and two share the output.
        many = replace(many, registers=(24, 256, 224), own_channels=2 * CHUNK)
        return replace(many, segment_blocks=_SEGMENT_BLOCKS)

    def sparse_form(self, packed: bool) -> MlaConfig:
        if packed and self.swaps_qk:  # there are registers for more warps to dequantise
            registers = (48, 96, 120) if self.tile_m == 16 else (32, 96, 144)
            return replace(self, sparse=True, packed=True, loaders=11, registers=registers)
        return super().sparse_form(packed)

    @property
    def swaps_qk(self) -> bool:
        """Whether the scores are transposed, as the output is without `own_channels`."""
        return self.tile_m < ROWS and not self.fp8

    @property
    def output_dequantises(self) -> bool:
        """Three loading warps could not keep up, and the output group is mostly idle."""
        return self.packed and not self.swaps_qk

    @property
    def dequantised_groups(self) -> tuple[range, ...]:
        """Of a record's channels: those for the loading warps, then any for the output group."""
        groups = range(LATENT // GROUP)
        return (groups[:1], groups[1:]) if self.output_dequantises else (groups,)

    @property
    def channels(self) -> int:
        """Of a key, in units of 16 bits."""
        return KEY * self.element_bytes // 2

    @property
    def latent_bytes(self) -> int:
        """Of a stage; the rotary chunk follows."""
        return tile_bytes(KEYS, LATENT * self.element_bytes // 2)

    @property
    def held_channels(self) -> int:
        """Of the queries, in registers. That makes room for a third stage of 16-bit keys."""
        return LATENT if self.own_channels else 0

    @cached_property
    def warp_layout(self) -> WarpLayout:
        few, scores, output = self.registers
        first, output_warps = 1 + self.loaders, 4 if self.own_channels else 8
        roles = (
            Role("schedule", range(0, 1), few),
            Role("load", range(1, first), few),
            Role("scores", range(first, first + 4), scores),
            Role("output", range(first + 4, first + 4 + output_warps), output),
        )
        followers, stage_bytes = ("load", "scores", "output"), tile_bytes(KEYS, self.channels)
        lanes: dict[str, Any] = {"lanes_write": True, "lanes_read": True}
        output_groups = ("scores", "output") if self.own_channels else ("output",)
        queries = 1, tile_bytes(ROWS, self.channels - self.held_channels)
        if self.swaps_qk:
            queries = 2, tile_bytes(self.tile_m, self.channels)
        ahead = 2 if self.output_dequantises else 3 if self.sparse else 4  # as memory allows
        tiles = Pipe("tiles", "schedule", followers, ahead, TILE_BYTES, align=16, lanes_read=True)
        pipes = (
            tiles,
            flag_pipe("missing", "schedule", "scores", tiles),
            Pipe("keys", "load", output_groups, self.stages, stage_bytes, **lanes),
            Pipe("weights", "scores", ("output",), self.stages, 4 * ROWS, 16, **lanes),
            Pipe("totals", "scores", ("output",), 1, TOTAL_BYTES * ROWS, 16, **lanes),
            Pipe("queries", "load", ("scores",), *queries, **lanes),
            *[
                Pipe("landed", "load", ("output",), self.stages, 0, **lanes),
                Pipe("dequantised", "output", ("scores",), self.stages, 0, **lanes),
            ]
            * self.output_dequantises,
            *self.topk_slots(("load", "scores"), 4 if self.swaps_qk else 3),
        )
        return WarpLayout(self.arch, roles, pipes, spare_bytes=EXCHANGE_BYTES * self.swaps_qk)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)
