"""What is static in a prefill kernel, on any chip."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cute_schedulers
from cute_core import Record
from cute_core.attention.variants.program import parse
from cute_core.device.warp_layout import Pipe, WarpLayout
from cute_core.runtime.spec import Block, Spec
from cute_core.runtime.tensors import E4M3, FP8_DTYPES


def out_dtype(dtype: str) -> str:
    return "bfloat16" if dtype in FP8_DTYPES else dtype


class Kind(NamedTuple):
    """What a chip chooses its tiles for."""

    dtype: str
    kv_dtype: str
    qk_dim: int
    v_dim: int
    ragged: bool
    large_tile_m: bool = False  # tiles with more rows, if it has any: faster, given enough of them


@dataclass(frozen=True)
class ForwardConfig(Spec):
    """Mask bounds, lengths, head counts and the exact head dims are all run-time values."""

    dtype: str
    kv_dtype: str  # the query's, or FP8
    qk_dim: int  # the head dims, rounded up
    v_dim: int  # wider values take several launches
    ragged: bool  # the queries; keys can be ragged in any kernel
    tile_m: int  # query rows that are loaded together
    tile_n: int
    q_stages: int
    kv_stages: int
    q_tiles: int = 1  # in each CTA's share of a tile
    ctas: int = 1  # that share a tile, each loading its part of the keys and values
    segment_blocks: int = 0  # a power of two: the most key blocks in one accumulator; 0 for any
    serves: bool = False  # it takes a page table, a sink and left padding, and splits keys
    gathers: bool = False  # threads copy the keys, as pages are too small for TMA
    variant: str = ""  # a `variants.program`

    stores_by_tma: ClassVar[bool] = False

    @property
    def parts(self) -> int:
        return self.ctas * self.q_tiles

    @property
    def tile_rows(self) -> int:
        return self.parts * self.tile_m

    @property
    def fp8(self) -> bool:
        """Whether the products are."""
        return self.dtype in FP8_DTYPES

    @property
    def fp8_cache(self) -> bool:
        return self.kv_dtype in FP8_DTYPES

    @property
    def upconverts(self) -> bool:
        """Whether keys and values get the query's 16 bits in shared memory."""
        return self.fp8_cache and not self.fp8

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
        return False

    @property
    def p_dtype(self) -> str:
        """e5m2 has too few digits for weights."""
        return E4M3 if self.fp8 else self.dtype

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

    def channels(self, dim: int) -> int:
        """Of an operand of the products, in the 16-bit units that tiles count."""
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

    @property
    def block(self) -> Block:
        return self.warp_layout.block

    def example(self) -> Record:
        from .params_builder import example_params

        return example_params(self)

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return Path(__file__).parents[1], Path(cute_schedulers.__file__).parent
