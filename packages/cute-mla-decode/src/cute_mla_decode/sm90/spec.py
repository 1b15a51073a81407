"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cute_core.roles import Pipe, Role, Team
from cute_core.tma import CHUNK, tile_bytes

from ..params import TILE_BYTES
from ..sizes import FP8, KEY, LATENT
from ..spec import MlaSpec

ROWS = KEYS = 64  # of the score product
CHUNK_BYTES = tile_bytes(KEYS, CHUNK)
TOTAL_BYTES = 16  # a `rows.Total`
#: Up to here, the accumulator loses less than the rounding of fp16.
_SEGMENT_BLOCKS = 1024


@dataclass(frozen=True)
class MlaSm90(MlaSpec):
    registers: tuple[int, int, int] = (32, 192, 144)  # of a loading, score and output thread
    stages: int = 3
    own_channels: int = 0  # of the output, that the score group computes itself
    lags: bool = False
    prefetches: bool = False
    all_lanes: bool = True

    @classmethod
    def choose(cls, dtype: str, row_class: int, gathers: bool) -> "MlaSm90":
        rows = min(row_class, ROWS)
        common = "sm_90a", dtype, rows, KEYS, gathers, 3 if rows == ROWS else 1
        if dtype == FP8:
            return cls(*common, registers=(32, 80, 200), stages=4)
        if rows < ROWS:
            return cls(*common)
        # Every warp group loses 26 registers to the assembler. Four groups cannot hold the queries
        # and this output, so there are three, and the output is spread over two of them.
        return cls(*common, 1, _SEGMENT_BLOCKS, (24, 224, 256), own_channels=CHUNK, lags=True)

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
        return 0 if self.fp8 else LATENT

    @cached_property
    def team(self) -> Team:
        few, scores, output = self.registers
        roles = (
            Role("schedule", range(0, 1), few),
            Role("load", range(1, 4), few),
            Role("scores", range(4, 8), scores),
            Role("output", range(8, 12 if self.own_channels else 16), output),
        )
        followers, stage_bytes = ("load", "scores", "output"), tile_bytes(KEYS, self.channels)
        lanes: dict[str, Any] = {"lanes_write": True, "lanes_read": True}
        pipes = (
            Pipe("tiles", "schedule", followers, 4, TILE_BYTES, align=16, lanes_read=True),
            Pipe(
                "keys",
                "load",
                ("scores", "output") if self.own_channels else ("output",),
                self.stages,
                stage_bytes,
                lanes_write=True,
                lanes_read=self.all_lanes,
            ),
            Pipe(
                "weights",
                "scores",
                ("output",),
                self.stages,
                4 * ROWS,
                16,
                lanes_write=self.all_lanes,
            ),
            Pipe("totals", "scores", ("output",), 1, TOTAL_BYTES * ROWS, 16, **lanes),
            Pipe(
                "queries",
                "load",
                ("scores",),
                1,
                tile_bytes(ROWS, self.channels - self.held_channels),
            ),
        )
        return Team(self.arch, roles, pipes)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)
