"""The deal of sparse tiles to workers, on Python ints."""

import random
from collections import defaultdict

import pytest

from cute_schedulers.static_split import SPLIT_ROUNDS, static_split


def shares_of(schedule):
    turns = range(schedule.rounds + SPLIT_ROUNDS)
    found = ((w, schedule.split(w, turn)) for w in range(schedule.workers) for turn in turns)
    return [(worker, split) for worker, split in found if split.valid]


@pytest.mark.parametrize("seed", range(4))
def test_every_block_is_dealt_once_and_fairly(seed):
    rng = random.Random(seed)
    for _ in range(60):
        workers, overhead = rng.choice([1, 3, 66, 74, 132]), rng.randint(1, 3)
        tiles, blocks = rng.randint(1, 3 * workers), rng.choice([1, 2, 7, 32, 33, 500])
        schedule = static_split(tiles, blocks, workers, overhead, False)
        by_tile, loads, slots = defaultdict(list), defaultdict(int), []
        for worker, split in shares_of(schedule):
            by_tile[split.tile].append(split)
            loads[worker] += split.stop - split.first
            slots += [split.first_slot + split.index] * (split.count > 1)
        assert schedule.workers <= workers and sorted(by_tile) == list(range(tiles))
        for shares in by_tile.values():
            assert [b for x in shares for b in range(x.first, x.stop)] == list(range(blocks))
            assert [(x.index, x.count, x.first_slot) for x in shares] == [
                (i, len(shares), shares[0].first_slot) for i in range(len(shares))
            ]
        assert len(set(slots)) == len(slots) and all(0 <= x < schedule.slots for x in slots)
        assert max(loads.values()) <= -(-tiles * blocks // workers) + 3 * overhead + 1


def test_whole_tiles_need_no_slots():
    schedule = static_split(5, 32, 132, 3, True)
    assert not schedule.splits and schedule.slots == 0
    assert [(w, x.tile, x.first, x.stop) for w, x in shares_of(schedule)] == [
        (i, i, 0, 32) for i in range(5)
    ]
