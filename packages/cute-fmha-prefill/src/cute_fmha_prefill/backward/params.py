"""What the main backward kernel is given, and what it derives for each tile."""

from typing import Any

from cute_core import Address, Record, Sequences, Span
from cute_core.attention.mask import KeyBlocks, Mask
from cute_core.attention.numbers import Numbers
from cute_core.attention.sequences import entry
from cute_core.attention.variants.arguments import ANY_PLACE, Arguments, Place
from cute_core.device.rows import Rows
from cute_core.device.tma import TokenTiles
from cute_core.fast_math import Divisor, clamp, divide, maximum, select
from cute_schedulers import Order, WorkTile

from ..block_lists.params import STEP_WORDS, Entry, Lists
from .scratch import Scratch


class Step(Record):
    """A block of queries of one head."""

    head: int
    block: int
    # With a block mask: its place in the tile's list, and what stands there.
    place: int | None = None
    entry: Entry | None = None


class Tile(Record):
    """A block of keys, and the queries that see it.

    Keys count from the request's first that a query sees, and queries likewise.
    """

    active: bool
    blocks: KeyBlocks  # the blocks of queries that see it
    head: int  # its first query head
    end_head: int  # one past its last; equal to `head` if no query sees it
    queries: Span
    row: int  # the scratch row of query 0
    semaphore: int  # the semaphore of query block 0
    keys: Span  # its capacity includes the `unseen` keys, which lie before its offset
    unseen: int
    key: int  # its first key
    key_head: int
    grad_head: int
    place: Place | None = None  # for a variant
    step_list: int | None = None  # its slot, if `blocks.first` and `last` are places in a list
    seen: Entry | None = None  # the states of all its entries together

    @property
    def shift(self) -> Any:
        """The position of query 0 among the keys."""
        return self.keys.length - self.queries.length

    @property
    def steps(self) -> Any:
        return (self.end_head - self.head) * (self.blocks.last - self.blocks.first + 1)

    def token_of(self, key: Any) -> Any:
        """A key's token. Keys past the end stand for the unseen ones, which need zeros too."""
        return self.keys.offset + select(
            key + self.unseen < self.keys.capacity, key, key - self.keys.capacity
        )


def any_tile(variant: str, block_sparse: bool) -> Tile:
    """A placeholder with the fields of this kernel's tiles, for reading one from shared memory."""
    span = Span(0, 0, 0, 0)
    place = ANY_PLACE if variant else None
    tile = Tile(False, KeyBlocks(0, 0, 0, 0, 0), 0, 0, span, 0, 0, span, 0, 0, 0, 0, place)
    return tile.replace(step_list=0, seen=Entry(0)) if block_sparse else tile


class Target(Record):
    """Where dK or dV goes: the gradient itself, or GQA's partial results.

    Which tensor a pointer names is compiled in, so both are passed.
    """

    rows: Rows  # the gradient's start, and the strides of whichever is written
    partial: Address

    def chosen(self, is_partial: Any) -> Rows:
        return self.rows.replace(start=select(is_partial, self.partial, self.rows.start))


class Params(Record):
    q: TokenTiles
    k: TokenTiles
    v: TokenTiles
    grad_out: TokenTiles
    grad_k: Target
    grad_v: Target
    key_dim: int
    value_dim: int
    # Both scales equal the forward kernel's to the bit, so that huge scores do too.
    scale: float
    log2_scale: float  # times log2(e)
    mask: Mask
    queries: Sequences
    keys: Sequences
    key_starts: Address
    pack: int  # query heads that a tile goes through
    packs: Divisor  # tiles that share a key head
    order: Any  # an `Order`; with a block mask, `ByCost`
    ragged_order: Order | None  # used instead if the keys are varlen, and there is no block mask
    scratch: Scratch
    variant: Arguments | None
    first_channel: int | None  # of the gradients, if the config is sliced
    step_lists: Lists | None
    sink: Numbers | None  # with `scratch.sink_sums`

    @property
    def transposed_mask(self) -> Mask:
        """Which queries see a key, if its position is counted in queries."""
        return Mask(self.mask.right, self.mask.left)

    @property
    def targets(self) -> tuple[Rows, Rows]:
        """Where a tile writes dK and dV."""
        is_partial = self.packs.value > 1
        return self.grad_k.chosen(is_partial), self.grad_v.chosen(is_partial)

    def tile(self, work: WorkTile, covered: Any, tile_n: int, tile_m: int, job: Any) -> Tile:
        queries = self.queries.read(work.batch)
        stored = self.keys.read(work.batch, covered)
        padding = entry(self.key_starts, work.batch, work.batch < self.keys.batch, 0)
        keys = self.mask.visible(queries, stored, padding)
        # A block mask's blocks count from the request's first query.
        seeing = self.transposed_mask.visible(keys, queries) if job is None else queries
        key = work.block * tile_n
        used = select(work.valid, clamp(keys.length - key, 0, tile_n), 0)
        position = key + seeing.length - keys.length
        blocks = self.transposed_mask.blocks(position, used, seeing.length, tile_m)
        if job is not None:
            blocks = blocks.listed(job.cost)
        row = seeing.batch * self.queries.tokens + seeing.offset
        head = work.head * self.pack
        length = stored.length - clamp(padding, 0, stored.length)
        place = Place(work.batch, queries.length, length, length - keys.length)
        return Tile(
            active=True,
            blocks=blocks.replace(last_whole=select(used < tile_n, -1, blocks.last_whole)),
            head=head,
            end_head=head + select(blocks.end > 0, self.pack, 0),
            queries=seeing,
            row=row,
            semaphore=divide(row, tile_m)[0] + work.batch,
            keys=keys.replace(capacity=select(work.valid, stored.capacity, 0)),
            unseen=stored.length - keys.length,
            key=key,
            key_head=self.packs.divide(work.head)[0],
            grad_head=work.head,
            place=None if self.variant is None else place,
            step_list=None if job is None else job.slot,
            seen=None if job is None else Entry(job.flags),
        )

    def first_step(self, tile: Tile) -> Step:
        return self._step(tile, tile.head, tile.blocks.last)

    def step_after(self, tile: Tile, step: Step) -> Step:
        """Queries go last first, so that a head's tiles start together."""
        place = step.block if step.place is None else step.place
        wraps = place == tile.blocks.first
        place = select(wraps, tile.blocks.last, place - 1)
        return self._step(tile, step.head + select(wraps, 1, 0), place)

    def _step(self, tile: Tile, head: Any, place: Any) -> Step:
        if self.step_lists is None:
            return Step(head, place)
        entry = Entry(
            self.step_lists.read(tile.step_list, place * STEP_WORDS, head < tile.end_head)
        )
        return Step(head, entry.block, place, entry)

    def semaphore_value(self, tile: Tile, step: Any, query: Any, tile_n: int) -> Any:
        """How many earlier key blocks add to the step's block, which starts at `query`."""
        if self.step_lists is not None:
            return self.step_lists.read(tile.step_list, step.place * STEP_WORDS + 1, True)
        first = maximum(self.mask.first_key(query + tile.shift), 0)
        return divide(tile.key, tile_n)[0] - divide(first, tile_n)[0]
