"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cute_core.attention.variants.program import parse
from cute_core.device.tma import ROW_BYTES, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP, Pipe, Role, WarpLayout, flag_pipe
from cute_core.fast_math import WARP_SIZE
from cute_core.runtime.checks import expect
from cute_core.runtime.tensors import E5M2

from ...config import ForwardConfig, Kind
from ...params import tile_record_bytes

GROUP_ROWS = 64
#: Up to here, the accumulator loses less than the rounding of fp16; see `cute_core.attention.sm90.segments`.
_SEGMENT_BLOCKS = 512
#: At worst, the accumulator then loses 2.5%; see `cute_core.attention.sm90.promotion`.
_PROMOTION_KEYS = 1152
#: Compute groups -> registers of (a loading thread, a computing thread).
_REGISTERS = {2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class ForwardSm90(ForwardConfig):
    value_parts: int = 1  # groups that have the same rows, and a part of the values each
    promotion_blocks: int = 0  # so often, an FP8 output moves to its `Promotion`

    @classmethod
    def choose(cls, kind: Kind, masked: bool) -> "ForwardSm90":
        """The largest tiles whose scores, weights and output fit the registers."""
        wanted = "be float8_e4m3fn, not e5m2, on Hopper"
        expect(kind.dtype != E5M2, "an FP8 q", wanted, kind.dtype, NotImplementedError)
        widest = max(kind.qk_dim, kind.v_dim)
        config = cls("sm_90a", *kind[:-1], 128, 128, 2, 2, segment_blocks=_SEGMENT_BLOCKS)
        if config.fp8:
            keys = 96 if kind.v_dim > 128 else 160 if widest > 128 else 224
            if kind.large_tile_m and widest <= 128:
                config, keys = (
                    replace(config, tile_m=192, kv_stages=3),
                    96 if kind.v_dim > 64 else 128,
                )
            q_stages = 2 if widest <= 128 else 1
            return replace(
                config, tile_n=keys, q_stages=q_stages, promotion_blocks=_PROMOTION_KEYS // keys
            )
        if widest > 256:
            return replace(config, tile_m=GROUP_ROWS, tile_n=32, q_stages=1, value_parts=2)
        if kind.large_tile_m and widest == 128:
            return replace(config, tile_m=192, tile_n=80, kv_stages=3)
        return replace(
            config,
            tile_m=192 if widest <= 96 else 128,
            tile_n=80 if widest > 192 else 96 if widest == 96 or kind.v_dim > 128 else 128,
            q_stages=2 if kind.qk_dim <= 128 else 1,
            kv_stages=3 if widest == 64 else 2,
        )

    @property
    def groups(self) -> int:
        return self.tile_m // GROUP_ROWS * self.value_parts

    @property
    def own_channels(self) -> int:
        """Of the output, in each group."""
        return self.v_dim // self.value_parts

    @property
    def converted(self) -> tuple[str, ...]:
        return ("v",) if self.fp8 else super().converted

    @property
    def schedules_apart(self) -> bool:
        """A piece takes microseconds to find, in which a decode step's loads must go on."""
        return self.serves and not self.converted

    @property
    def reads_ahead(self) -> bool:
        """Whether the warps that transpose values need to, and get the registers for it."""
        return self.fp8 and self.v_dim > 128

    @property
    def ping_pongs(self) -> bool:
        """That only helps while a group's softmax takes less time than its products."""
        return not (self.fp8 or parse(self.variant).changes_scores)

    @cached_property
    def warp_layout(self) -> WarpLayout:
        few, many = _REGISTERS[self.groups]
        if self.reads_ahead:
            few, many = few + 16, many - 8
        names = ["keys", "values", "queries", "idle"]
        if self.schedules_apart:
            names = ["schedule", "idle", "keys", "values"]
        loaders = [Role(name, range(i, i + 1), few) for i, name in enumerate(names)]
        if self.converted:
            loaders[2:] = [Role("convert", range(2, WARP_GROUP), few)]
        roles = *loaders, Role("compute", range(WARP_GROUP, WARP_GROUP * (1 + self.groups)), many)
        compute, followers = ("compute",), tuple(x.name for x in roles[1:] if x.name != "idle")
        q_bytes, k_bytes = (
            tile_bytes(rows, self.channels(self.qk_dim)) for rows in (self.tile_m, self.tile_n)
        )
        # A chunk of FP8 values needs the room of its transpose.
        v_rows = -(-self.tile_n // ROW_BYTES) * ROW_BYTES if self.fp8 else self.tile_n
        v_bytes = tile_bytes(v_rows, self.channels(self.v_dim))
        k = Pipe("k", "keys", compute, self.kv_stages, k_bytes, lanes_write=self.gathers)
        q_loader = "queries" if "queries" in followers else "values"
        tiles = Pipe("tiles", names[0], followers, 4, tile_record_bytes(self), 16, lanes_read=True)
        pipes = (
            tiles,
            flag_pipe("missing", "values", "compute", tiles),
            Pipe("q", q_loader, compute, self.q_stages, q_bytes),
            *self.cache_pipes(k),
            *self.cache_pipes(k._replace(name="v", producer="values", stage_bytes=v_bytes)),
            *[Pipe("wanted", "keys", ("schedule",), 4, 0)] * self.schedules_apart,
        )
        threads = self.groups * WARP_GROUP * WARP_SIZE
        carry = threads * (self.v_dim + 8) if self.promotion_blocks else 0
        return WarpLayout(self.arch, roles, pipes, spare_bytes=carry)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)
