"""Tiles, roles, pipes and tensor memory of the Blackwell kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from cute_core.roles import WARP_GROUP, Columns, Pipe, Role, Team
from cute_core.tma import CHUNK, tile_bytes
from cute_schedulers import Scheduler

from ..params import tile_record_bytes
from ..spec import PrefillSpec

ROWS = KEYS = 128
#: The output product starts on the weights of this many keys, while the softmax finishes the rest.
EARLY_KEYS = 96
#: Slabs -> registers of a (softmax, correction, other) thread.
_REGISTERS = {1: (240, 160, 96), 2: (200, 64, 48)}
_STAGING_STAGES = 2
# So many that none needs freeing: the scores behind a factor follow an output product that waited
# for the correction warps to finish the item four before.
_FACTOR_STAGES = 4
_TILE_BYTES = 224 << 10  # the rest of shared memory is for small things


@dataclass(frozen=True)
class PrefillSm100(PrefillSpec):
    stores_by_tma: ClassVar[bool] = True
    proven: ClassVar[bool] = False

    @classmethod
    def choose(
        cls, dtype: str, qk_dim: int, v_dim: int, ragged: bool, masked: bool
    ) -> "PrefillSm100":
        # A pair halves each CTA's keys and values, which wide heads need in order to fit. It also
        # doubles the tile, which wastes work on a mask's edge and on short requests.
        widest = max(qk_dim, v_dim)
        ctas = 2 if widest > 128 or (widest == 128 and not (ragged or masked)) else 1
        slabs = 2 if v_dim <= 128 and qk_dim <= 192 else 1
        room = _TILE_BYTES - _STAGING_STAGES * tile_bytes(ROWS, CHUNK)
        slab_bytes = tile_bytes(ROWS, qk_dim)
        block_bytes = tile_bytes(KEYS // ctas, qk_dim) + tile_bytes(KEYS, v_dim // ctas)
        kv_stages = min((room - slabs * slab_bytes) // block_bytes, 3)
        q_stages = min((room - kv_stages * block_bytes) // slab_bytes, 2 * slabs)
        return cls(
            "sm_100a", dtype, qk_dim, v_dim, ragged, ROWS, KEYS, q_stages, kv_stages, slabs, ctas
        )

    @cached_property
    def team(self) -> Team:
        many, some, few = _REGISTERS[self.slabs]
        first = WARP_GROUP * self.slabs
        singles = enumerate(("mma", "keys", "values", "epilogue"), first + WARP_GROUP)
        roles = (
            Role("softmax", range(first), many, groups=self.slabs),
            Role("correction", range(first, first + WARP_GROUP), some),
            *(Role(name, range(warp, warp + 1), few) for warp, name in singles),
        )
        followers = tuple(role.name for role in roles if role.name != "keys")
        k_bytes = tile_bytes(KEYS // self.ctas, self.qk_dim)
        v_bytes = tile_bytes(KEYS, self.v_dim // self.ctas)
        mma, correction = ("mma",), ("correction",)
        signal: dict[str, Any] = {"stage_bytes": 0, "alternating": True, "paired": True}
        # `cp.async` can signal only its own CTA, so a pair's second passes the news on.
        loaded: dict[str, Any] = {
            "paired": not self.gathers,
            "relayed": self.gathers,
            "lanes_write": self.gathers,
        }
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
            Pipe("q", "values", mma, self.q_stages, tile_bytes(ROWS, self.qk_dim), paired=True),
            Pipe("k", "keys", mma, self.kv_stages, k_bytes, **loaded),
            Pipe("v", "values", mma, self.kv_stages, v_bytes, **loaded),
            Pipe("scores", "mma", ("softmax",), 2, **signal),
            Pipe("early_weights", "softmax", mma, 2, **signal),
            Pipe("late_weights", "softmax", mma, 2, **signal),
            Pipe("output", "mma", correction, self.slabs, **signal),
            Pipe("factors", "softmax", correction, _FACTOR_STAGES, 4 * ROWS, 16, alternating=True),
            Pipe("staging", "correction", ("epilogue",), _STAGING_STAGES, tile_bytes(ROWS, CHUNK)),
            Pipe("finished", "correction", mma, 1, 0, broadcast=True),
        )
        tmem = Columns("scores", KEYS, buffers=2), Columns("output", self.v_dim, self.slabs)
        spare = Scheduler.SCRATCH_BYTES + 4  # and the address of the tensor memory
        return Team(self.arch, roles, pipes, tmem, self.ctas, leaders=mma, spare_bytes=spare)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)
