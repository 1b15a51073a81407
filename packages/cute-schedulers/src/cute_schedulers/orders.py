"""Orders: which tile each index stands for, when all requests have the same number of blocks."""

from abc import ABC, abstractmethod
from typing import Any

from cute_core import Record, Static
from cute_core.fast_math import Divisor, ceil_div, clamp, divide, maximum, minimum, on_host

from .tiles import Cursor, WorkTile

#: Indices are 32-bit, and a dispatch looks up to one grid past the last.
MAX_TILES = (1 << 31) - (1 << 16)


class Order(Record, ABC):
    """For annotations. Only a `Scheduler` calls its methods, and they may change."""

    size: int  # at least the number of indices, unless ragged requests overlap
    cluster: Static[int]  # this many consecutive indices are adjacent blocks of one head

    @abstractmethod
    def locate(self, index: Any, cursor: Cursor) -> Cursor:
        """`cursor` moved on to `index`, which is no smaller than the one it was at."""

    def is_last(self, index: Any) -> Any:
        """Where `size` CTAs are launched, the last takes any further indices, one by one."""
        return index >= self.size - self.cluster


def check_counts(lowest: int, **counts: Any) -> None:
    for name, count in counts.items():
        if on_host(count) and not lowest <= count <= MAX_TILES:
            raise ValueError(f"{name} must be from {lowest} to {MAX_TILES}, got {count}")


def group_size(heads: Any, fitting: Any) -> Any:
    """Heads per group: at most `fitting`, and even enough that the last group is no runt."""
    heads = maximum(heads, 1)
    return ceil_div(heads, ceil_div(heads, clamp(fitting, 1, heads)))


def block_and_head(index: Any, blocks: Any, heads: Any, group: Any) -> tuple[Any, Any]:
    """Go group by group of heads; in a group, block by block; for a block, head by head."""
    groups_before, within = divide(index, maximum(blocks * group, 1))
    first_head = groups_before * group
    block, head = divide(within, clamp(heads - first_head, 1, group))
    return block, first_head + head


class GroupedOrder(Order):
    """The order behind `linear`, `longest_first` and `backward`."""

    blocks: int
    columns: int  # batch x heads x splits
    group: int  # columns that go through their blocks together
    heads: Divisor
    splits: Divisor
    descending: Static[bool]

    def locate(self, index: Any, cursor: Cursor) -> Cursor:
        cluster, rank = divide(index, self.cluster)
        clusters = ceil_div(self.blocks, self.cluster)
        step, column = block_and_head(cluster, clusters, self.columns, self.group)
        block = (clusters - 1 - step if self.descending else step) * self.cluster + rank
        batch_head, split = self.splits.divide(column)
        batch, head = self.heads.divide(batch_head)
        active = index < self.size
        tile = WorkTile(block, head, batch, split, active & (block < self.blocks))
        return cursor.replace(tile=tile, active=active, _index=index)


def _grouped(
    blocks: int, heads: int, batch: int, splits: int, cluster: int, fitting: int, descending: bool
) -> Order:
    check_counts(0, blocks=blocks, heads=heads, batch=batch)
    check_counts(1, splits=splits, cluster=cluster)
    columns = batch * heads * splits
    size = ceil_div(blocks, cluster) * cluster * columns
    check_counts(0, tiles=size)
    group = group_size(batch * heads, fitting) * splits
    divisors = Divisor.of(maximum(heads, 1)), Divisor.of(splits)
    return GroupedOrder(size, cluster, blocks, columns, group, *divisors, descending)


def _fitting(head_bytes: int, l2_bytes: int) -> int:
    return minimum(l2_bytes // maximum(head_bytes, 1), MAX_TILES)


def linear(blocks: int, heads: int, batch: int, *, splits: int = 1, cluster: int = 1) -> Order:
    """Head after head, each from its first block to its last."""
    return _grouped(blocks, heads, batch, splits, cluster, 1, descending=False)


def longest_first(
    blocks: int,
    heads: int,
    batch: int,
    *,
    head_bytes: int,
    l2_bytes: int,
    splits: int = 1,
    cluster: int = 1,
) -> Order:
    """Last query block first, as a causal mask makes it the longest.

    That holds within each group of heads whose keys and values, `head_bytes` a head, fit in
    `l2_bytes`. Groups run across requests, and the last may be smaller.
    """
    fitting = _fitting(head_bytes, l2_bytes)
    return _grouped(blocks, heads, batch, splits, cluster, fitting, descending=True)


def backward(
    blocks: int,
    heads: int,
    batch: int,
    *,
    head_bytes: int,
    l2_bytes: int,
    cluster: int = 1,
    descending: bool = False,
) -> Order:
    """`longest_first` over key blocks, where the first block is the longest.

    `head_bytes` counts what a head streams: queries, output gradients and their accumulator.
    `descending` starts from the last key block, for kernels that must add gradients in that order.
    """
    return _grouped(blocks, heads, batch, 1, cluster, _fitting(head_bytes, l2_bytes), descending)
