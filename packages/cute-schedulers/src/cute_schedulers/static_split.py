"""Deals tiles of equal length to the workers. It runs on Python ints too.

Whole rounds come first, in which neighbours take neighbouring tiles and so share keys through L2.
The tiles that are left over are laid end to end, and each worker takes an equal stretch.
"""

from typing import Any

from cute_core import Record
from cute_core.fast_math import Divisor, maximum, minimum, select

#: A stretch is no longer than a tile, so it meets at most two.
SPLIT_ROUNDS = 2


class Split(Record):
    """Key blocks `first` to `stop - 1` of a tile."""

    valid: bool
    tile: int
    first: int
    stop: int
    index: int  # among the tile's shares
    count: int  # of those; with more than one, each leaves its result in a slot
    first_slot: int  # that of share 0; the others follow


class StaticSplit(Record):
    workers: int
    rounds: int
    left_over: int
    blocks: int
    length: Divisor  # of a tile on the line, with padding that lets stretches end where it does
    stretch: Divisor

    @property
    def splits(self) -> Any:
        return self.stretch.value < self.blocks

    @property
    def slots(self) -> Any:
        return select(self.splits, SPLIT_ROUNDS * self.workers, 0)

    def split(self, worker: Any, turn: Any) -> Split:
        """For turns from 0 to `rounds + SPLIT_ROUNDS - 1`."""
        whole, start = turn < self.rounds, worker * self.stretch.value
        number = self.length.divide(start)[0] + maximum(turn - self.rounds, 0)
        origin = number * self.length.value
        first = maximum(start - origin, 0)
        stop = minimum(start + self.stretch.value - origin, self.blocks)
        opener, closer = (self.stretch.divide(x)[0] for x in (origin, origin + self.blocks - 1))
        return Split(
            valid=whole | (number < self.left_over) & (first < stop),
            tile=minimum(turn, self.rounds) * self.workers + select(whole, worker, number),
            first=select(whole, 0, first),
            stop=select(whole, self.blocks, stop),
            index=select(whole, 0, worker - opener),
            count=select(whole, 1, closer - opener + 1),
            first_slot=opener + number,
        )


def _cut(tiles: int, blocks: int, workers: int, overhead: int) -> tuple[int, int]:
    """The quickest stretch, and a tile's length. Each share costs all workers a little."""
    least, even = -(-blocks // (workers // tiles)), -(-tiles * blocks // workers)
    times = {(blocks, blocks): blocks - 1.0}  # for the combine kernel that it spares
    for stretch in range(least, min(least + overhead, blocks)):
        shares = -(-blocks // stretch)
        times[stretch, shares * stretch] = stretch + overhead * tiles * shares / workers
    times.setdefault((even, blocks), even + overhead * (2 + tiles / workers))
    return min(times, key=times.__getitem__)


def static_split(tiles: int, blocks: int, workers: int, overhead: int, whole: bool) -> StaticSplit:
    """For up to so many `workers`. `overhead` is what a share costs, in key blocks."""
    rounds, left_over = divmod(tiles, workers)
    cuts = left_over and not whole
    stretch, length = _cut(left_over, blocks, workers, overhead) if cuts else (blocks, blocks)
    used = workers if rounds else -(-left_over * length // stretch)
    return StaticSplit(used, rounds, left_over, blocks, Divisor.of(length), Divisor.of(stretch))
