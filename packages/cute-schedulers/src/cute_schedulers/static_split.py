"""A static split-KV schedule for tiles of equal length. It runs on Python ints too.

Whole rounds come first, in which neighbours take neighbouring tiles and so share keys through L2.
The tiles that are left over are laid end to end, and each worker takes an equal stream-K range.
"""

from typing import Any

from cute_core import Record
from cute_core.fast_math import Divisor, maximum, minimum, select
from cute_core.runtime.specialize import opaque

#: A range is no longer than a tile, so it meets at most two.
SPLIT_ROUNDS = 2


class Split(Record):
    """A KV split: key blocks `first` to `stop - 1` of a tile."""

    valid: bool
    tile: int
    first: int
    stop: int
    index: int  # among the tile's splits
    # The tile's splits; with more than one, each leaves a partial result in a slot.
    count: int
    first_slot: int  # the workspace slot of split 0; the others follow


class StaticSplit(Record):
    workers: int
    rounds: int
    left_over: int
    blocks: int
    length: Divisor  # a tile's length in key blocks, padded so that ranges end where it does
    range_length: Divisor

    @property
    def splits(self) -> Any:
        return self.range_length.value < self.blocks

    @property
    def slots(self) -> Any:
        return select(self.splits, SPLIT_ROUNDS * self.workers, 0)

    def split(self, worker: Any, turn: Any) -> Split:
        """The worker's work in round `turn`, from 0 to `rounds + SPLIT_ROUNDS - 1`."""
        whole = turn < self.rounds
        start = worker * self.range_length.value
        number = self.length.divide(start)[0] + maximum(turn - self.rounds, 0)
        origin = number * self.length.value
        first = maximum(start - origin, 0)
        stop = minimum(start + self.range_length.value - origin, self.blocks)
        first_owner, last_owner = (
            self.range_length.divide(x)[0] for x in (origin, origin + self.blocks - 1)
        )
        return Split(
            valid=whole | (number < self.left_over) & (first < stop),
            tile=minimum(turn, self.rounds) * self.workers + select(whole, worker, number),
            first=select(whole, 0, first),
            stop=select(whole, self.blocks, stop),
            index=select(whole, 0, worker - first_owner),
            count=select(whole, 1, last_owner - first_owner + 1),
            first_slot=first_owner + number,
        )


@opaque
def _cut(tiles: int, blocks: int, workers: int, overhead: int) -> tuple[int, int]:
    """The quickest range length, and a tile's padded length. Each split costs all a little."""
    least = -(-blocks // (workers // tiles))
    even = -(-tiles * blocks // workers)
    times = {(blocks, blocks): blocks - 1.0}  # no split, which spares the combine kernel
    for range_length in range(least, min(least + overhead, blocks)):
        splits = -(-blocks // range_length)
        times[range_length, splits * range_length] = (
            range_length + overhead * tiles * splits / workers
        )
    times.setdefault((even, blocks), even + overhead * (2 + tiles / workers))
    return min(times, key=times.__getitem__)


def static_split(tiles: int, blocks: int, workers: int, overhead: int, whole: bool) -> StaticSplit:
    """A schedule for up to so many `workers`. `overhead` is what a split costs, in key blocks."""
    rounds, left_over = divmod(tiles, workers)
    cuts = left_over and not whole
    range_length, length = _cut(left_over, blocks, workers, overhead) if cuts else (blocks, blocks)
    used = workers if rounds else -(-left_over * length // range_length)
    return StaticSplit(
        used, rounds, left_over, blocks, Divisor.of(length), Divisor.of(range_length)
    )
