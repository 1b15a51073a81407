"""The loading warps of a kernel that `swaps_qk`. They dequantise a key once, and store it twice.

As K it goes to tensor memory, a piece at a time, so QK reads only Q from shared memory. As V it
goes to a `latent` stage. Each group of four warps takes half of the channels, and a warp 32 keys.

A lane loads adjacent channels, but both stores interleave a quad's words. So Q is stored the same
way, and the epilogue's loads from tensor memory undo it for O.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import cutlass
from cutlass import Int32, Int64, cute

from cute_core.device.sm100 import tmem
from cute_core.device.sm100.tcgen05 import fence_after_sync
from cute_core.device.tma import CHUNK, ROW_BYTES
from cute_core.fast_math import WARP_SIZE, select
from cute_core.ptx import Value, asm, load_global, load_shared

from ...cache_formats import CacheFormat
from ...params import Tile
from ..addresses import query_address
from ..dequantise import key_addresses
from ..key_slots import read_slots
from . import fragments
from .config import CHUNK_BYTES, WIDEST
from .dequantising_load import DequantisingLoader
from .fragments import HALF, QUADS, quad
from .quantised_keys import LANES, Key, Piece, load_key, part_descales, quarter, stages_of, widened
from .swapped_qk import key_columns, key_item, pieces_in_order


def _group() -> Value:
    return cute.arch.warp_idx() >> 2 & 1


def _warp_in_group() -> Value:
    return cute.arch.warp_idx() & 3


@cute.jit
def _not_earlier(action: cutlass.Constexpr[Callable[[], None]], item: Value) -> None:
    """The assembler would widen later pieces during a wait, and spill. A branch prevents that."""
    if item >= 0:  # always
        action()


class SwappedLoader(DequantisingLoader):
    @cute.jit
    def stage_queries(self, tile: Tile, tile_idx: Value, step: Value) -> None:
        if _group() == 0:
            self._load_query_share(0, tile, tile_idx)
        else:
            self._load_query_share(1, tile, tile_idx)

    def _load_query_share(self, group: int, tile: Tile, tile_idx: Value) -> None:
        first = _warp_in_group() * HALF
        pieces = pieces_in_order(self.config, self.config.cache_format, group)
        rows = [self._load_query(tile, first + quad() + i, pieces) for i in (0, QUADS)]
        self.q.acquire(tile_idx)
        # The last term is zero. Without it, these addresses would stay in registers for good.
        start = self.q.buffer(0) + first * ROW_BYTES + (tile_idx >> 31)
        for piece, upper, lower in zip(pieces, *rows, strict=True):
            chunk, column = divmod(piece.channels.start, CHUNK)
            fragments.store_rows(start + chunk * CHUNK_BYTES, column // 8, upper, lower)
        self.q.publish(tile_idx)  # as after `cp.async`, the QK warp has the proxy fence

    def _load_query(self, tile: Tile, row: Value, pieces: list[Piece]) -> list[list[Value]]:
        starts = [query_address(self.params, rows, tile, row) for rows in self.params.q_parts]

        def words(channels: range) -> list[Value]:
            part, first = divmod(channels.start, self.config.latent)
            size = 2 * len(channels) // LANES
            own = starts[part] + Int64(size * quarter()) + 2 * first
            addresses = (own + offset for offset in range(0, size, 16))
            return [x for at in addresses for x in load_global(at, [Int32(0)] * 4, starts[0] != 0)]

        return [words(piece.channels) for piece in pieces]

    @cute.jit
    def load_steps(
        self,
        cache_format: cutlass.Constexpr[CacheFormat],
        tile_idx: Value,
        first: Value,
        end: Value,
    ) -> None:
        if _group() == 0:
            for step in cutlass.range(first, end, unroll=1):
                self._load_share(cache_format, 0, step)
        else:
            for step in cutlass.range(first, end, unroll=1):
                self._load_share(cache_format, 1, step)

    def _load_share(self, cache_format: CacheFormat, group: int, step: Value) -> None:
        config, first = self.config, _warp_in_group() * WARP_SIZE
        self.key_slots.wait(step)
        # A quad takes four adjacent entries. Any order will do that the softmax's mask shares.
        slots = load_shared(self.key_slots.buffer(step) + 4 * first + 16 * quad(), [Int32] * 4)
        self.key_slots.done(step)
        pieces = [piece for stage in stages_of(config, cache_format, group) for piece in stage]
        keys = [load_key(self, cache_format, pieces, slot) for slot in slots]
        descales = part_descales(self.params)
        for index, piece in enumerate(pieces_in_order(config, cache_format, group)):
            if piece.channels.start == group * WIDEST:
                self.latent.acquire(self.latent_item(0, step, group))
            item = key_item(config, step, index, group)
            self.keys.acquire(item)
            fence_after_sync()
            widen = partial(
                widened, cache_format, piece=piece, descales=descales, dtype=config.dtype
            )
            _not_earlier(partial(self._store, piece, keys, widen, item), item)
            tmem.finish_stores()
            self.keys.publish(item)  # and its part of V, as PV follows QK

    def _store(
        self, piece: Piece, keys: list[Key], widen: Callable[[Key], list[Value]], item: Value
    ) -> None:
        for half in (0, 1):
            upper, lower = map(widen, keys[2 * half : 2 * half + 2])
            fragments.store_columns(key_columns(self, item), half, upper, lower)
            if piece.channels.start < self.config.latent:
                chunk = piece.channels.start // CHUNK * self.config.tile_n
                row = chunk + _warp_in_group() * WARP_SIZE + half * HALF
                fragments.store_rows(self.latent.buffer(0) + row * ROW_BYTES, 0, upper, lower)

    def prefetch(self) -> None:
        """Bring keys into L2, as far ahead as their slots are known.

        Registers hold only one block, and the L1 cache that loads wait in is smaller still.
        """
        self.for_each_block(self._prefetch_block)

    def _prefetch_block(self, step: Value) -> None:
        config, cache_format = self.config, self.config.cache_format
        firsts = range(0, config.tile_n, WARP_SIZE)
        for slot in read_slots(self.key_slots, step, firsts, WARP_SIZE):
            size: Value = cache_format.row_bytes if cache_format.is_packed else config.latent
            if config.extra_format and config.mixes_formats:
                is_extra = slot >= cast(Any, self.params).extra.first_slot
                size = select(is_extra, config.extra_format.row_bytes, Int32(size))
            start, *apart = key_addresses(self.params, cache_format, slot)
            text = "cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], $1, $2;"
            asm(text, start, size, self.key_policy(), when=slot >= 0)
            for address in apart:
                asm("prefetch.global.L2 [$0];", address, when=slot >= 0)
