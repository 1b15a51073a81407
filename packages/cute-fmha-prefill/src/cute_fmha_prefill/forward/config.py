"""What is static in a forward kernel, on any chip."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from cute_core.attention.variants.program import parse
from cute_core.device.tma import ROW_BYTES
from cute_core.device.warp_layout import Pipe, WarpLayout
from cute_core.runtime.tensors import E4M3, FP8_DTYPES, out_dtype


class Shape(NamedTuple):
    """What a chip chooses its tiles for: the first fields of a `ForwardConfig`."""

    arch: str
    dtype: str
    kv_dtype: str
    qk_dim: int
    v_dim: int
    ragged: bool


@dataclass(frozen=True)
class ForwardConfig(ABC):
    """Mask bounds, lengths, head counts and the exact head dims are all run-time values."""

    arch: str
    dtype: str
    kv_dtype: str  # the query's, or FP8
    qk_dim: int  # the head dims, rounded up
    v_dim: int  # wider values take several launches
    ragged: bool  # varlen queries; any kernel takes varlen keys
    tile_m: int  # rows of a Q tile
    tile_n: int  # keys in a block
    q_stages: int
    kv_stages: int
    q_tiles: int = 1  # that each CTA has of a work tile
    ctas: int = 1  # that share a work tile, each loading its part of the keys and values
    segment_blocks: int = 0  # a power of two: the most key blocks in one accumulator; 0 for any
    paged: bool = False  # takes a page table
    split_kv: bool = False  # splits keys between the CTAs; such a kernel is `paged` too
    gathers: bool = False  # threads copy the keys, as pages are too small for TMA
    invariant: bool = False  # a split-KV kernel for `batch_invariant`; see `invariant`
    block_sparse: bool = False  # walks a block mask's lists; such a kernel is `paged` too
    variant: str = ""  # a `variants.program`

    stores_by_tma: ClassVar[bool] = False

    @property
    def parts(self) -> int:
        """The Q tiles in a work tile, which has `ctas * q_tiles * tile_m` rows."""
        return self.ctas * self.q_tiles

    @property
    def tile_rows(self) -> int:
        return self.parts * self.tile_m

    @property
    def fp8(self) -> bool:
        """Whether the MMAs take FP8 operands."""
        return self.dtype in FP8_DTYPES

    @property
    def fp8_cache(self) -> bool:
        return self.kv_dtype in FP8_DTYPES

    @property
    def upconverts(self) -> bool:
        """Whether keys and values get 16 bits in shared memory."""
        return self.fp8_cache and not self.fp8

    @property
    def mma_dtype(self) -> str:
        """Of Q and K, as the tensor cores get them."""
        return self.dtype

    @property
    def v_swizzle(self) -> int:
        """Of V in shared memory, in bytes."""
        return ROW_BYTES

    @property
    def pv_columns(self) -> int:
        """The N of PV. Beyond `v_dim`, V is zeros and O is never read."""
        return self.v_dim

    @property
    def follows_decode(self) -> bool:
        """Whether it can run beside the decode kernel, which then takes the short requests."""
        return self.paged and not (self.split_kv or self.block_sparse) and self.ctas == 1

    @property
    def row_step(self) -> int:
        """A tile's rows can be cut down to a multiple of this, and then take less time."""
        return self.tile_m

    @property
    def converted(self) -> tuple[str, ...]:
        """The pipes whose stages the `convert` role rewrites after they land."""
        return ("k", "v") if self.upconverts else ()

    @property
    def schedules_apart(self) -> bool:
        """Whether the warp that schedules is not the one that loads keys."""
        return False

    @property
    def reads_ahead(self) -> bool:
        """Whether the warps that transpose FP8 values load ahead of their stores."""
        return False

    @property
    def serves_lone_request(self) -> bool:
        """Whether a batch of one finds its first tile without the scheduler's search."""
        return False

    @property
    def gather_unroll(self) -> int:
        """Of the loop that copies 32 rows, 4 at a time. With more, the rows' addresses spill."""
        return 4

    @property
    def p_dtype(self) -> str:
        """e5m2 has too few digits for P."""
        return E4M3 if self.fp8 else self.mma_dtype

    @property
    def out_dtype(self) -> str:
        return out_dtype(self.dtype)

    @property
    def replaces_softmax(self) -> bool:
        """Whether the variant replaces softmax."""
        return parse(self.variant).replaces_softmax

    @property
    def negates(self) -> bool:
        """Whether a negative descale takes `mask.NEGATED`. A score hook gets the signed scale."""
        return self.fp8_cache and not parse(self.variant).changes_scores

    @property
    def longest_sum(self) -> int | None:
        """The most keys in one accumulator that is never promoted, if they are few."""
        return None

    def short_form(self) -> "ForwardConfig":
        """For few keys: smaller key blocks arrive sooner and take less code, which starts cold."""
        return self

    def form_without_lse(self) -> "ForwardConfig":
        """For a call that has neither an LSE nor a sink. Its output has the same bits."""
        return self

    def split_kv_form(self) -> "ForwardConfig":
        return replace(self, split_kv=True)

    def block_sparse_form(self, block_keys: int, rows: int) -> "ForwardConfig":
        """Its key blocks lie within the mask's. At most so many `rows` share a list."""
        tile_n = math.gcd(1 << self.tile_n.bit_length() - 1, block_keys)
        return replace(self, block_sparse=True, tile_n=tile_n)

    def invariant_form(self) -> "ForwardConfig":
        """Its segments are short enough to replace the other remedies for truncation."""
        return replace(self, invariant=True, segment_blocks=0)

    def channels(self, dim: int) -> int:
        """An MMA operand's width in the 16-bit units that shared-memory tiles count."""
        return dim // 2 if self.fp8 else dim

    def cache_pipes(self, plain: Pipe, **converted: Any) -> tuple[Pipe, ...]:
        """The pipe of keys or values, or the two with the `convert` role between them."""
        if plain.name not in self.converted:
            return (plain,)
        raw = Pipe(f"raw_{plain.name}", plain.producer, ("convert",), plain.stages, 0)
        return (
            raw._replace(lanes_write=plain.lanes_write, feeds=plain.name),
            plain._replace(producer="convert", lanes_write=True, relayed=False, **converted),
        )

    @property
    @abstractmethod
    def warp_layout(self) -> WarpLayout: ...
