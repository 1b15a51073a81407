"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cute_core.attention.variants.program import parse
from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP, Pipe, Role, WarpLayout, flag_pipe

from ...cache_formats import CacheFormat
from ...config import MlaConfig
from ...params import TILE_BYTES
from ...sizes import FP8

ROWS = KEYS = 64  # M and N of the QK MMA
CHUNK_BYTES = tile_bytes(KEYS, CHUNK)
ROW_OUTPUT_BYTES = 16  # a `rows.RowOutput`
#: Up to here, the accumulator loses less than the rounding of fp16.
_SEGMENT_BLOCKS = 1024
_WIDEST_LATENT = 512
_FEWEST_REGISTERS = 24  # that a role can have


@dataclass(frozen=True)
class MlaSm90(MlaConfig):
    registers: tuple[int, int, int] = (56, 104, 176)  # of a loading, QK and PV thread
    stages: int = 2  # more only lengthen DRAM's queues, unless the MMAs hold two
    own_channels: int = 0  # output channels that the QK group computes itself
    l2_prefetch_keys: int = 48  # keys that a CTA prefetches
    grouped_prefetch_keys: int = 0  # if not 0, the fewer that one in a CTA group does
    loaders: int = 3  # warps; one less than whole groups
    upconverts: bool = False  # e4m3 keys become fp16 in registers; see `upconvert`
    recomputes_scores: bool = False  # for the largest of them; see `exact_scores`

    @classmethod
    def choose(
        cls, arch: str, dtype: str, row_class: int, gathers: bool, cache_format: CacheFormat
    ) -> "MlaSm90":
        if cache_format.is_plain_fp8:
            return cls._upconverting(arch, dtype, row_class, gathers, cache_format)
        return cls._for_format(arch, dtype, row_class, gathers, cache_format)

    @classmethod
    def _upconverting(
        cls, arch: str, dtype: str, row_class: int, gathers: bool, cache_format: CacheFormat
    ) -> "MlaSm90":
        config = cls._for_rows(arch, FP8, row_class, gathers)  # its stages are the same
        config = replace(config, dtype=dtype, cache_format=cache_format, upconverts=True)
        if config.latent < _WIDEST_LATENT:
            config = replace(config, stages=config.stages + 2)
        if config.tile_m < ROWS:
            return replace(config, registers=(56, 120, 168), gathers=gathers or row_class == 16)
        config = replace(config, l2_prefetch_keys=0)  # the MMAs are the limit, and Q is urgent
        return replace(config, registers=(32, 128, 176), segment_blocks=_SEGMENT_BLOCKS)

    @classmethod
    def _for_format(
        cls, arch: str, dtype: str, row_class: int, gathers: bool, cache_format: CacheFormat
    ) -> "MlaSm90":
        config = cls._for_rows(arch, dtype, row_class, gathers or cache_format.is_quantised)
        config = replace(config, cache_format=cache_format)
        if config.latent < _WIDEST_LATENT:  # about as many bytes stay in flight
            config = replace(config, stages=config.stages + 2)
        if config.latent < _WIDEST_LATENT and config.own_channels and not config.dequantises:
            # One group can hold this O, which leaves the other more time for QK and the softmax.
            config = replace(config, own_channels=0, registers=(56, 224, 224))
        if config.dequantises and config.swaps_qk:  # there are registers for more warps to do so
            registers = (48, 96, 120) if config.tile_m == 16 else (32, 96, 144)
            config = replace(config, loaders=11, registers=registers)
        return config

    @classmethod
    def _for_rows(cls, arch: str, dtype: str, row_class: int, gathers: bool) -> "MlaSm90":
        rows = min(row_class, ROWS)
        two_stages = cls(arch, dtype, tile_m=rows, tile_n=KEYS, gathers=gathers, overhead=1)
        three_stages = replace(two_stages, overhead=3, stages=3, l2_prefetch_keys=2 * KEYS)
        if dtype == FP8:
            return (
                replace(three_stages, registers=(24, 72, 208))
                if rows == ROWS
                else replace(three_stages, overhead=1)
            )
        if rows < ROWS:
            return replace(two_stages, gathers=True)  # with so little else to do, that beats TMA
        # The assembler keeps 26 registers of every thread from the MMAs. Four warp groups could not
        # hold Q and this O, so there are three, and two share O.
        three_stages = replace(three_stages, registers=(24, 256, 224), own_channels=2 * CHUNK)
        return replace(three_stages, segment_blocks=_SEGMENT_BLOCKS, grouped_prefetch_keys=KEYS)

    def sparse_form(self, extra_format: CacheFormat | None) -> MlaConfig:
        if self.upconverts:  # its QK group has no registers left for `max_score`
            choice = self.arch, self.dtype, self.tile_m, self.gathers, self.cache_format
            return self._for_format(*choice).sparse_form(extra_format)
        config = super().sparse_form(extra_format)
        if extra_format and config.mixes_formats:
            raise NotImplementedError(
                f"on Hopper, extra_kv must have kv's format, {self.cache_format.name}, "
                f"got {extra_format.name}"
            )
        return config

    def max_score_form(self) -> MlaConfig:
        return replace(self, recomputes_scores=self.fp8)

    @property
    def swaps_qk(self) -> bool:
        return self.upconverts or (self.tile_m < ROWS and not self.fp8)

    @property
    def swaps_pv(self) -> bool:
        return self.swaps_qk or self.fp8

    @property
    def publishes_late(self) -> bool:
        """Whether P is held back, so that PV runs under the next softmax and not beside QK.

        That pays where the tensor cores are the limit. A PV group that dequantises cannot wait.
        """
        return self.tile_m == ROWS and not self.fp8 and not self.dequantises

    @property
    def waits_under_own_pv(self) -> bool:
        """Whether the QK group waits for its next keys, and fences P, while its own PV runs."""
        return self.publishes_late and self.own_channels > 0

    @property
    def upconverts_64_rows(self) -> bool:
        """That kernel is bound by its MMAs from the start, so its Q is urgent."""
        return self.upconverts and self.tile_m == ROWS

    @property
    def writes_tasks_first(self) -> bool:
        return self.registers[0] <= _FEWEST_REGISTERS

    @property
    def dequantises(self) -> bool:
        return super().dequantises and not self.upconverts

    @property
    def key_element_bytes(self) -> int:
        return 1 if self.upconverts else self.element_bytes

    @property
    def mma_dtype(self) -> str:
        return "float16" if self.upconverts else self.dtype

    @property
    def partial_dtype(self) -> str:
        """P is fp16 here, so a partial result in bf16 errs no more than another kernel's P does."""
        is_narrow = self.upconverts_64_rows and self.dtype == "bfloat16"
        is_plain = not (self.invariant or parse(self.variant).changes_merging)
        return "bfloat16" if is_narrow and is_plain else "float32"

    @property
    def folds_whole_requests(self) -> bool:
        """A swap-AB PV would wait for each load of the earlier segments in turn."""
        return self.invariant and not self.swaps_pv

    @property
    def exchange_bytes(self) -> int:
        """Of an exchange in `group_softmax`: a float for each row and warp."""
        return 4 * WARP_GROUP * self.tile_m

    @property
    def pv_dequantises(self) -> bool:
        """Whether the PV group, which is mostly idle, helps the three loading warps dequantise."""
        return self.dequantises and not self.swaps_qk

    @property
    def dequantised_chunks(self) -> tuple[range, ...]:
        """A key's chunks: those for the loading warps, then any for the PV group."""
        chunks = range(self.cache_format.key // CHUNK)
        return (chunks[:2], chunks[2:]) if self.pv_dequantises else (chunks,)

    @property
    def channels(self) -> int:
        """The channels of a query, in units of 16 bits."""
        return self.cache_format.key * self.element_bytes // 2

    @property
    def latent_bytes(self) -> int:
        """The latent bytes of a stage; a chunk follows, for the rotary channels and then P."""
        return tile_bytes(KEYS, self.latent * self.key_element_bytes // 2)

    @property
    def held_channels(self) -> int:
        """The channels of Q that stay in registers, which makes room for a third stage of keys."""
        return 0 if self.swaps_pv else self.latent

    @cached_property
    def warp_layout(self) -> WarpLayout:
        load_registers, qk_registers, pv_registers = self.registers
        first = 1 + self.loaders
        pv_warps = 8 if self.swaps_pv else 4
        roles = (
            Role("schedule", range(0, 1), load_registers),
            Role("load", range(1, first), load_registers),
            Role("qk", range(first, first + 4), qk_registers),
            Role("pv", range(first + 4, first + 4 + pv_warps), pv_registers),
        )
        followers = ("load", "qk", "pv")
        stage_bytes = self.latent_bytes + CHUNK_BYTES
        lanes: dict[str, Any] = {"lanes_write": True, "lanes_read": True}
        pv_roles = ("qk", "pv") if self.own_channels else ("pv",)
        queries = 1, tile_bytes(ROWS, self.channels - self.held_channels)
        if self.swaps_qk:
            queries = 2 if self.tile_m < ROWS else 1, tile_bytes(self.tile_m, self.channels)
        q_users = ("qk", "pv") if self.upconverts_64_rows else ("qk",)
        # Tiles in flight, as memory allows.
        ahead = 2 if self.pv_dequantises else 3 if self.sends_slots else 4
        tiles = Pipe(
            "tiles",
            "schedule",
            followers,
            stages=ahead,
            stage_bytes=TILE_BYTES,
            align=16,
            lanes_read=True,
        )
        pipes = (
            tiles,
            flag_pipe("missing", "schedule", "qk", tiles),
            Pipe("keys", "load", pv_roles, stages=self.stages, stage_bytes=stage_bytes, **lanes),
            Pipe("p", "qk", ("pv",), stages=self.stages, stage_bytes=4 * ROWS, align=16, **lanes),
            Pipe(
                "row_outputs",
                "qk",
                ("pv",),
                stages=1,
                stage_bytes=ROW_OUTPUT_BYTES * ROWS,
                align=16,
                **lanes,
            ),
            Pipe("queries", "load", q_users, *queries, **lanes),
            *[
                Pipe("landed", "load", ("pv",), stages=self.stages, stage_bytes=0, **lanes),
                Pipe("dequantised", "pv", ("qk",), stages=self.stages, stage_bytes=0, **lanes),
            ]
            * self.pv_dequantises,
            *self.key_slots(
                ("load", "qk") if self.sparse else ("load",), 4 if self.swaps_qk else 3
            ),
        )
        # Three for the softmax, and one for the scales of Q's rows.
        exchanges = 3 * self.swaps_qk + self.upconverts
        return WarpLayout(self.arch, roles, pipes, spare_bytes=exchanges * self.exchange_bytes)
