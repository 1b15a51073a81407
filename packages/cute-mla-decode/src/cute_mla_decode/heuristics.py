"""Which latent kernel a call gets, and how its work is cut. Any choice gives the right result."""

from collections.abc import Callable
from typing import NamedTuple

from cute_core.runtime.architectures import by_family, row_for
from cute_core.runtime.checks import check_dtype

from .cache_formats import USUAL_FORMAT, CacheFormat
from .config import MlaConfig
from .kernel.sm90 import MlaSm90
from .kernel.sm100 import MlaSm100
from .sizes import DTYPES

#: A request's rows, tokens x heads, are rounded up to one of these to choose a kernel.
ROW_CLASSES = (16, 32, 64, 128)


class Narrowing(NamedTuple):
    """A small call takes narrower tiles, and so needs fewer KV splits and partial results."""

    tile_m: int
    blocks: int  # the most key blocks for each SM, at which that still pays
    dequantised_blocks: int  # the same, if each tile has to dequantise them again


class Heuristics(NamedTuple):
    #: Of (arch, dtype, row class, whether threads gather the keys, the cache's format).
    choose: Callable[[str, str, int, bool, CacheFormat], MlaConfig]
    #: A block of keys takes as long in the MMAs, with this many query rows, as it takes to load.
    rows_per_load: int
    #: The most tiles that go through the same keys at once, to share them through L2.
    largest_cta_group: int
    #: Varlen queries get the kernel for this many rows, unless they look like shorter steps.
    ragged_rows: int
    #: A call with at most so many key blocks for each SM uses half of them, to merge fewer splits.
    #: That is for 64 rows or more; smaller tiles have half of this limit.
    few_blocks: int
    #: The narrowest first.
    narrowings: tuple[Narrowing, ...]
    #: `Narrowing.blocks` for only two tiles over dense 16-bit keys, which DRAM still holds back.
    two_tile_blocks: int


_H100 = Heuristics(
    choose=MlaSm90.choose,
    rows_per_load=170,
    largest_cta_group=8,
    ragged_rows=64,
    few_blocks=2,
    narrowings=(Narrowing(16, blocks=6, dequantised_blocks=3), Narrowing(32, 10, 5)),
    two_tile_blocks=32,
)
#: Blackwell has not been measured, so it starts from the H100's numbers. It has no narrow tiles.
HEURISTICS = by_family(sm90=_H100, sm100=_H100._replace(choose=MlaSm100.choose, narrowings=()))


def heuristics_of(arch: str) -> Heuristics:
    return row_for(arch, HEURISTICS, "MLA")


def row_class(rows: int) -> int:
    return next((size for size in ROW_CLASSES if size >= rows), ROW_CLASSES[-1])


def choose_config(
    arch: str,
    dtype: str,
    rows: int,
    gathers: bool,
    variant: str = "",
    cache_format: CacheFormat = USUAL_FORMAT,
) -> MlaConfig:
    choose = heuristics_of(arch).choose
    check_dtype("q", dtype, DTYPES)
    if cache_format.is_quantised:
        check_dtype("q", dtype, DTYPES[:2], f" over a {cache_format.name} cache")
    config = choose(arch, dtype, row_class(rows), gathers, cache_format)
    return config.variant_form(variant)


def narrowings_of(config: MlaConfig) -> list[Narrowing]:
    """Those that a call may take in place of `config`. FP8's QK has 64 rows in any tile."""
    if config.fp8 or config.invariant:
        return []
    return [x for x in HEURISTICS[config.arch].narrowings if x.tile_m < config.tile_m]


def narrow_tile(
    config: MlaConfig, rows: int, requests: int, keys: int, sm_count: int
) -> int | None:
    """The rows of a tile that beats `config`'s, for `requests` with at most `keys` in all."""
    for narrowing in narrowings_of(config):
        tiles = -(-rows // narrowing.tile_m)
        limit = narrowing.dequantised_blocks if config.dequantises else narrowing.blocks
        if config.tile_m == 32 and not (config.sparse or config.cache_format.is_quantised):
            limit = HEURISTICS[config.arch].two_tile_blocks
        if tiles * requests <= sm_count and tiles * (keys // config.tile_n) <= limit * sm_count:
            return narrowing.tile_m
    return None


def sms_for(config: MlaConfig, rows: int, keys: int, sm_count: int) -> int:
    """For requests of so many `rows`, which have at most so many `keys` in all."""
    blocks = -(-rows // config.tile_m) * config.ctas * (keys // config.tile_n)
    limit = HEURISTICS[config.arch].few_blocks * sm_count
    is_small = blocks <= (limit if config.tile_m >= 64 else limit // 2)
    return max(sm_count // 2, config.ctas) if is_small and not config.invariant else sm_count


def cta_group_size(config: MlaConfig, rows: int, workers: int) -> int:
    """How many tiles should read the same keys at once, for requests of so many rows."""
    tuned, tiles = HEURISTICS[config.arch], max(-(-rows // config.tile_m), 1)

    def time(size: int) -> float:
        per_pass = max(config.tile_m / (workers // size), tuned.rows_per_load / workers)
        return -(-tiles // size) * per_pass

    return min(range(1, min(tiles, workers, tuned.largest_cta_group) + 1), key=time)
