"""Every order under every dispatch, on Python ints and in a kernel."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import pytest
from cutlass import Int32, cute

import cute_schedulers as cs
from cute_core import Address, Record, Sequences
from cute_core.device.pipeline import shared_start
from cute_core.runtime.spec import Block, Pointer, Spec
from support.memory import array

ORDERS = ["linear", "longest_first", "backward", "backward_descending", "ragged", "ragged_longest"]
DISPATCHES = ["single", "strided", "atomic", "launch_control"]
MOST_BLOCKS = 16


def make(order, dispatch, seed, memory=lambda slot, values: values, cluster=None):
    """A random scheduler, and all its tiles as (block, head, batch, split)."""
    rng = random.Random(seed)
    heads, splits = rng.randint(1, 5), 1 if "backward" in order else rng.choice([1, 1, 3])
    l2 = {"l2_bytes": rng.choice([0, 25, 70, 10**12])}
    if "ragged" in order:
        lengths = [
            rng.choice([0, 0, 0, 1, 7, 8, 9, 16]) for _ in range(rng.choice([1, 31, 32, 70]))
        ]
        used = [rng.randint(-1, length) for length in lengths] if rng.random() < 0.5 else None
        starts = memory(1, list(accumulate(lengths, initial=0)))
        queries = Sequences(len(lengths), sum(lengths), starts, memory(2, used) or 0)
        pack, longest = rng.choice([1, 5, 12]), order == "ragged_longest"
        made = cs.ragged(queries, heads, 32, pack=pack, splits=splits, longest_first=longest, **l2)
        blocks = [-(-max(length, 0) * pack // 32) for length in used or lengths]
    else:
        blocks = [rng.randint(1, 7)] * rng.randint(1, 4)
        options = {"cluster": cluster or (1 if dispatch == "atomic" else rng.choice([1, 2, 4]))}
        options |= {} if order == "linear" else {"head_bytes": 10, **l2}
        options |= (
            {"descending": "descending" in order} if "backward" in order else {"splits": splits}
        )
        made = getattr(cs, order.removesuffix("_descending"))(
            blocks[0], heads, len(blocks), **options
        )
    ctas = rng.choice([1, 3, 4, 13])
    how = {
        "single": cs.Single(),
        "launch_control": cs.LaunchControl(),
        "strided": cs.Strided(ctas),
        "atomic": cs.Atomic(ctas, memory(3, [0])),
    }
    tiles = [
        (block, head, batch, split)
        for batch, count in enumerate(blocks)
        for block, head, split in product(range(count), range(heads), range(splits))
    ]
    return cs.Scheduler(made, how[dispatch]), tiles


def coordinates(tile):
    return tile.block, tile.head, tile.batch, tile.split


def sequence(order):
    return [(t.block, t.head) for _, t in cs.Scheduler(order, cs.Strided(1)).play()]


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize("order", ORDERS)
def test_each_tile_once(order, dispatch):
    for seed in range(12 if "ragged" in order else 60):
        scheduler, tiles = make(order, dispatch, seed)
        assert Counter(coordinates(tile) for _, tile in scheduler.play()) == Counter(tiles)
        assert scheduler.grid % scheduler.order.cluster == 0
        if dispatch in ("strided", "atomic"):
            assert scheduler.grid <= max(scheduler.dispatch.ctas, scheduler.order.cluster)


@pytest.mark.parametrize("order", ["longest_first", "ragged"])
def test_counter_under_any_interleaving(order):
    for seed in range(20):
        (scheduler, tiles), rng, seen = make(order, "atomic", seed), random.Random(seed), []
        waiting = [(cta, None) for cta in range(scheduler.grid)]
        while waiting:
            cta, cursor = waiting.pop(rng.randrange(len(waiting)))
            cursor = scheduler.first(cta) if cursor is None else scheduler.next(cursor, cta)
            if cursor.active:
                seen.append(coordinates(cursor.tile))
                waiting.append((cta, cursor))
        assert Counter(seen) == Counter(tiles)
        assert scheduler.dispatch.counter == [0]


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_overlapping_requests_get_all_their_tiles(dispatch):
    """They have more than `size`. The counter ends at zero even if the offsets change meanwhile."""
    for seed in range(40):
        rng, counter = random.Random(seed), [0]
        starts = [rng.randint(-5, 70) for _ in range(9)]
        queries, how = Sequences(8, 64, starts), make("linear", dispatch, seed)[0].dispatch
        how = how.replace(counter=counter) if dispatch == "atomic" else how
        scheduler = cs.Scheduler(cs.ragged(queries, 2, 4), how)
        blocks = [-(-queries.read(request).length // 4) for request in range(8)]
        tiles = [(b, h, i, 0) for i, n in enumerate(blocks) for b in range(n) for h in range(2)]
        assert Counter(coordinates(tile) for _, tile in scheduler.play()) == Counter(tiles)
        for _ in scheduler.play():
            starts[rng.randrange(9)] = rng.randint(-5, 70)
        assert counter == [0]


def test_linear_goes_head_by_head():
    assert sequence(cs.linear(2, 2, 1)) == [(0, 0), (1, 0), (0, 1), (1, 1)]


def test_longest_first_groups_heads_that_fit_l2():
    expected = [(1, 0), (1, 1), (0, 0), (0, 1), (1, 2), (0, 2)]
    assert sequence(cs.longest_first(2, 3, 1, head_bytes=10, l2_bytes=29)) == expected
    assert sequence(cs.backward(2, 3, 1, head_bytes=10, l2_bytes=29, descending=True)) == expected
    ascending = [(1 - block, head) for block, head in expected]
    assert sequence(cs.backward(2, 3, 1, head_bytes=10, l2_bytes=29)) == ascending


def test_ragged_groups_follow_each_requests_keys():
    queries, keys = Sequences(2, 4, [0, 2, 4]), Sequences(2, 30, [0, 10, 30])
    order = cs.ragged(queries, 2, 1, keys=keys, key_bytes=4, l2_bytes=80, longest_first=True)
    assert sequence(order) == [(1, 0), (1, 1), (0, 0), (0, 1), (1, 0), (0, 0), (1, 1), (0, 1)]


def test_ragged_padding_covers_unused_tokens():
    order = cs.ragged(Sequences(1, 9, [1, 4], [0]), 1, 2, padding=True)
    requests = [tile.batch for _, tile in cs.Scheduler(order, cs.Single()).play()]
    assert requests == [0, 0, 1, 1, 1, 2]


def test_ragged_padding_does_not_reach_back_into_requests():
    queries = Sequences(3, 9, [0, 6, -1, 0])
    scheduler = cs.Scheduler(cs.ragged(queries, 1, 3, padding=True), cs.Single())
    tail = scheduler.first(2)
    assert [tile.batch for _, tile in scheduler.play()] == [0, 0, 3]
    assert queries.read(tail.tile.batch, tail.covered).offset == 6


def test_sharers_get_the_same_tiles():
    scheduler = cs.Scheduler(cs.linear(5, 1, 1), cs.Strided(5), sharers=2)
    assert (scheduler.grid, scheduler.cluster) == (4, 2)
    blocks = [[t.block for cta, t in scheduler.play() if cta == own] for own in range(4)]
    assert blocks == [[0, 3, 4], [0, 3, 4], [1, 2], [1, 2]]


def test_cluster_mates_share_a_head_in_every_round():
    order = cs.backward(5, 3, 2, head_bytes=1, l2_bytes=2, cluster=2, descending=True)
    scheduler = cs.Scheduler(order, cs.Strided(7))
    for cta in range(0, scheduler.grid, 2):
        even, odd = scheduler.first(cta), scheduler.first(cta + 1)
        while even.active:
            assert odd.active
            assert odd.tile == even.tile.replace(
                block=even.tile.block + 1, valid=even.tile.block < 4
            )
            even, odd = scheduler.next(even, cta), scheduler.next(odd, cta + 1)
        assert not odd.active


def test_strided_balances_longest_first():
    work = Counter()
    order = cs.longest_first(8, 1, 1, head_bytes=1, l2_bytes=1)
    for cta, tile in cs.Scheduler(order, cs.Strided(4)).play():
        work[cta] += tile.block + 1
    assert set(work.values()) == {9}


def test_nothing_to_do():
    for order in (cs.linear(0, 2, 2), cs.linear(2, 0, 2), cs.ragged(Sequences(0, 0, [0]), 2, 8)):
        assert list(cs.Scheduler(order, cs.Atomic(4, [0])).play()) == []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cs.linear(-1, 1, 1), "blocks must be"),
        (lambda: cs.linear(1, 1, 1, splits=0), "splits must be"),
        (lambda: cs.linear(2**20, 2**10, 2), "tiles must be"),
        (lambda: cs.ragged(Sequences(1, 1), 1, 0), "block_rows must be"),
        (lambda: cs.Strided(0), "ctas must be"),
        (lambda: cs.Scheduler(cs.linear(2, 1, 1, cluster=2), cs.Atomic(2, [0])).grid, "cluster=1"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


class Params(Record):
    visits: Address
    scheduler: cs.Scheduler


@dataclass(frozen=True)
class CountVisits(Spec):
    order: str
    dispatch: str
    cluster: int
    sharers: int

    @property
    def block(self):
        return Block(32, cs.Scheduler.SCRATCH_BYTES, self.cluster * self.sharers)

    def params(self, seed, memory=lambda slot, values: Pointer(slot)):
        scheduler, tiles = make(self.order, self.dispatch, seed, memory, self.cluster)
        return Params(Pointer(0), scheduler.replace(sharers=self.sharers)), tiles

    def example(self):
        return self.params(0)[0]

    def trace(self, params):
        scheduler = params.scheduler.opened(shared_start())
        cute.arch.sync_threads()
        if scheduler.cluster > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        count_visits(params.replace(scheduler=scheduler))

    @classmethod
    def sources(cls):
        return *super().sources(), Path(cs.__file__).parent


@cute.jit
def count_visits(params):
    cursor = params.scheduler.first()
    while cursor.active:
        tile = cursor.tile
        if tile.valid & (cute.arch.lane_idx() == 0):
            place = ((tile.batch * 5 + tile.head) * 3 + tile.split) * MOST_BLOCKS + tile.block
            cute.arch.atomic_add(array(Int32, params.visits).iterator + place, Int32(1))
        cursor = params.scheduler.next(cursor)


@pytest.mark.parametrize("dispatch", DISPATCHES[:3])
@pytest.mark.parametrize("order", ORDERS)
def test_each_tile_once_in_a_kernel(target, order, dispatch):
    cluster = 1 if "ragged" in order or dispatch == "atomic" else 2
    sharers = 2 if order == "ragged" and dispatch != "atomic" else 1
    check_visits(target, CountVisits(target.arch, order, dispatch, cluster, sharers))


@pytest.mark.arch("sm_100a")
@pytest.mark.parametrize(
    ("order", "cluster", "sharers"),
    [
        ("linear", 1, 1),
        ("backward", 2, 1),
        ("longest_first", 1, 2),
        ("ragged", 1, 1),
        ("ragged_longest", 1, 2),
    ],
)
def test_launch_control_in_a_kernel(target, order, cluster, sharers):
    check_visits(target, CountVisits(target.arch, order, "launch_control", cluster, sharers))


def check_visits(target, spec):
    order, dispatch = spec.order, spec.dispatch
    for seed in range(30 if target.is_gpu else 3):
        arrays = {0: target.array(np.zeros((70, 5, 3, MOST_BLOCKS), np.int32))}

        def memory(slot, values, arrays=arrays):
            arrays[slot] = values and target.array(np.array(values, np.int32))
            return Pointer(slot)

        params, tiles = spec.params(seed, memory)
        slots = 4 if dispatch == "atomic" else 3 if "ragged" in order else 1
        run = target.prepare(spec, params.scheduler.grid, params, *map(arrays.get, range(slots)))
        run(), run()  # the second launch depends on the counter that the first leaves
        expected = np.zeros_like(arrays[0].host)
        for block, head, batch, split in tiles:
            expected[batch, head, split, block] = 2 * spec.sharers
        np.testing.assert_array_equal(arrays[0].numpy(), expected)
