"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from cute_core.device.tma import tile_bytes
from cute_core.device.warp_layout import WARP_GROUP, Role, WarpLayout

from ...config import BackwardConfig
from ...scratch import DQ_REDUCERS

GROUPS, GROUP_KEYS = DQ_REDUCERS, 64
SCORE_STAGES = 2
_TILE_ALIGN = 1024
_REGISTERS = 24, 240  # of a loading thread, and of a computing one


@dataclass(frozen=True)
class BackwardSm90(BackwardConfig):
    @property
    def channel_parts(self) -> int:
        """Groups that have the same keys, and a part of their gradients' channels each."""
        return GROUPS * GROUP_KEYS // self.tile_n

    @property
    def halves_queries(self) -> bool:
        return self.chunks % GROUPS != 0

    @property
    def score_bytes(self) -> int:
        """Of a step's gradients of scores."""
        return tile_bytes(self.tile_m, self.tile_n)

    @property
    def scores_start(self) -> int:
        return -(-self.warp_layout.spare // _TILE_ALIGN) * _TILE_ALIGN

    @cached_property
    def warp_layout(self) -> WarpLayout:
        few, many = _REGISTERS
        roles = (
            Role("queries", range(1), few),
            Role("keys", range(1, 2), few),
            Role("add", range(2, WARP_GROUP), few, groups=DQ_REDUCERS),
            Role("compute", range(WARP_GROUP, WARP_GROUP * (1 + GROUPS)), many, groups=GROUPS),
        )
        followers = "keys", "add", "compute"
        pipes = self.common_pipes(followers, "compute", "compute", "compute", self.qk_dim)
        padding = -WarpLayout(self.arch, roles, pipes).spare % _TILE_ALIGN
        return WarpLayout(
            self.arch, roles, pipes, spare_bytes=padding + SCORE_STAGES * self.score_bytes
        )

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)


def choices(dtype: str, has_variant: bool) -> list[BackwardConfig]:
    """The most queries a step that fit the registers; a variant's slopes need some too."""
    config = partial(BackwardSm90, "sm_90a", dtype)
    return [
        config(64, 64, 128, 96 if has_variant else 128, kv_stages=2),
        config(96, 96, 128, 64 if has_variant else 80),
        config(128, 128, 128, 64 if has_variant else 80),
        config(192, 128, 128, 32 if has_variant else 48, dq_stages=3),
        config(256, 256, 64, 48, dq_stages=2),
    ]
