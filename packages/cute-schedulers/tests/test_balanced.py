"""The balanced split, on Python ints and in a kernel."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from cutlass import Int32, cute

import cute_schedulers as cs
from cute_core import Address, Record, Sequences
from cute_core.runtime.spec import Block, Pointer, Spec
from support.memory import array

TILE_ROWS, BLOCK_KEYS = 8, 4


def make(seed, memory=lambda slot, values: values):
    """A schedule, and the blocks of each (request, first row) that it must cover.

    A negative seed gives so many keys that the line is coarse.
    """
    rng = random.Random(seed)
    batch, pack, gang = rng.choice([1, 2, 5, 33, 70]), rng.choice([1, 3, 8, 20]), rng.randint(1, 3)
    if seed % 3 == 0:
        tokens, lengths = [2] * batch, [rng.randint(97, 100) for _ in range(batch)]
    else:
        tokens = [rng.choice([0, 1, 1, 4]) for _ in range(batch)]
        lengths = [rng.choice([-1, 0, 3, 50, 700]) for _ in range(batch)]
    if seed < 0:
        batch, tokens = 9, [rng.choice([1, 4]) for _ in range(9)]
        lengths = rng.sample([*(rng.randrange(1 << 29, 1 << 30) for _ in range(8)), 5], 9)
    starts, margin = list(accumulate(tokens, initial=0)), seed % 2
    line = cs.balanced(
        Sequences(batch, starts[-1] + margin, memory(1, starts)),
        Sequences(batch, 1 << 30, 0, memory(2, lengths)),
        rng.choice([3, 7, 132]),
        tile_rows=TILE_ROWS,
        block_keys=BLOCK_KEYS,
        pack=pack,
        gang=gang,
        overhead=rng.randint(1, 3),
        fixed_pieces=rng.choice([0, 0, 0, 1, 8]),
        fixed_blocks=rng.randint(1, 9),
    )
    sizes = enumerate(zip([*tokens, margin], [*lengths, 0], strict=True))
    rows = ((request, row, n) for request, (t, n) in sizes for row in range(0, t * pack, TILE_ROWS))
    return line, {(request, row): max(-(-n // BLOCK_KEYS), 1) for request, row, n in rows}


def pieces(line):
    for worker in range(line.workers):
        piece = line.first(worker)
        while piece.active:
            if piece.valid:
                yield worker, piece
            piece = line.next(piece)


@pytest.mark.parametrize("seed", range(-30, 120))
def test_every_block_once_and_every_slot_at_most_once(seed):
    line, expected = make(seed)
    tiles, slots = defaultdict(list), []
    for worker, piece in pieces(line):
        tiles[piece.request, piece.row].append(piece)
        if piece.count > 1:
            slots.append(piece.slot)
            # Only a slot's writer may also mark it as empty, since it does that first.
            assert piece.slot % line.workers == worker or not line.may_stay_empty(piece.slot, piece)
    assert tiles.keys() == expected.keys()
    for key, parts in tiles.items():
        parts.sort(key=lambda piece: piece.index)
        assert [(p.index, p.count) for p in parts] == [(i, len(parts)) for i in range(len(parts))]
        assert [0, *(p.stop for p in parts)] == [*(p.first for p in parts), expected[key]]
        assert all(p.first < p.stop for p in parts)
        later = [parts[0].rest_slot + i * line.gang.value for i in range(len(parts) - 1)]
        assert [p.slot for p in parts] == [parts[-1].first_slot, *later]
    assert len(set(slots)) == len(slots) and set(slots) <= set(range(line.slots))
    unused, piece = set(range(line.slots)) - set(slots), line.first(0)
    assert all(line.may_stay_empty(slot, piece) for slot in unused)


def work_of(lengths, workers, **options):
    requests = Sequences(len(lengths), 1), Sequences(len(lengths), 1 << 20, 0, lengths)
    found = list(pieces(cs.balanced(*requests, workers, tile_rows=8, block_keys=1, **options)))
    work = Counter()
    for worker, piece in found:
        work[worker] += piece.stop - piece.first
    return work, [piece for _, piece in found]


def test_unequal_requests_are_balanced():
    lengths = [int(2 ** random.Random(i).uniform(3, 12)) for i in range(64)]
    work, _ = work_of(lengths, 132)
    assert max(work.values()) <= (sum(lengths) + 64) / 132 + 1


@pytest.mark.parametrize(("batch", "count"), [(128, 1), (250, 1), (8, 16), (1, 125)])
def test_similar_requests_are_cut_no_more_than_needed(batch, count):
    work, found = work_of([1000 - i % 3 for i in range(batch)], 132)
    assert {piece.count for piece in found} == {count}
    assert max(work.values()) <= 1.07 * batch * 1000 / 132 + 1


def test_fixed_pieces_ignore_the_batch():
    def split(lengths, workers):
        _, found = work_of(lengths, workers, fixed_pieces=8, fixed_blocks=10)
        return sorted((p.first, p.stop) for p in found if p.request == len(lengths) - 1)

    assert split([100], 132) == split([7, 5000, 100], 5)
    assert len(split([100], 2)) == 8 and len(split([25], 2)) == 3


def test_bad_arguments():
    with pytest.raises(ValueError, match="fixed_pieces must be 0 or a power of two, got 3"):
        work_of([1], 1, fixed_pieces=3)
    with pytest.raises(ValueError, match="workers must be from 2"):
        work_of([1], 1, gang=2)


class Params(Record):
    blocks: Address
    line: cs.Balanced


@dataclass(frozen=True)
class CountBlocks(Spec):
    @property
    def block(self):
        return Block(32)

    def example(self):
        return Params(Pointer(0), make(0, lambda slot, values: Pointer(slot))[0])

    def trace(self, params):
        count_blocks(params)

    @classmethod
    def sources(cls):
        return *super().sources(), Path(cs.__file__).parent


@cute.jit
def count_blocks(params):
    piece = params.line.first(cute.arch.block_idx()[0])
    while piece.active:
        if piece.valid & (cute.arch.lane_idx() == 0):
            place = array(Int32, params.blocks).iterator + piece.request * 80 + piece.row
            cute.arch.atomic_add(place, piece.stop - piece.first)
        piece = params.line.next(piece)


@pytest.mark.one_arch
def test_every_block_once_in_a_kernel(target):
    for seed in range(-30, 120) if target.is_gpu else range(-3, 6):
        arrays = {0: target.array(np.zeros((71, 80), np.int32))}

        def memory(slot, values, arrays=arrays):
            arrays[slot] = target.array(np.array(values, np.int32))
            return Pointer(slot)

        line, expected = make(seed, memory)
        params = Params(Pointer(0), line)
        target.launch(CountBlocks(target.arch), line.workers, params, *arrays.values())
        found = arrays[0].numpy()
        assert {key: found[key] for key in zip(*found.nonzero(), strict=True)} == expected
