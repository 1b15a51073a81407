"""Block lists in the workspace, and what the kernels that write them are given."""

from typing import Any

from cute_core import Address, Record, Sequences, Span
from cute_core.attention.keys import Keys
from cute_core.attention.sequences import entry
from cute_core.attention.variants.arguments import Arguments
from cute_core.device.rows import Rows
from cute_core.fast_math import WARP_SIZE, Divisor, select
from cute_core.record import Long
from cute_schedulers import Order

WARPS = 4  # in a CTA of these kernels; each has a list or a block of its own
THREADS = WARPS * WARP_SIZE
#: An entry is a block's number above so many bits of state: `LISTED` and `FULL`, for the first half
#: of its keys, and one bit higher for the second. Only a CTA pair's halves can differ.
STATE_BITS = 4
LISTED, FULL = 1, 4
#: A warp's bitmap in shared memory holds the states of so many key blocks at a time.
BITMAP_BLOCKS = 4096
BITMAP_BYTES = BITMAP_BLOCKS * STATE_BITS // 8
#: In a step list, an entry is followed by how many earlier key blocks have the same step.
STEP_WORDS = 2
#: The states in a table of blocks.
HIDDEN, PARTIAL, WHOLE = 0, 1, 2


class Entry(Record):
    word: int

    @property
    def block(self) -> Any:
        return self.word >> STATE_BITS

    def is_listed(self, half: Any = 0) -> Any:
        return self.word >> half & LISTED != 0

    def is_partial(self, half: Any = 0) -> Any:
        return self.word >> half & FULL == 0


class Lists(Record):
    """Lists of equal capacity, each in a *slot*."""

    start: Address
    width: int  # in words

    def address(self, slot: Any, word: Any) -> Any:
        """In a kernel."""
        from cutlass import Int64

        return self.start + (Int64(slot) * Int64(self.width) + Int64(word)) * 4

    def read(self, slot: Any, word: Any, wanted: Any) -> Any:
        """In a kernel. Unless `wanted`, 0."""
        from cute_core.ptx import TYPES, load_global

        return load_global(self.address(slot, word), [TYPES["i32"](0)], wanted)[0]


class KeyLists(Record):
    """The key blocks of each of the mask's query blocks and heads, for each request."""

    lists: Lists
    counts: Address
    block_queries: Divisor
    rows: int  # a request's query blocks, as far as the mask goes
    by_token: bool  # its rows are the tokens of a ragged tensor instead
    heads: int
    group: Divisor  # query heads for each of those

    def slot(self, request: Any, queries: Span, block: Any, head: Any) -> Any:
        row = block + select(self.by_token, queries.offset, request * self.rows)
        return row * self.heads + head

    def count(self, slot: Any, wanted: Any) -> Any:
        return entry(self.counts, slot, wanted, 0)

    def lacks_rows(self, queries: Span) -> Any:
        """Whether the request has queries beyond the mask's."""
        return (queries.length > 0) & (
            self.block_queries.divide(queries.length - 1)[0] >= self.rows
        )


class Given(Record):
    """One kind of the user's lists. Their rows stand in for tokens. Strides are in bytes."""

    counts: Rows
    indices: Rows
    entry_stride: Long
    width: int


class KeyListParams(Record):
    order: Order  # of the query blocks
    queries: Sequences
    keys: Keys
    partial: Given
    full: Given
    block_keys: Divisor  # the mask's
    tile_n: Divisor  # the kernel's
    halves: int  # of the kernel's key blocks, in one of the mask's
    target: KeyLists
    for_any_request: bool  # the order has tokens but no requests, so no list is cut to its keys
    jobs: Address
    writes_jobs: bool  # not for an attention kernel that has another scheduler


class StepListParams(Record):
    order: Order  # of the key blocks
    queries: Sequences
    keys: Sequences
    source: KeyLists
    tile_m: Divisor
    steps_per_row: int
    target: Lists  # a slot for each index of the order
    jobs: Address


class ClassifyParams(Record):
    order: Order  # its splits are the key blocks
    queries: Sequences
    keys: Sequences
    block_queries: int
    block_keys: int
    states: Address  # uint8, by request, head, query block and key block
    variant: Arguments
