"""The decode steps' stream-K, whose search exists only in a kernel."""

import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from cutlass import Int32, cute

import cute_schedulers
from cute_core import Address, Record, Sequences
from cute_core.attention.keys import Keys
from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.device.pipeline import shared_start
from cute_core.fast_math import WARP_SIZE, ceil_div
from cute_core.runtime.spec import Block, Pointer, Spec
from cute_schedulers import proportional_search
from cute_schedulers.proportional import SCRATCH_BYTES, Proportional, Workers, slot_of
from support.memory import array

WARPS, TILE_TOKENS, BLOCK_KEYS, OVERHEAD = 2, 4, 16, 2
FIELDS, MOST_SPLITS = 7, 2000


class Params(Record):
    count: Address
    splits: Address
    line: Proportional


def make_params(batch=1, tokens=1, workers=1, shortest=1, most_tokens=UNBOUNDED, **fields):
    keys = Sequences(batch, UNBOUNDED - 1, seqused=Pointer("lengths"))
    line = Proportional.of(
        Sequences(batch, tokens, Pointer("starts")),
        Keys(keys, starts=None, mask=Mask(), run=None),
        block_keys=BLOCK_KEYS,
        tile_tokens=TILE_TOKENS,
        most_tokens=most_tokens,
        workers=Workers(workers, if_equal=0, aligned_share=0, aligned_slack=0).replace(**fields),
        overhead=OVERHEAD,
        shortest=shortest,
        warps=WARPS,
    )
    return Params(Pointer("count"), Pointer("splits"), line)


@dataclass(frozen=True)
class ListSplits(Spec):
    @property
    def block(self):
        return Block(WARPS * WARP_SIZE, SCRATCH_BYTES * WARPS)

    def example(self):
        return make_params()

    def trace(self, params):
        list_splits(params)

    @classmethod
    def sources(cls):
        return *super().sources(), Path(cute_schedulers.__file__).parent


@cute.jit
def list_splits(params):
    worker = cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()
    search = proportional_search.begin(params.line, worker, shared_start(), WARPS)
    while search.active:
        search, split = search.next(params.line, worker)
        if split.valid & (cute.arch.lane_idx() == 0):
            append(params, worker, split)


def append(params, worker, split):
    row = cute.arch.atomic_add(array(Int32, params.count).iterator, Int32(1))
    fields = split.request, split.tile, worker, split.index, split.count, split.first, split.stop
    for i, value in enumerate(fields):
        array(Int32, params.splits)[row * FIELDS + i] = value


def splits_by_tile(target, queries, keys, **options):
    """(worker, index, count, first, stop) of each split, in order, by (request, tile)."""
    params = make_params(len(keys), sum(queries), **options)
    values = {"starts": [0, *accumulate(queries)], "lengths": keys, "count": [0]}
    values["splits"] = np.zeros((MOST_SPLITS, FIELDS))
    arrays = {name: target.array(np.array(x, np.int32)) for name, x in values.items()}
    target.launch(
        ListSplits(target.arch), ceil_div(params.line.workers.count, WARPS), params, **arrays
    )
    found = defaultdict(list)
    for row in sorted(arrays["splits"].numpy()[: arrays["count"].numpy()[0]].tolist()):
        found[tuple(row[:2])].append(row[2:])
    return found


@pytest.mark.one_arch
def test_every_block_once_and_no_slot_twice(target):
    for seed in range(1000 if target.is_gpu else 10):
        rng = random.Random(seed)
        batch, longest = rng.choice([1, 3, 32, 33, 150]), rng.choice([4, 12, 29])
        choices = [0, 1, 1, 1, 4] + [5, 30] * (seed % 2)
        queries = [rng.choice(choices) for _ in range(batch)]
        keys = [int(2 ** rng.uniform(-1, longest)) for _ in range(batch)]
        most_tokens = rng.choice([5, UNBOUNDED])
        if seed % 5 == 4:
            queries, keys = [1] * batch, keys[:1] * batch
        workers = rng.choice([1, 5, 16, 1056 if target.is_gpu else 33]) + rng.choice([0, batch])
        options = {"workers": workers, "shortest": rng.choice([1, 8]), "most_tokens": most_tokens}
        options |= {"if_equal": rng.randint(0, workers), "aligned_share": rng.choice([40, 900])}
        found = splits_by_tile(target, queries, keys, aligned_slack=900, **options)

        taken = ((i, n) for i, n in enumerate(queries) if n <= most_tokens)
        assert set(found) == {(i, j) for i, n in taken for j in range(ceil_div(n, TILE_TOKENS))}
        slots = []
        for (request, _), splits in found.items():
            lead, count = splits[0][0], len(splits)
            assert [x[:3] for x in splits] == [[lead + i, i, count] for i in range(count)]
            assert [0, *(x[4] for x in splits)] == [
                *(x[3] for x in splits),
                ceil_div(keys[request], BLOCK_KEYS),
            ]
            assert all(x[3] <= x[4] for x in splits)
            slots += [slot_of(lead, i) for i in range(count)] * (count > 1)
        assert len(set(slots)) == len(slots) and all(0 <= x < 2 * workers for x in slots)


@pytest.mark.one_arch
def test_ragged_requests_are_balanced_and_equal_ones_stay_whole(target):
    keys, loads = [40_000, 100, 9000, 3, 20_000], defaultdict(int)
    for splits in splits_by_tile(target, [1] * 5, keys, workers=12).values():
        for worker, _, _, first, stop in splits:
            loads[worker] += stop - first
    assert max(loads.values()) < 1.15 * sum(keys) / BLOCK_KEYS / 12

    found = splits_by_tile(target, [1] * 12, [1000] * 12, workers=15, if_equal=6)
    assert [[x[0] for x in splits] for splits in found.values()] == [[i // 2] for i in range(12)]


@pytest.mark.one_arch
@pytest.mark.parametrize("padding", [0, 30])
def test_a_small_step_gives_no_worker_a_second_split(target, padding):
    def splits(keys):
        """How many each request has, and whether they all go to different workers."""
        keys, queries = [0] * padding + keys, [0] * padding + [1] * len(keys)
        options = {"workers": padding + 12, "aligned_share": 1200 // (padding + 12)}
        found = splits_by_tile(target, queries, keys, aligned_slack=30, **options).values()
        workers = [split[0] for tile in found for split in tile]
        return [len(tile) for tile in found], len(set(workers)) == len(workers)

    assert splits([1600, 90, 700, 10, 300]) == ([5, 1, 3, 1, 2], True)
    # Stream-K takes a large step, and one whose longest request no spare worker could share.
    assert not splits([16000, 900, 7000, 100, 3000])[1]
    assert not splits([6000] + [50] * 11)[1]
