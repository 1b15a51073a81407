"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from cute_core.roles import WARP_GROUP, Role, Team
from cute_core.tma import tile_bytes

from ..scratch import ADDERS
from ..spec import BackwardSpec

GROUPS, GROUP_KEYS = ADDERS, 64
SCORE_STAGES = 2
_TILE_ALIGN = 1024
_REGISTERS = 24, 240  # of a loading thread, and of a computing one


@dataclass(frozen=True)
class BackwardSm90(BackwardSpec):
    @property
    def channel_parts(self) -> int:
        """Groups that have the same keys, and a part of their gradients' channels each."""
        return GROUPS * GROUP_KEYS // self.block_keys

    @property
    def halves_queries(self) -> bool:
        return self.chunks % GROUPS != 0

    @property
    def score_bytes(self) -> int:
        """Of a step's gradients of scores."""
        return tile_bytes(self.block_queries, self.block_keys)

    @property
    def scores_start(self) -> int:
        return -(-self.team.spare // _TILE_ALIGN) * _TILE_ALIGN

    @cached_property
    def team(self) -> Team:
        few, many = _REGISTERS
        roles = (
            Role("queries", range(1), few),
            Role("keys", range(1, 2), few),
            Role("add", range(2, WARP_GROUP), few, groups=ADDERS),
            Role("compute", range(WARP_GROUP, WARP_GROUP * (1 + GROUPS)), many, groups=GROUPS),
        )
        followers = "keys", "add", "compute"
        pipes = self.common_pipes(followers, "compute", "compute", "compute", self.qk_dim)
        padding = -Team(self.arch, roles, pipes).spare % _TILE_ALIGN
        return Team(self.arch, roles, pipes, spare_bytes=padding + SCORE_STAGES * self.score_bytes)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)


def choices(dtype: str, has_variant: bool) -> list[BackwardSpec]:
    """The most queries a step that fit the registers; a variant's slopes need some too."""
    spec = partial(BackwardSm90, "sm_90a", dtype)
    return [
        spec(64, 64, 128, 96 if has_variant else 128, kv_stages=2),
        spec(96, 96, 128, 64 if has_variant else 80),
        spec(128, 128, 128, 64 if has_variant else 80),
        spec(192, 128, 128, 32 if has_variant else 48, sum_stages=3),
        spec(256, 256, 64, 48, sum_stages=2),
    ]
