"""Tiles, roles, pipes and tensor memory of the Blackwell kernel; `kernel` draws the map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP, Columns, Pipe, Role, WarpLayout, flag_pipe
from cute_schedulers import Scheduler

from ...config import ForwardConfig, Kind
from ...params import tile_record_bytes

ROWS = 128
#: Warp groups of (softmax, conversion) -> registers of a (softmax, correction, other) thread.
_REGISTERS = {(1, 0): (240, 160, 96), (2, 0): (200, 64, 48), (1, 1): (208, 128, 88)}
_STAGING_STAGES = 2
# So many that none needs freeing: the scores behind a factor follow an output product that waited
# for the correction warps to finish the item four before.
_FACTOR_STAGES = 4
#: Up to here, an accumulator that truncates loses less than the rounding of fp16.
_SEGMENT_KEYS = 1 << 16
_TILE_BYTES = 224 << 10  # the rest of shared memory is for small things


@dataclass(frozen=True)
class ForwardSm100(ForwardConfig):
    #: A power of two. At each multiple of so many keys, the output moves to its `SegmentSum`.
    segment_keys: int = _SEGMENT_KEYS

    stores_by_tma: ClassVar[bool] = True
    proven: ClassVar[bool] = False

    @classmethod
    def choose(cls, kind: Kind, masked: bool) -> "ForwardSm100":
        config = cls("sm_100a", *kind[:-1], ROWS, 128, 0, 0)
        if kind.qk_dim > 256:  # the queries fill half of shared memory
            config = replace(config, v_dim=256, tile_n=32)
        # A pair halves each CTA's keys and values, which wide heads need in order to fit. It also
        # doubles the tile, which wastes work on a mask's edge and on short requests.
        qk, v = config.channels(config.qk_dim), config.channels(config.v_dim)
        is_long = max(qk, v) == 128 and not (kind.ragged or masked or config.fp8)
        ctas = 2 if max(qk, v) > 128 or is_long else 1
        # The warps that widen need the registers of the second softmax group.
        q_tiles = 2 if config.v_dim <= 128 and qk <= 192 and not config.upconverts else 1
        capacity, keys = _TILE_BYTES - _STAGING_STAGES * tile_bytes(ROWS, CHUNK), config.tile_n
        q_tile_bytes = tile_bytes(ROWS, qk)
        block_bytes = tile_bytes(keys // ctas, qk) + tile_bytes(keys, v // ctas)
        kv_stages = min((capacity - q_tiles * q_tile_bytes) // block_bytes, 3)
        q_stages = min((capacity - kv_stages * block_bytes) // q_tile_bytes, 2 * q_tiles)
        return replace(config, q_stages=q_stages, kv_stages=kv_stages, q_tiles=q_tiles, ctas=ctas)

    @property
    def early_keys(self) -> int:
        """The output product starts on their weights, while the softmax finishes the rest."""
        return self.tile_n - min(self.tile_n // 2, 32)

    def ends_segment(self, block: Any) -> Any:
        """Blocks go from last to first, so the one before this starts a new accumulator."""
        return block & (self.segment_keys // self.tile_n - 1) == 0

    def has_segment_sum(self, block: Any, last: Any) -> Any:
        """Whether a segment ended before this block, in a tile that started at `last`."""
        return block < last & -(self.segment_keys // self.tile_n)

    @cached_property
    def warp_layout(self) -> WarpLayout:
        many, some, few = _REGISTERS[self.q_tiles, self.upconverts]
        first, keys = WARP_GROUP * self.q_tiles, self.tile_n
        singles = enumerate(("mma", "keys", "values", "epilogue"), first + WARP_GROUP)
        converting = range(first + 2 * WARP_GROUP, first + 3 * WARP_GROUP)
        roles = (
            Role("softmax", range(first), many, groups=self.q_tiles),
            Role("correction", range(first, first + WARP_GROUP), some),
            *(Role(name, range(warp, warp + 1), few) for warp, name in singles),
            *[Role("convert", converting, few)] * self.upconverts,
        )
        followers = tuple(role.name for role in roles if role.name != "keys")
        q_bytes = tile_bytes(ROWS, self.channels(self.qk_dim))
        k_bytes = tile_bytes(keys // self.ctas, self.channels(self.qk_dim))
        v_bytes = tile_bytes(keys, self.channels(self.v_dim) // self.ctas)
        mma, correction = ("mma",), ("correction",)
        signal: dict[str, Any] = {"stage_bytes": 0, "alternating": True, "paired": True}
        # `cp.async` can signal only its own CTA, so a pair's second passes the news on.
        loaded: dict[str, Any] = {
            "paired": not self.gathers,
            "relayed": self.gathers,
            "lanes_write": self.gathers,
        }
        tiles = Pipe("tiles", "keys", followers, 3, tile_record_bytes(self), 16, lanes_read=True)
        pipes = (
            tiles,
            flag_pipe("missing", "values", "softmax", tiles),
            Pipe("q", "values", mma, self.q_stages, q_bytes, paired=True),
            *self.cache_pipes(
                Pipe("k", "keys", mma, self.kv_stages, k_bytes, **loaded), paired=True
            ),
            *self.cache_pipes(
                Pipe("v", "values", mma, self.kv_stages, v_bytes, **loaded), paired=True
            ),
            Pipe("scores", "mma", ("softmax",), 2, **signal),
            Pipe("early_p", "softmax", mma, 2, **signal),
            Pipe("late_p", "softmax", mma, 2, **signal),
            Pipe("output", "mma", correction, self.q_tiles, **signal),
            Pipe("factors", "softmax", correction, _FACTOR_STAGES, 4 * ROWS, 16, alternating=True),
            Pipe("staging", "correction", ("epilogue",), _STAGING_STAGES, tile_bytes(ROWS, CHUNK)),
            Pipe("finished", "correction", mma, 1, 0, broadcast=True),
        )
        tmem = Columns("scores", keys, buffers=2), Columns("output", self.v_dim, self.q_tiles)
        spare = Scheduler.SCRATCH_BYTES + 4  # and the address of the tensor memory
        return WarpLayout(self.arch, roles, pipes, tmem, self.ctas, leaders=mma, spare_bytes=spare)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)
