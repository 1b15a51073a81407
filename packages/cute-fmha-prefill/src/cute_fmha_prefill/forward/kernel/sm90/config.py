"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass, replace
from functools import cached_property

from cute_core.attention.variants.program import parse
from cute_core.device.tma import ROW_BYTES, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP, Pipe, Role, WarpLayout, flag_pipe
from cute_core.fast_math import WARP_SIZE
from cute_core.runtime.checks import expect
from cute_core.runtime.tensors import E5M2

from ...config import ForwardConfig, Shape
from ...params import tile_record_bytes

GROUP_ROWS = 64
#: The least that the N of an MMA can grow by; see `sums_by_mma`.
ONES_ROWS = 8
#: Up to here, the accumulator loses less than fp16's rounding; see `SegmentSum`.
_SEGMENT_BLOCKS = 512
#: At worst, the accumulator then loses 2.5%; see `Promotion`.
_PROMOTION_KEYS = 1152
#: Compute groups -> registers of (a loading thread, a computing thread).
_REGISTERS = {2: (40, 232), 3: (32, 160)}
_REGISTERS_BESIDE_CONVERT_GROUP = 48, 208


@dataclass(frozen=True)
class ForwardSm90(ForwardConfig):
    # Warp groups that have the same rows, and a part of V's channels each.
    value_parts: int = 1
    promotion_blocks: int = 0  # key blocks between two promotions of an FP8 accumulator
    convert_group: bool = False  # a warp group converts the cache, in place of two loading warps
    has_lse: bool = True  # else it takes no exact `row_sum`; only with `sums_by_mma`

    @classmethod
    def choose(cls, shape: Shape, masked: bool, large_tile_m: bool) -> "ForwardSm90":
        """The largest tiles whose S, P and O fit the registers."""
        wanted = "be float8_e4m3fn, not e5m2, on Hopper"
        expect(shape.dtype != E5M2, "an FP8 q", wanted, shape.dtype, NotImplementedError)
        widest = max(shape.qk_dim, shape.v_dim)
        config = cls(
            **shape._asdict(),
            tile_m=128,
            tile_n=128,
            q_stages=2,
            kv_stages=2,
            segment_blocks=_SEGMENT_BLOCKS,
        )
        if config.fp8 and widest > 256:
            # Shared memory has no room for promoted sums, so short segments take their place.
            return replace(config, v_dim=256, tile_n=96, q_stages=1, segment_blocks=8)
        if config.fp8:
            keys = 96 if shape.v_dim > 128 else 160 if widest > 128 else 224
            if large_tile_m and widest <= 128:
                config = replace(config, tile_m=192, kv_stages=3)
                keys = 96 if shape.v_dim > 64 else 128
            q_stages = 2 if widest <= 128 else 1
            return replace(
                config, tile_n=keys, q_stages=q_stages, promotion_blocks=_PROMOTION_KEYS // keys
            )
        if widest > 256:
            return replace(config, tile_m=GROUP_ROWS, tile_n=32, q_stages=1, value_parts=2)
        if config.upconverts and widest == 128:  # a block is loaded, converted and multiplied
            return replace(config, q_stages=1, kv_stages=3, convert_group=True)
        if large_tile_m and widest == 128:
            return replace(config, tile_m=192, tile_n=80, kv_stages=3)
        return replace(
            config,
            tile_m=192 if widest <= 96 else 128,
            tile_n=80 if widest > 192 else 96 if widest == 96 or shape.v_dim > 128 else 128,
            q_stages=2 if shape.qk_dim <= 128 else 1,
            kv_stages=3 if widest == 64 else 2,
        )

    @property
    def longest_sum(self) -> int | None:
        return _PROMOTION_KEYS if self.fp8 else None

    def short_form(self) -> "ForwardSm90":
        if self.gathers or (self.qk_dim, self.v_dim, self.tile_m) != (128,) * 3:
            return self
        if self.fp8:
            return replace(self, tile_n=128, kv_stages=3, promotion_blocks=_PROMOTION_KEYS // 128)
        if not self.paged:  # it would gain 2%
            return self
        return replace(self, tile_n=64, q_stages=2, kv_stages=4, convert_group=False)

    def form_without_lse(self) -> "ForwardSm90":
        return replace(self, has_lse=not self.sums_by_mma)

    def split_kv_form(self) -> "ForwardSm90":
        """Its epilogue needs the registers that a group of converting warps would take."""
        return replace(self, split_kv=True, convert_group=False)

    def block_sparse_form(self, block_keys: int, rows: int) -> "ForwardSm90":
        """Tiles of 192 rows would fit a mask's blocks badly."""
        has_third_group = self.tile_m > 2 * GROUP_ROWS
        config = replace(self, tile_m=2 * GROUP_ROWS, tile_n=128) if has_third_group else self
        tile_n = ForwardConfig.block_sparse_form(config, block_keys, rows).tile_n
        promotion_blocks = _PROMOTION_KEYS // tile_n if self.promotion_blocks else 0
        return replace(config, block_sparse=True, tile_n=tile_n, promotion_blocks=promotion_blocks)

    def invariant_form(self) -> "ForwardSm90":
        return replace(self, invariant=True, segment_blocks=0, promotion_blocks=0)

    @property
    def groups(self) -> int:
        return self.tile_m // GROUP_ROWS * self.value_parts

    @property
    def own_channels(self) -> int:
        """The output channels that each warp group computes."""
        return self.v_dim // self.value_parts

    @property
    def mma_dtype(self) -> str:
        """FP8 turns into fp16 in a quarter of the instructions that bf16 takes; see `query`."""
        return "float16" if self.upconverts and self.value_parts == 1 else self.dtype

    @property
    def row_step(self) -> int:
        return GROUP_ROWS if self.paged else self.tile_m

    @property
    def converted(self) -> tuple[str, ...]:
        return ("v",) if self.fp8 else super().converted

    @property
    def schedules_apart(self) -> bool:
        """Whether a warp only schedules, so loads go on in the microseconds that takes."""
        return self.split_kv and not self.converted

    @property
    def reads_ahead(self) -> bool:
        """Whether the warps that transpose V read one step ahead, and get the registers for it."""
        return self.fp8 and self.v_dim > 128

    @property
    def sums_by_mma(self) -> bool:
        """Whether V.T has eight more rows, of ones, so that PV also sums the rows of P."""
        is_large = self.tile_m > 2 * GROUP_ROWS and self.tile_n <= ROW_BYTES
        return self.fp8 and is_large and self.v_dim == 128 and not self.variant

    @property
    def serves_lone_request(self) -> bool:
        return self.follows_decode

    @property
    def gather_unroll(self) -> int:
        return 8 if self.v_dim <= 192 else super().gather_unroll

    @property
    def ping_pongs(self) -> bool:
        """Ping-pong only helps while a group's softmax takes less time than its MMAs."""
        return not (self.fp8 or parse(self.variant).changes_scores)

    @cached_property
    def warp_layout(self) -> WarpLayout:
        load_registers, compute_registers = _REGISTERS[self.groups]
        if self.convert_group:
            load_registers, compute_registers = _REGISTERS_BESIDE_CONVERT_GROUP
        if self.reads_ahead:
            load_registers = load_registers + 16
            compute_registers = compute_registers - 8
        names = ["keys", "values", "queries", "idle"]
        if self.schedules_apart:
            names = ["schedule", "idle", "keys", "values"]
        loaders = [Role(name, range(i, i + 1), load_registers) for i, name in enumerate(names)]
        if self.convert_group:
            loaders += [Role("convert", range(WARP_GROUP, 2 * WARP_GROUP), load_registers)]
        elif self.converted:
            loaders[2:] = [Role("convert", range(2, WARP_GROUP), load_registers)]
        first = loaders[-1].warps.stop
        roles = (
            *loaders,
            Role("compute", range(first, first + WARP_GROUP * self.groups), compute_registers),
        )
        compute = ("compute",)
        followers = tuple(x.name for x in roles[1:] if x.name != "idle")
        q_bytes, k_bytes = (
            tile_bytes(rows, self.channels(self.qk_dim)) for rows in (self.tile_m, self.tile_n)
        )
        # A chunk of FP8 values must also hold its transpose.
        v_rows = -(-self.tile_n // ROW_BYTES) * ROW_BYTES if self.fp8 else self.tile_n
        v_bytes = tile_bytes(v_rows + ONES_ROWS * self.sums_by_mma, self.channels(self.v_dim))
        k = Pipe(
            "k",
            "keys",
            compute,
            stages=self.kv_stages,
            stage_bytes=k_bytes,
            lanes_write=self.gathers,
        )
        q_loader = "queries" if "queries" in followers else "values"
        tiles = Pipe(
            "tiles",
            names[0],
            followers,
            stages=4,
            stage_bytes=tile_record_bytes(self),
            align=16,
            lanes_read=True,
        )
        pipes = (
            tiles,
            flag_pipe("missing", "values", "compute", tiles),
            Pipe("q", q_loader, compute, stages=self.q_stages, stage_bytes=q_bytes),
            *self.cache_pipes(k),
            *self.cache_pipes(k._replace(name="v", producer="values", stage_bytes=v_bytes)),
            *[Pipe("next_tile_due", "keys", ("schedule",), stages=4, stage_bytes=0)]
            * self.schedules_apart,
        )
        threads = self.groups * WARP_GROUP * WARP_SIZE
        promotion_bytes = threads * (self.v_dim + 8) if self.promotion_blocks else 0
        return WarpLayout(self.arch, roles, pipes, spare_bytes=promotion_bytes)
