"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cute_core.roles import WARP_GROUP, Pipe, Role, Team
from cute_core.tma import tile_bytes

from ..params import tile_record_bytes
from ..spec import PrefillSpec

GROUP_ROWS = 64
#: Up to here, the accumulator loses less than the rounding of fp16; see `cute_core.sm90.subtotal`.
_SEGMENT_BLOCKS = 512
#: Compute groups -> registers of (a loading thread, a computing thread).
_REGISTERS = {2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class PrefillSm90(PrefillSpec):
    @classmethod
    def choose(
        cls, dtype: str, qk_dim: int, v_dim: int, ragged: bool, masked: bool
    ) -> "PrefillSm90":
        # The largest tiles whose scores, weights and output fit the registers, with two stages of
        # keys and values in shared memory. More than 128 keys gained nothing.
        widest = max(qk_dim, v_dim)
        rows = 192 if widest <= 96 else 128
        keys = 80 if widest > 192 else 96 if widest == 96 or v_dim > 128 else 128
        q_stages = 2 if qk_dim <= 128 else 1
        return cls(
            "sm_90a",
            dtype,
            qk_dim,
            v_dim,
            ragged,
            rows,
            keys,
            q_stages,
            kv_stages=2,
            segment_blocks=_SEGMENT_BLOCKS,
        )

    @property
    def groups(self) -> int:
        return self.slab_rows // GROUP_ROWS

    @cached_property
    def team(self) -> Team:
        few, many = _REGISTERS[self.groups]
        roles = (
            Role("keys", range(0, 1), few),
            Role("values", range(1, 2), few),
            Role("queries", range(2, 3), few),
            Role("idle", range(3, WARP_GROUP), few),
            Role("compute", range(WARP_GROUP, WARP_GROUP * (1 + self.groups)), many),
        )
        compute, followers = ("compute",), ("values", "queries", "compute")
        pipes = (
            Pipe(
                "tiles",
                "keys",
                followers,
                4,
                tile_record_bytes(self.serves),
                align=16,
                lanes_read=True,
            ),
            Pipe("q", "queries", compute, self.q_stages, tile_bytes(self.slab_rows, self.qk_dim)),
            Pipe(
                "k",
                "keys",
                compute,
                self.kv_stages,
                tile_bytes(self.block_keys, self.qk_dim),
                lanes_write=self.gathers,
            ),
            Pipe(
                "v",
                "values",
                compute,
                self.kv_stages,
                tile_bytes(self.block_keys, self.v_dim),
                lanes_write=self.gathers,
            ),
        )
        return Team(self.arch, roles, pipes)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)
