"""Every tile choice, by compute capability. `benchmarks/tune.py` times the alternatives."""

from typing import NamedTuple, TypeVar

T = TypeVar("T")


class LogitsTile(NamedTuple):
    keys: int  # rows of a product
    warps: int
    stages: int
    resident: int  # programs that share an SM


class TopkTile(NamedTuple):
    longest_whole: int  # of a row that is not cut into parts: their launch costs 1.2 µs
    fewest_parts: int  # with fewer SMs for each row, it is never cut
    ahead: int  # the columns that come into L2 during the sample, if each row has an SM
    crowded_ahead: int  # and otherwise


class Stages(NamedTuple):
    """The lengths of Blackwell's rings. Each is a power of two."""

    q: int
    k: int
    scores: int


class Registers(NamedTuple):
    """Of a thread in Blackwell's warp groups."""

    sums: int
    loaders: int  # the MMA's warp too


SM90_PAGED_KEYS = 64  # the rows of a warp group's MMA
#: By a product's most columns, tokens x heads. More pages in flight were slower.
SM90_PAGED = {
    64: LogitsTile(SM90_PAGED_KEYS, 4, 2, 3),
    128: LogitsTile(SM90_PAGED_KEYS, 4, 2, 3),
    256: LogitsTile(SM90_PAGED_KEYS, 4, 2, 2),
}
#: For the Triton kernel. A tile takes two stages, as its page id is fetched as far ahead of it as
#: it is ahead of the product.
PORTABLE_PAGED = {
    64: LogitsTile(64, 4, 5, 4),
    128: LogitsTile(64, 4, 5, 3),
    256: LogitsTile(64, 4, 7, 2),
}
SM90_RAGGED = {128: LogitsTile(64, 4, 4, 3), 256: LogitsTile(64, 4, 4, 2)}
#: Likewise by columns: as many as fit 227 KiB of shared memory and 512 columns of tensor memory.
SM100_STAGES = {64: Stages(4, 8, 4), 128: Stages(4, 8, 4), 256: Stages(2, 8, 2)}
SM100_TILE_KEYS = 128  # the MMA's rows: all the lanes of tensor memory
#: Prefill's sums keep more tokens' rows in registers, and decode's loaders more addresses.
SM100_PAGED_REGISTERS = Registers(sums=224, loaders=56)
SM100_RAGGED_REGISTERS = Registers(sums=232, loaders=40)
TOPK = dict.fromkeys((90, 100), TopkTile(65536, 4, 65536, 16384))


def has_tmem(capability: int) -> bool:
    """Whether products land in tensor memory."""
    return capability // 10 in (10, 11)


def has_large_shared_memory(capability: int) -> bool:
    """227 KiB for a program. Those of compute capability 12 give it 99."""
    return capability == 90 or has_tmem(capability)


def choose(table: dict[int, T], capability: int) -> T:
    return table[100 if has_tmem(capability) else 90]


def registers(warps: int, resident: int) -> int:
    """A thread's share of an SM's."""
    return min(255, 65536 // (32 * warps * resident) // 8 * 8)
