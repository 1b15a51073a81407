"""Tiles, roles, pipes and tensor memory of the Blackwell kernel; `kernel` draws the map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from cute_core.device.tma import CHUNK, ROW_BYTES, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP, Columns, Pipe, Role, WarpLayout, flag_pipe
from cute_core.runtime.architectures import ARCHITECTURES
from cute_schedulers import Scheduler

from ...config import ForwardConfig, Shape
from ...params import tile_record_bytes

ROWS = 128
#: Warp groups of (softmax, upconversion) -> registers of a (softmax, correction, other) thread.
_REGISTERS = {(1, 0): (240, 160, 96), (2, 0): (200, 64, 48), (1, 1): (208, 128, 88)}
#: With two softmax groups, where the loading warps also split keys or gather them.
_REGISTERS_FOR_BUSY_LOADERS = 192, 64, 64
_STAGING_STAGES = 2
# So many that no stage needs freeing: the QK behind a factor follows a PV that waited for the
# correction warps to finish the item four before.
_FACTOR_STAGES = 4
#: Up to here, an accumulator that truncates loses less than the rounding of fp16.
_SEGMENT_KEYS = 1 << 16
_TILE_BYTES = 224 << 10  # the rest of shared memory is for small things


@dataclass(frozen=True)
class ForwardSm100(ForwardConfig):
    #: A power of two. At each multiple of so many keys, the output moves to its `SegmentSum`.
    segment_keys: int = _SEGMENT_KEYS

    stores_by_tma: ClassVar[bool] = True

    @classmethod
    def choose(cls, shape: Shape, masked: bool, large_tile_m: bool) -> "ForwardSm100":
        """A work tile has at most 256 rows, or with `large_tile_m` 512 where those fit."""
        config = cls(
            **shape._asdict(),
            tile_m=ROWS,
            tile_n=128,
            q_stages=0,  # both are set below
            kv_stages=0,
        )
        if shape.qk_dim > 256:  # the queries leave little of shared memory
            config = replace(config, v_dim=256, tile_n=64 if config.fp8 else 32)
        # A pair halves each CTA's keys and values, which wide heads need in order to fit. It also
        # doubles the tile, which wastes work on a mask's edge and on short requests.
        qk = config.channels(config.qk_dim)
        v = config.channels(config.v_dim)
        is_long = large_tile_m and max(qk, v) == 128 and not (shape.ragged or masked)
        ctas = 2 if (max(qk, v) > 128 or is_long) and not config.fp8 else 1
        # The warps that upconvert need the registers of the second softmax group.
        has_room = config.v_dim <= 128 and qk <= 192 and not config.upconverts
        q_tiles = 2 if has_room and (ctas == 1 or large_tile_m) else 1
        free_bytes = _TILE_BYTES - _STAGING_STAGES * tile_bytes(ROWS, CHUNK)
        keys = config.tile_n
        q_tile_bytes = tile_bytes(ROWS, qk)
        block_bytes = tile_bytes(keys // ctas, qk) + tile_bytes(keys, v // ctas)
        kv_stages = min((free_bytes - q_tiles * q_tile_bytes) // block_bytes, 3)
        q_stages = min((free_bytes - kv_stages * block_bytes) // q_tile_bytes, 2 * q_tiles)
        return replace(config, q_stages=q_stages, kv_stages=kv_stages, q_tiles=q_tiles, ctas=ctas)

    def block_sparse_form(self, block_keys: int, rows: int) -> ForwardConfig:
        config = super().block_sparse_form(block_keys, rows)
        return replace(config, q_tiles=1) if rows <= self.ctas * ROWS else config

    @property
    def v_swizzle(self) -> int:
        """PV takes whole swizzle atoms of V, as CUTLASS's MMAs do. 96 channels are 3 of 64 bytes.

        Threads write only the wider swizzle, and no peer has checked FP8 with the narrower.
        """
        fits_halves = self.v_dim // self.ctas % CHUNK == CHUNK // 2
        return ROW_BYTES // 2 if fits_halves and not (self.fp8_cache or self.gathers) else ROW_BYTES

    @property
    def pv_columns(self) -> int:
        """Other widths are padded. That is nearly free where exp2 or the loads are the limit."""
        step = self.ctas * self.v_swizzle // (1 if self.fp8 else 2)
        return -(-self.v_dim // step) * step

    @property
    def early_keys(self) -> int:
        """PV starts on the P of so many keys, while the softmax finishes the rest."""
        return self.tile_n - min(self.tile_n // 2, 32)

    @property
    def emulated_exp2(self) -> frozenset[int]:
        """The columns of S whose pairs take exp2 from a polynomial on the FMA units.

        At 16 a cycle and dim 128, exp2 would take as long as both MMAs, so 20 of a row's 128 move.
        FP8 halves the MMAs, so there 24 do. None is in the late P, for which the MMAs wait.
        """
        is_slow = ARCHITECTURES[self.arch].exp2_per_cycle <= 16
        return frozenset(range(0, 96 if self.fp8 else 80, 8) if is_slow else ())

    @property
    def skips_hidden(self) -> bool:
        """Whether the first Q tile leaves out a block on the diagonal that only the second sees."""
        return self.q_tiles == 2 and not self.block_sparse

    def ends_segment(self, block: Any) -> Any:
        """Whether the block is a segment's last. Blocks go down, so `block - 1` starts the next."""
        if self.invariant:  # never, as each of its segments is a tile
            return block < 0
        return block & (self.segment_keys // self.tile_n - 1) == 0

    @cached_property
    def warp_layout(self) -> WarpLayout:
        registers = _REGISTERS[self.q_tiles, self.upconverts]
        if self.q_tiles == 2 and (self.split_kv or self.gathers):
            registers = _REGISTERS_FOR_BUSY_LOADERS
        softmax_registers, correction_registers, other_registers = registers
        first = WARP_GROUP * self.q_tiles
        keys = self.tile_n
        singles = enumerate(("mma", "keys", "values", "epilogue"), first + WARP_GROUP)
        converting = range(first + 2 * WARP_GROUP, first + 3 * WARP_GROUP)
        roles = (
            Role("softmax", range(first), softmax_registers, groups=self.q_tiles),
            Role("correction", range(first, first + WARP_GROUP), correction_registers),
            *(Role(name, range(warp, warp + 1), other_registers) for warp, name in singles),
            *[Role("convert", converting, other_registers)] * self.upconverts,
        )
        followers = tuple(role.name for role in roles if role.name != "keys")
        q_bytes = tile_bytes(ROWS, self.channels(self.qk_dim))
        k_bytes = tile_bytes(keys // self.ctas, self.channels(self.qk_dim))
        v_bytes = tile_bytes(keys, self.channels(self.pv_columns) // self.ctas, self.v_swizzle)
        mma = ("mma",)
        correction = ("correction",)
        signal: dict[str, Any] = {"stage_bytes": 0, "alternating": True, "cta_pair": True}
        # `cp.async` can signal only its own CTA, so a pair's second passes the news on.
        loaded: dict[str, Any] = {
            "cta_pair": not self.gathers,
            "relayed": self.gathers,
            "lanes_write": self.gathers,
        }
        tiles = Pipe(
            "tiles",
            "keys",
            followers,
            stages=3,
            stage_bytes=tile_record_bytes(self),
            align=16,
            lanes_read=True,
        )
        pipes = (
            tiles,
            flag_pipe("missing", "values", "softmax", tiles),
            Pipe("q", "values", mma, stages=self.q_stages, stage_bytes=q_bytes, cta_pair=True),
            *self.cache_pipes(
                Pipe("k", "keys", mma, stages=self.kv_stages, stage_bytes=k_bytes, **loaded),
                cta_pair=True,
            ),
            *self.cache_pipes(
                Pipe("v", "values", mma, stages=self.kv_stages, stage_bytes=v_bytes, **loaded),
                cta_pair=True,
            ),
            Pipe("scores", "mma", ("softmax",), stages=2, **signal),
            Pipe("early_p", "softmax", mma, stages=2, **signal),
            Pipe("late_p", "softmax", mma, stages=2, **signal),
            Pipe("output", "mma", correction, stages=self.q_tiles, **signal),
            Pipe(
                "factors",
                "softmax",
                correction,
                stages=_FACTOR_STAGES,
                stage_bytes=4 * ROWS,
                align=16,
                alternating=True,
            ),
            Pipe(
                "staging",
                "correction",
                ("epilogue",),
                stages=_STAGING_STAGES,
                stage_bytes=tile_bytes(ROWS, CHUNK),
            ),
            Pipe("finished", "correction", mma, stages=1, stage_bytes=0, broadcast=True),
        )
        tmem = (
            Columns("scores", keys, buffers=2),
            Columns("output", self.pv_columns, buffers=self.q_tiles),
        )
        spare = Scheduler.SCRATCH_BYTES + 4  # and the address of the tensor memory
        return WarpLayout(
            self.arch, roles, pipes, tmem, cluster=self.ctas, leaders=mma, spare_bytes=spare
        )
