"""The loading warps: two take half of the latent channels each, and one the rotary ones."""

import cutlass
from cutlass import Int32, const_expr, cute

from cute_core import Static
from cute_core.fast_math import WARP_SIZE, clamp, divide, select
from cute_core.ptx import Value, asm
from cute_core.rows import Rows
from cute_core.tma import CHUNK, ROW_BYTES, TokenTiles

from ..params import Tile
from ..sources import find_page, find_token, gather, key_address, query_address, streaming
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
            pages = self.find_pages(tile, tile.last)
            self.load_queries(tile, number, item)
            item += int(not self.spec.few_scores)
            for block in cutlass.range(tile.last, tile.first - 1, -1, unroll=1):
                own, now = self.reread(number), pages
                pages = self.find_pages(own, block - 1)  # early, as the table may be in DRAM
                if const_expr(self.spec.gathers):
                    self.gather_keys(own, block, now, item)
                else:
                    self.load_runs(own, block, now[0], item)
                item += 1
            self.tiles.done(number)
            number += 1
            tile = self.receive(number)
        asm("cp.async.wait_all;")

    def load_queries(self, tile: Tile, number: Value, item: Value) -> None:
        rows, lane = self.spec.tile_rows, cute.arch.lane_idx()
        addresses = [query_address(self.params, self.q, tile, first + lane) for first in _HALVES]
        if not self.spec.few_scores:
            self.gather_rows(addresses, item)
            return
        self.queries.acquire(number)
        target = self.queries.buffer(number) + divide(self.offset, KEYS)[0] * rows
        gather(addresses[0], range(self.width), self.skipped, target, rows * ROW_BYTES, rows)
        self.queries.publish_copies(number)

    def own_keys(self, block: Value) -> list[Value]:
        """The keys that this lane looks up. For TMA, every other key is more than enough."""
        lane = cute.arch.lane_idx()
        places = [first + lane for first in _HALVES] if self.spec.gathers else [2 * lane]
        return [block * KEYS + place for place in places]

    def find_pages(self, tile: Tile, block: Value) -> tuple[Value, ...]:
        return tuple(find_page(self.params, tile, key) for key in self.own_keys(block))

    def gather_keys(self, tile: Tile, block: Value, pages: tuple[Value, ...], item: Value) -> None:
        assert isinstance(self.cache, Rows)
        places = zip(self.own_keys(block), pages, strict=True)
        self.gather_rows([key_address(self.params, self.cache, tile, *x) for x in places], item)

    def gather_rows(self, addresses: list[Value], item: Value) -> None:
        self.keys.acquire(item)
        for first, address in zip(_HALVES, addresses, strict=True):
            target = self.keys.buffer(item) + self.offset + first * ROW_BYTES
            gather(address, range(self.width), self.skipped, target, CHUNK_BYTES)
        self.keys.publish_copies(item)

    @cute.jit
    def load_runs(self, tile: Tile, block: Value, page: Value, item: Value) -> None:
        """By TMA, a run of keys from one page at a time."""
        run, key = self.cache.tokens, self.own_keys(block)[0]
        token, exists = find_token(self.params, tile, key, page)
        count = select(exists, clamp(tile.key_count - key, 0, run), 0)
        corner = self.cache.corner(page, token, count, 0)[1:]
        self.keys.acquire(item)
        for first in cutlass.range(0, KEYS, run, unroll=1):
            self.load_run([cute.arch.shuffle_sync(x, first >> 1) for x in corner], first, item)
        self.keys.publish(item)

    def load_run(self, corner: list[Value], first: Value, item: Value) -> None:
        assert isinstance(self.cache, TokenTiles)
        chunks, ready = -(-self.width // ROW_BYTES), self.keys.ready(item)
        target = self.keys.buffer(item) + self.offset + first * ROW_BYTES
        text = "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        text += ".L2::cache_hint [$0], [$2, {$3, 0, $4, $5, $6}], [$1], $7;"
        with cute.arch.elect_one():
            size = self.cache.tokens * (chunks * ROW_BYTES)
            asm("mbarrier.expect_tx.shared::cta.b64 [$0], $1;", ready, size)
            for i in range(chunks):
                channel = (self.skipped >> 1) + i * CHUNK
                asm(
                    text,
                    target + i * CHUNK_BYTES,
                    ready,
                    self.cache.map,
                    channel,
                    *corner,
                    streaming(),
                )
