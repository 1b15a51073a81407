"""What the decode kernel is given, and what it derives for each KV split."""

from typing import Any

from cute_core import Address, Record, Span
from cute_core.attention.mask import KeyBlocks
from cute_core.attention.numbers import Numbers
from cute_core.attention.pages import Pages
from cute_core.attention.variants.arguments import Arguments, Place
from cute_core.device.rows import Rows
from cute_core.fast_math import Divisor, clamp, maximum, minimum, select
from cute_schedulers.proportional import KvSplit, Proportional

from ..block_lists.params import KeyLists
from ..descales import Descales
from .config import DecodeConfig


class Tile(Record):
    """The queries of one KV split, and its keys."""

    request: int
    batch: int
    token: int  # its first token, on the token axis
    position: int  # that token's position among `keys`
    used: int  # tokens that attend
    capacity: int  # tokens to write; those after `used` get zeros
    keys: Span
    blocks: KeyBlocks  # of the whole tile
    first: int  # the split's key blocks
    stop: int
    place: Place | None  # for a variant
    # Its slot, if `first` and `stop` count only the listed blocks.
    key_list: int | None = None


class Params(Record):
    q: Rows
    k: Rows
    v: Rows
    out: Rows
    lse: Rows
    lse_words: int  # 2 where each is followed by its residual
    key_dim: int
    value_dim: int
    scale: float  # times log2(e)
    sink: Numbers
    pages: Pages
    pack: Divisor  # query heads for each KV head
    kv_heads: Divisor
    row_tiles: Divisor  # teams that take `tile_m` of a tile's rows each, over the same keys
    line: Proportional  # each of its workers is a team for every KV head and row tile
    team_log2: int  # a team has 2**this warps
    radix: Divisor  # the most partial results that a team merges at a time
    workspace: Address
    descales: Descales | None
    variant: Arguments | None
    key_lists: KeyLists | None

    @property
    def teams(self) -> int:
        return self.line.workers.count * self.kv_heads.value * self.row_tiles.value

    def tile(self, split: KvSplit, kv_head: Any, config: DecodeConfig) -> Tile:
        queries, keys, tokens = split.queries, split.keys, self.line.tile_tokens.value
        first = split.tile * tokens
        capacity = clamp(queries.capacity - first, 0, tokens)
        used = clamp(queries.length - first, 0, capacity)
        position = first + keys.length - queries.length
        blocks = self.line.keys.mask.blocks(position, used, keys.length, config.tile_n)
        place = None
        if self.variant is not None:
            length = self.line.keys.length(split.request)
            place = Place(split.request, queries.length, length, length - keys.length)
        tile = Tile(
            request=split.request,
            batch=queries.batch,
            token=queries.offset + first,
            position=position,
            used=used,
            capacity=capacity,
            keys=keys,
            blocks=blocks,
            first=maximum(split.first, blocks.first),
            stop=minimum(split.stop, select(blocks.end > 0, blocks.last + 1, 0)),
            place=place,
        )
        return tile if self.key_lists is None else self._listed(tile, split, kv_head, config)

    def _listed(self, tile: Tile, split: KvSplit, kv_head: Any, config: DecodeConfig) -> Tile:
        """The split takes the same share of the list that it has of its tile on the line."""
        lists: Any = self.key_lists
        row = lists.block_queries.divide(tile.token - split.queries.offset)[0]
        head = lists.group.divide(kv_head * self.pack.value)[0]
        slot = lists.slot(split.request, split.queries, row, head)
        count = lists.count(slot, (row < lists.rows) & (tile.blocks.end > 0))
        blocks = count * config.blocks_per_entry
        whole = self.line.blocks(split.keys)
        first, stop = (_share(x, whole, blocks) for x in (split.first, split.stop))
        return tile.replace(first=first, stop=stop, key_list=slot)

    def overflows(self, tile: Tile) -> Any:
        """Whether its request claims tokens that do not exist."""
        misaligned = self.line.queries.overflows(tile.request) & (tile.blocks.end > 0)
        if self.key_lists is not None:
            misaligned |= self.key_lists.lacks_rows(self.line.queries.read(tile.request))
        return self.line.keys.requests.overflows(tile.request) | misaligned


def _share(part: Any, whole: Any, count: Any) -> Any:
    """In a kernel: about `count * part / whole`. It never falls as the part grows."""
    from cutlass import Float32, Int32, cute

    factor = Float32(count) * cute.arch.rcp_approx(Float32(maximum(whole, 1)))
    return select(part < whole, minimum(Int32(Float32(part) * factor + 0.5), count), count)


def slot_bytes(config: DecodeConfig) -> int:
    """A slot of the workspace has a partial result, then a line for a counter of arrivals."""
    return config.partial_bytes + 128
