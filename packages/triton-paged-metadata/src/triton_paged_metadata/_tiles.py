"""Every tile choice, by compute capability. `benchmarks/tune.py` times the alternatives."""

from typing import NamedTuple, TypeVar

T = TypeVar("T")


class LogitsTile(NamedTuple):
    keys: int  # rows of a product
    columns: int  # at most: tokens x heads
    warps: int
    stages: int
    resident: int  # programs that share an SM


class TopkTile(NamedTuple):
    warps: int
    loads: int  # that a thread has in flight
    resident: int


PAGED = {90: LogitsTile(64, 128, 4, 7, 4), 100: LogitsTile(128, 64, 4, 5, 3)}
RAGGED = {90: LogitsTile(64, 256, 4, 4, 2), 100: LogitsTile(128, 64, 4, 3, 3)}
TOPK = {90: TopkTile(16, 32, 2), 100: TopkTile(16, 32, 2)}


def choose(table: dict[int, T], capability: int) -> T:
    return table[100 if capability // 10 == 10 else 90]


def registers(warps: int, resident: int) -> int:
    """A thread's share of an SM's."""
    return min(255, 65536 // (32 * warps * resident) // 8 * 8)
