"""A warp's loads, by `cp.async`. It takes any page size, and reads no key that is not in use."""

from cutlass import cute

from cute_core import Record
from cute_core.device import gather
from cute_core.device.rows import Rows
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import divide, select
from cute_core.ptx import Value, asm
from cute_core.record import Long
from cute_core.runtime.tensors import element_bytes

from ...block_lists.params import Entry
from ..params import Tile
from .worker import Worker


class Lookup(Record):
    """Where a lane's key of some block lies in the cache."""

    wanted: bool
    page: int
    token: int


class Loader(Worker):
    tile: Tile
    policy: Long

    def located(self, block: Value) -> tuple[Value, Value]:
        """One of the split's blocks as one of the request's, and whether it needs the predicate."""
        if (lists := self.params.key_lists) is None:
            return block, False
        place, within = divide(block, self.config.blocks_per_entry)
        entry = Entry(lists.lists.read(self.tile.key_list, place, block < self.tile.stop))
        return entry.block * self.config.blocks_per_entry + within, entry.is_partial()

    def look_up(self, block: Value) -> Lookup:
        """Start to read the page table. Do it a step ahead, as the table may be in DRAM."""
        tile, pages, lane = self.tile, self.params.pages, self.lane
        key = self.located(block)[0] * self.config.tile_n + lane
        wanted = (lane < self.config.tile_n) & (key < tile.keys.length) & (block < tile.stop)
        key += tile.keys.offset
        page = pages.find(tile.keys.batch, key, wanted, tile.keys.batch)
        return Lookup(wanted, page, pages.token(key))

    def is_missing(self, lookup: Lookup) -> Value:
        keys = self.tile.keys
        return lookup.wanted & self.params.pages.is_missing(lookup.page, keys.offset + keys.length)

    def load_q(self) -> None:
        """Q joins the group of the first keys."""
        config, params, tile = self.config, self.params, self.tile
        token, head = self.token_and_head(self.lane)
        address = params.q.address(tile.batch, tile.token + token, head)
        size = element_bytes(config.dtype)
        rows = gather.Part(
            address=select(token < tile.used, address, 0),
            span=range(config.qk_dim * size),
            skipped=0,
            target=self.q_tile,
            width=params.key_dim * size,
            policy=gather.streaming(False),
            shared_by_warps=True,
        )
        gather.gather_parts((rows,), config.tile_m * ROW_BYTES, config.tile_m, unroll=8)

    def load_k(self, block: Value, lookup: Lookup, stage: Value) -> None:
        dims = self.config.qk_dim, self.params.key_dim
        self._load(self.params.k, block, lookup, self.k_stage(stage), *dims)

    def load_v(self, block: Value, lookup: Lookup, stage: Value) -> None:
        dims = self.config.v_dim, self.params.value_dim
        self._load(self.params.v, block, lookup, self.v_stage(stage), *dims)

    def wait(self) -> None:
        """Wait for the oldest block of K or V. Each is one group of copies, even if it is empty."""
        asm(f"cp.async.wait_group {2 * self.config.stages - 1};")
        cute.arch.sync_warp()

    @cute.jit
    def _load(
        self, cache: Rows, block: Value, lookup: Lookup, target: Value, dim: int, own_dim: Value
    ) -> None:
        if block < self.tile.stop:
            self._copy(cache, lookup, target, dim, own_dim)
        asm("cp.async.commit_group;")

    def _copy(self, cache: Rows, lookup: Lookup, target: Value, dim: int, own_dim: Value) -> None:
        config = self.config
        size = element_bytes(config.kv_dtype)
        address = cache.address(lookup.page, lookup.token, self.kv_head)
        rows = gather.Part(
            address=select(lookup.wanted & self.params.pages.has(lookup.page), address, 0),
            span=range(dim * size),
            skipped=0,
            target=target,
            width=own_dim * size,
            policy=self.policy,
        )
        cute.arch.sync_warp()  # every lane has read the stage
        gather.gather_parts((rows,), config.tile_n * ROW_BYTES, config.tile_n, unroll=8)
