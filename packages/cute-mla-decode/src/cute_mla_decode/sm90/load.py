"""The loading warps: two take half of the latent channels each, and one the rotary ones."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core import Static
from cute_core.fast_math import WARP_SIZE, clamp, select
from cute_core.ptx import Value, asm
from cute_core.rows import Rows
from cute_core.tma import CHUNK, ROW_BYTES, TokenTiles

from ..params import Tile
from ..sources import gather, key_address, locate_key, query_address
from .spec import CHUNK_BYTES, KEYS
from .worker import GroupWorker

_HALVES = range(0, KEYS, WARP_SIZE)


class Loader(GroupWorker):
    """Copies `width` bytes of each row, from byte `skipped` on, to `offset` in a stage."""

    q: Rows
    cache: Rows | TokenTiles
    width: Static[int]
    skipped: int
    offset: int

    @cute.jit
    def run(self) -> None:
        number, item = Int32(0), Int32(0)
        tile = self.receive(number)
        while tile.active:
            self.load_queries(tile, item)
            item += 1
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                if const_expr(self.spec.gathers):
                    self.gather_keys(self.reread(number), block, item)
                else:
                    self.load_runs(self.reread(number), block, item)
                item += 1
            self.tiles.done(number)
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    def load_queries(self, tile: Tile, item: Value) -> None:
        rows = (first + cute.arch.lane_idx() for first in _HALVES)
        self.gather_rows([query_address(self.params, self.q, tile, row) for row in rows], item)

    def gather_keys(self, tile: Tile, block: Value, item: Value) -> None:
        assert isinstance(self.cache, Rows)
        keys = (block * KEYS + first + cute.arch.lane_idx() for first in _HALVES)
        self.gather_rows([key_address(self.params, self.cache, tile, key) for key in keys], item)

    def gather_rows(self, addresses: list[Value], item: Value) -> None:
        self.keys.acquire(item)
        for first, address in zip(_HALVES, addresses, strict=True):
            target = self.keys.buffer(item) + self.offset + first * ROW_BYTES
            gather(address, range(self.width), self.skipped, target, CHUNK_BYTES)
        self.keys.publish_copies(item)

    @cute.jit
    def load_runs(self, tile: Tile, block: Value, item: Value) -> None:
        """By TMA, a run of keys from one page at a time. Each lane looks up its own key's run."""
        run, lane = self.cache.tokens, cute.arch.lane_idx()
        key = block * KEYS + 2 * lane
        page, token, exists = locate_key(self.params, tile, key)
        count = select(exists, clamp(tile.key_count - key, 0, run), 0)
        corner = self.cache.corner(page, token, count, 0)[1:]
        if const_expr(self.spec.prefetches):
            for first in cutlass.range(0, KEYS, run, unroll=1):
                self.prefetch_run([cute.arch.shuffle_sync(x, first >> 1) for x in corner])
        self.keys.acquire(item)
        for first in cutlass.range(0, KEYS, run, unroll=1):
            self.load_run([cute.arch.shuffle_sync(x, first >> 1) for x in corner], first, item)
        self.keys.publish(item)

    def prefetch_run(self, corner: list[Value]) -> None:
        text = "cp.async.bulk.prefetch.tensor.5d.L2.global.tile [$0, {$1, 0, $2, $3, $4}];"
        with cute.arch.elect_one():
            for i in range(-(-self.width // ROW_BYTES)):
                asm(text, self.cache.map, (self.skipped >> 1) + i * CHUNK, *corner)

    def load_run(self, corner: list[Value], first: Value, item: Value) -> None:
        assert isinstance(self.cache, TokenTiles)
        chunks, ready = -(-self.width // ROW_BYTES), self.keys.ready(item)
        target = self.keys.buffer(item) + self.offset + first * ROW_BYTES
        text = "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        text += " [$0], [$2, {$3, 0, $4, $5, $6}], [$1];"
        with cute.arch.elect_one():
            size = self.cache.tokens * (chunks * ROW_BYTES)
            asm("mbarrier.expect_tx.shared::cta.b64 [$0], $1;", ready, size)
            for i in range(chunks):
                channel = (self.skipped >> 1) + i * CHUNK
                asm(text, target + i * CHUNK_BYTES, ready, self.cache.map, channel, *corner)
