"""Keeps DRAM busy for the microseconds in which a CTA works out its first tile.

Nothing here affects a result. Any keys that some CTA will need are worth having in L2, so it is
enough to guess where the CTA's own work ends, which is where it begins to read.
"""

import cutlass
from cutlass import Int64, cute

from cute_core.attention.combine.params import TASK_BYTES
from cute_core.device.rows import Rows
from cute_core.fast_math import WARP_SIZE, divide, maximum, minimum
from cute_core.ptx import Value, asm

from ..config import MlaConfig
from ..params import ANY_TILE, Params
from .addresses import find_page, key_address

_LINE_ENTRIES = 32  # int32s in a line of L2
_SECTOR_BYTES = 32


def prefetch_tables(params: Params) -> None:
    """Prefetch the lengths and the start of the page table, so that their misses overlap."""
    thread = cute.arch.thread_idx()[0]
    pages = params.pages
    keys = params.scheduler.keys
    text = "prefetch.global.L2 [$0];"
    entry = thread * _LINE_ENTRIES
    asm(text, keys.seqused + Int64(entry) * 4, when=(keys.seqused != 0) & (entry < keys.batch))
    request, page = pages.width.divide(entry + cute.arch.block_idx()[0] * WARP_SIZE * _LINE_ENTRIES)
    address = pages.table + pages.request_stride * request + pages.page_stride * page
    has_entry = (pages.table != 0) & (request < keys.batch) & (keys.tokens > 0)
    asm(text, address, when=has_entry & (thread < WARP_SIZE))


def prefetch_tasks(params: Params) -> None:
    """Tasks fill their sectors only in part, so the combine kernel's reads would go to DRAM."""
    thread, sectors = cute.arch.thread_idx()[0], 2 * TASK_BYTES // _SECTOR_BYTES
    address = params.tasks + Int64((cute.arch.block_idx()[0] * sectors + thread) * _SECTOR_BYTES)
    asm("prefetch.global.L2 [$0];", address, when=(thread < sectors) & (params.tasks != 0))


def prefetch_keys(config: MlaConfig, params: Params, back: Value, when: Value) -> None:
    """Prefetch the key that lies `back` keys before the guessed end of the CTA's range."""
    keys = params.scheduler.keys
    cta = cute.arch.block_idx()[0]
    ctas = cute.arch.grid_dim()[0]
    request, within = divide(cta * keys.batch, ctas)
    span = keys.read(request)
    fraction = cutlass.Float32(minimum(within + keys.batch, ctas)) * cute.arch.rcp_approx(
        cutlass.Float32(ctas)
    )
    key = minimum(cutlass.Int32(fraction * span.length + 1), span.length) - 1 - back
    tile = ANY_TILE.replace(request=request, key_count=span.length, key_offset=span.offset)
    page = find_page(params, tile, key)
    for part, width in zip(params.cache_parts, (config.latent, config.rotary), strict=False):
        rows = Rows(part.start, part.batch_stride, part.token_stride, 0)
        address = key_address(params, rows, tile, maximum(key, 0), page)
        text = f"cp.async.bulk.prefetch.L2.global [$0], {width * config.key_element_bytes};"
        asm(text, address, when=when & (address != 0) & (key >= 0))
