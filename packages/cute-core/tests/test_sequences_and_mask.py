import random

import pytest

from cute_core import Sequences, Span
from cute_core.attention.mask import UNBOUNDED, Mask


def spans(sequences):
    return [sequences.read(request) for request in range(sequences.batch)]


def test_static_length():
    assert spans(Sequences(2, 10)) == [Span(0, 0, 10, 10), Span(1, 0, 10, 10)]


def test_offsets():
    assert spans(Sequences(2, 10, [1, 4, 8])) == [Span(0, 1, 3, 3), Span(0, 4, 4, 4)]


def test_used_length_wins():
    assert [span.length for span in spans(Sequences(3, 10, seqused=[4, -1, 99]))] == [4, 0, 10]
    assert spans(Sequences(2, 10, [1, 4, 8], [2, 0])) == [Span(0, 1, 2, 3), Span(0, 4, 0, 4)]


def test_margins_and_beyond():
    ragged, dense = Sequences(2, 10, [1, 4, 8], [2, 2]), Sequences(2, 10)
    assert [ragged.read(r) for r in (2, 3, 4)] == [
        Span(0, 8, 0, 2),
        Span(0, 0, 0, 1),
        Span(0, 0, 0, 0),
    ]
    assert [dense.read(r).capacity for r in (2, 3, 4)] == [0, 0, 0]


def test_any_values_stay_inside_the_tensor():
    rng = random.Random(0)
    for _ in range(300):
        wild = [rng.choice([-(2**31), -1, 0, 3, 10, 11, 2**31 - 1]) for _ in range(7)]
        for span in map(Sequences(3, 10, wild[:4], wild[4:]).read, range(6)):
            assert (
                0 <= span.offset <= span.offset + span.length <= span.offset + span.capacity <= 10
            )


def test_mask_options():
    assert Mask.of(False, None) == Mask(UNBOUNDED, UNBOUNDED)
    assert Mask.of(True, (5, 9)) == Mask(5, 0)
    assert Mask.of(False, (2**70, 0)) == Mask.of(True, None)


@pytest.mark.parametrize("size", [4, 5])
def test_blocks_against_brute_force(size):
    rng = random.Random(size)
    for _ in range(3000):
        mask = Mask(*(rng.choice([0, 1, 3, 4, 9, UNBOUNDED]) for _ in range(2)))
        keys, queries = rng.randrange(30), rng.randrange(9)
        position = rng.randint(-12, keys - queries)
        rows = [
            {j for j in range(keys) if p - mask.left <= j <= p + mask.right}
            for p in range(position, position + queries)
        ]
        blocks, seen = mask.blocks(position, queries, keys, size), set().union(*rows)
        if seen:
            assert (blocks.first, blocks.last) == (min(seen) // size, max(seen) // size)
            assert blocks.end == max(seen) + 1
        else:
            assert (blocks.first, blocks.end) == (blocks.last, 0)
        for block in range(blocks.first, blocks.last + 1):
            whole = all(row >= set(range(block * size, (block + 1) * size)) for row in rows)
            assert (blocks.first_whole <= block <= blocks.last_whole) == (whole and bool(seen))


def test_keys_before_every_window_are_dropped():
    queries, keys = Span(0, 0, 3, 3), Span(1, 10, 20, 25)
    assert Mask(4, 0).visible(queries, keys) == Span(1, 23, 7, 12)
    assert Mask().visible(queries, keys) == keys


@pytest.mark.parametrize(
    ("sequences", "expected"),
    [
        (Sequences(3, 10, seqused=[10, 11, -4]), [False, True, False]),
        (Sequences(3, 10, [-1, 4, 10, 11]), [True, False, True]),
        (Sequences(3, 10, [0, 4, -1, -1]), [False, False, False]),
        (Sequences(3, 10, [0, 4, 8, 99], [5, 4, 2]), [True, False, False]),
    ],
)
def test_overflows(sequences, expected):
    assert [sequences.overflows(request) for request in range(5)] == [*expected, False, False]
