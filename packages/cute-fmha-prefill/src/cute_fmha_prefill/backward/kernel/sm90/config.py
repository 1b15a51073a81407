"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property, partial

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
        """How many warp groups have the same keys, and a part of dK's and dV's channels each."""
        return GROUPS * GROUP_KEYS // self.tile_n

    @property
    def halves_queries(self) -> bool:
        return self.chunks % GROUPS != 0

    @property
    def score_bytes(self) -> int:
        """The bytes of a step's dS."""
        return tile_bytes(self.tile_m, self.tile_n)

    @property
    def scores_start(self) -> int:
        return -(-self.warp_layout.spare // _TILE_ALIGN) * _TILE_ALIGN

    @cached_property
    def warp_layout(self) -> WarpLayout:
        load_registers, compute_registers = _REGISTERS
        roles = (
            Role("queries", range(1), load_registers),
            Role("keys", range(1, 2), load_registers),
            Role("reduce", range(2, WARP_GROUP), load_registers, groups=DQ_REDUCERS),
            Role(
                "compute",
                range(WARP_GROUP, WARP_GROUP * (1 + GROUPS)),
                compute_registers,
                groups=GROUPS,
            ),
        )
        followers = "keys", "reduce", "compute"
        pipes = self.common_pipes(followers, "compute", "compute", "compute", self.qk_dim)
        padding = -WarpLayout(self.arch, roles, pipes).spare % _TILE_ALIGN
        return WarpLayout(
            self.arch, roles, pipes, spare_bytes=padding + SCORE_STAGES * self.score_bytes
        )


def choices(arch: str, dtype: str, has_variant: bool) -> list[BackwardConfig]:
    """The largest `tile_m` that fits the registers; a variant's derivatives need some too."""
    config = partial(BackwardSm90, arch, dtype)
    return [
        config(qk_dim=64, v_dim=64, tile_n=128, tile_m=96 if has_variant else 128, kv_stages=2),
        config(qk_dim=96, v_dim=96, tile_n=128, tile_m=64 if has_variant else 80),
        config(qk_dim=128, v_dim=128, tile_n=128, tile_m=64 if has_variant else 80),
        config(qk_dim=192, v_dim=128, tile_n=128, tile_m=32 if has_variant else 48, dq_stages=3),
        config(qk_dim=256, v_dim=256, tile_n=64, tile_m=48, dq_stages=2),
    ]
