"""How two engines share a GPU and a host whose speed may change by half within seconds.

Each one's best run would compare different moments. So a run is compared only with the other
engine's runs just before and after it. A change of pace then spoils one such pair, or two in
opposite directions, and the pair with the median ratio counts.
"""

from collections.abc import Callable
from itertools import pairwise
from time import monotonic
from typing import NamedTuple

from .report import Run

_AGREEMENT = 0.05  # between a pair's ratio and the median


class Pair(NamedTuple):
    default: Run
    ours: Run

    @property
    def speed(self) -> float:
        return self.default.seconds / self.ours.seconds


def take_turns(turn: Callable[[], Pair], *, fewest: int, seconds: float) -> Pair:
    """`turn` runs the default, then ours. Up to twice the fewest turns settle a disagreement."""
    end = monotonic() + seconds
    turns = [turn()]
    while True:
        across = [Pair(b.default, a.ours) for a, b in pairwise(turns)]
        pairs = sorted(turns + across, key=lambda pair: pair.speed)
        median = pairs[len(pairs) // 2]
        agreeing = sum(abs(pair.speed / median.speed - 1) <= _AGREEMENT for pair in pairs)
        wanted = fewest if 2 * agreeing > len(pairs) else 2 * fewest
        if len(turns) >= wanted and monotonic() >= end:
            return median
        turns.append(turn())
