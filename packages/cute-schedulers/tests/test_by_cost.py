"""The sort by cost, and the two orders that work only in kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from cutlass import Int32, Int64, cute

from cute_core import Address, Record, Sequences
from cute_core.ptx import store_global
from cute_core.runtime.spec import Block, Pointer, Spec
from cute_schedulers.by_cost import CLASSES, JOB_WORDS, ONE_CLASS, SortParams, by_cost
from cute_schedulers.disjoint import disjoint
from cute_schedulers.job_sort_spec import SortJobs
from cute_schedulers.tiles import START


class Params(Record):
    order: Any
    tiles: Address = Pointer("tiles")


def write_tile(params):
    index = cute.arch.block_idx()[0]
    tile = params.order.locate(index, START).tile
    words = [Int32(x) for x in (tile.batch, tile.block, tile.head, tile.split)]
    store_global(params.tiles + Int64(16 * index), words, tile.valid & (cute.arch.lane_idx() == 0))


@dataclass(frozen=True)
class WriteTiles(Spec):
    by_cost: bool

    block = Block(32)

    def example(self):
        return Params(by_cost(1, 1) if self.by_cost else disjoint_order(1, 1, 1))

    def trace(self, params):
        write_tile(params)

    @classmethod
    def sources(cls):
        return *super().sources(), *SortJobs.sources()


def disjoint_order(batch, tokens, rows):
    return disjoint(Sequences(batch, tokens, Pointer("starts")), heads=1, block_rows=rows)


def tiles_of(target, spec, order, **arrays):
    """The valid ones, by index: (batch, block, head, split)."""
    tiles = target.array(np.full((order.size, 4), -1, np.int32))
    target.launch(spec, order.size, Params(order), tiles=tiles, **arrays)
    return [tuple(x) for x in tiles.numpy().tolist() if x[0] >= 0]


def sort(target, costs, least_cost=0):
    """Job `i` is block `i` of request 7, for the second group of heads."""
    jobs = np.zeros((len(costs), JOB_WORDS), np.int32)
    jobs[:, 0], jobs[:, 1], jobs[:, 2], jobs[:, 3] = costs, 7, range(len(costs)), 1
    arrays = {"sorted_jobs": np.zeros_like(jobs), "class_ends": np.zeros(CLASSES, np.int32)}
    arrays = {name: target.array(x) for name, x in arrays.items()}
    params = SortParams(len(costs), least_cost)
    target.launch(SortJobs(target.arch), CLASSES, params, jobs=target.array(jobs), **arrays)
    return arrays


@pytest.mark.slow
@pytest.mark.parametrize("least_cost", [0, 8, ONE_CLASS])
def test_the_sort_is_stable_and_drops_what_is_no_job(target, least_cost):
    costs = np.random.default_rng(0).choice([-1, 0, 1, 2, 3, 9, 15, 16, 2**31 - 1], 700).tolist()
    found = sort(target, costs, least_cost)
    exact = [i for i, cost in enumerate(costs) if cost >= 0]
    exact.sort(key=lambda i: -max(costs[i], least_cost).bit_length())
    assert found["class_ends"].numpy()[-1] == len(exact)
    assert found["sorted_jobs"].numpy()[: len(exact), 2].tolist() == exact


@pytest.mark.slow
@pytest.mark.one_arch
def test_a_long_row_goes_first_in_every_head_and_a_class_goes_head_by_head(target):
    arrays = sort(target, [5, -1, 4, 900, 0])
    order = by_cost(jobs=5, heads=2, splits=2)
    exact = [
        (7, block, head, split)
        for blocks in ([3], [0, 2], [4])
        for head in (2, 3)
        for block in blocks
        for split in (0, 1)
    ]
    assert tiles_of(target, WriteTiles(target.arch, by_cost=True), order, **arrays) == exact


@pytest.mark.slow
@pytest.mark.one_arch
@pytest.mark.parametrize("seed", range(4))
def test_disjoint_tiles_reach_every_token_whatever_the_offsets(target, seed):
    tokens, rows, batch = 200, 8, (3, 40)[seed % 2]
    starts = np.random.default_rng(seed).integers(-20, 220, batch + 1, np.int32)
    is_sound = seed < 2
    starts = np.sort(starts.clip(3, 190)) if is_sound else starts
    spec, order = WriteTiles(target.arch, by_cost=False), disjoint_order(batch, tokens, rows)
    visits, queries = np.zeros(tokens, int), Sequences(batch, tokens, starts.tolist())
    covered = max(span.offset + span.capacity for span in map(queries.read, range(batch)))
    for request, block, _, _ in tiles_of(target, spec, order, starts=target.array(starts)):
        span = queries.read(request, covered)
        visits[span.offset : span.offset + span.capacity][block * rows :][:rows] += 1
    assert visits.min() == 1 and (visits.max() == 1 or not is_sound)
