"""TMA loads and stores of `tma.TokenTiles`, through pipelines. Whole warps make these calls."""

import cutlass
from cutlass import cute

from ..ptx import Value, asm
from .pipeline import Pipeline
from .tma import CHUNK, ROW_BYTES, TokenTiles, tile_bytes

Corner = tuple[Value, ...]


def prefetch_map(tiles: TokenTiles) -> None:
    asm("prefetch.tensormap [$0];", tiles.map)


def prefetch(tiles: TokenTiles, corner: Corner, channels: int) -> None:
    """Bring a tile into L2."""
    with cute.arch.elect_one():
        for channel in tiles.chunks(channels):
            text = "cp.async.bulk.prefetch.tensor.5d.L2.global.tile [$0, {$1, $2, $3, $4, $5}];"
            asm(text, tiles.map, channel, *corner)


def load(
    tiles: TokenTiles,
    corner: Corner,
    channels: int,
    pipeline: Pipeline,
    item: Value,
    first_channel: Value = 0,
    chunk_bytes: int = 0,
) -> None:
    """Wait for the item's stage, and start to fill it; by default its chunks are spread evenly."""
    chunk_bytes = chunk_bytes or pipeline.place.stage_bytes // len(tiles.chunks(channels))
    pipeline.acquire(item)
    with cute.arch.elect_one():
        pipeline.expect(item, tile_bytes(tiles.tokens * tiles.heads, channels, tiles.swizzle))
        _copy_chunks(tiles, corner, channels, pipeline, item, first_channel, chunk_bytes, 0)


def load_run(
    tiles: TokenTiles,
    corner: Corner,
    channels: int,
    pipeline: Pipeline,
    item: Value,
    first_channel: Value,
    chunk_bytes: int,
    row: Value,
    policy: Value,
) -> None:
    """Fill a stage's rows from `row` on; its barrier already expects their bytes."""
    with cute.arch.elect_one():
        _copy_chunks(
            tiles, corner, channels, pipeline, item, first_channel, chunk_bytes, row, policy
        )


def _copy_chunks(
    tiles: TokenTiles,
    corner: Corner,
    channels: int,
    pipeline: Pipeline,
    item: Value,
    first_channel: Value,
    chunk_bytes: int,
    row: Value,
    *policy: Value,
) -> None:
    ready = pipeline.landing(item)
    space, pair = ("cluster", ".cta_group::2") if pipeline.place.ready_in_leader else ("cta", "")
    text = f"cp.async.bulk.tensor.5d.shared::{space}.global.tile.mbarrier::complete_tx::bytes{pair}"
    operands = "[$0], [$2, {$3, $4, $5, $6, $7}], [$1]"
    text += f".L2::cache_hint {operands}, $8;" if policy else f" {operands};"
    for i, channel in enumerate(tiles.chunks(channels)):
        chunk = pipeline.buffer(item) + i * chunk_bytes + row * tiles.swizzle
        asm(text, chunk, ready, tiles.map, first_channel + channel, *corner, *policy)


def store(tiles: TokenTiles, corner: Corner, channel: int, pipeline: Pipeline, item: Value) -> None:
    """Wait for the item, which is one chunk of a tile, write it out and free its stage."""
    pipeline.wait(item)
    with cute.arch.elect_one():
        text = "cp.async.bulk.tensor.5d.global.shared::cta.tile.bulk_group"
        text += " [$1, {$2, $3, $4, $5, $6}], [$0];"
        asm(text, pipeline.buffer(item), tiles.map, channel, *corner)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
    pipeline.done(item)


@cute.jit
def clear_spare_rows(tiles: TokenTiles, rows: int, pipeline: Pipeline, used: Value) -> None:
    """In every `rows`-row chunk, zero those of the first `used` that a smaller box leaves alone.

    Their results are never stored, but large leftovers would keep the softmax on its slow path.
    """
    chunk_bytes = tile_bytes(rows, CHUNK)
    for chunk in cutlass.range(
        pipeline.place.stages * pipeline.place.stage_bytes // chunk_bytes, unroll=1
    ):
        start = pipeline.buffer(0) + chunk * chunk_bytes
        with cute.arch.elect_one():  # the lane that arrives in `load`, as racecheck wants
            for row in cutlass.range(tiles.tokens * tiles.heads, used, unroll=1):
                for offset in cutlass.range_constexpr(0, ROW_BYTES, 16):
                    asm("st.shared.v4.b32 [$0], {0, 0, 0, 0};", start + row * ROW_BYTES + offset)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
