"""Checks and times every candidate for the table in `_tiles.py`, and names each entry's best."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import starmap
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton import OutOfResources

from benchmarks.case import OURS, Case, serving_lengths
from benchmarks.indexer_cases import DIM, PAGE, TOP_K, paged_logits, ragged_logits, top_k
from benchmarks.timing import WrongResultError, measure
from triton_paged_metadata import _launch, _logits, _tiles, _topk
from triton_paged_metadata._launch import Spec
from triton_paged_metadata._tiles import LogitsTile, Stages, TopkTile

HEADS = 64
CONTEXTS = [24000] * 48, serving_lengths(96, 6000, 65536), [1500] * 256, [100_000] * 2
PROMPTS = (2000, 40000), (700, 6000)  # tokens and keys
#: Keys, warps, stages and programs an SM, by a product's columns.
PAGED = {
    64: [(64, 4, 2, 3), (64, 4, 2, 4), (64, 4, 3, 4), (64, 4, 3, 3), (64, 4, 4, 2)],
    128: [(64, 4, 2, 3), (64, 4, 3, 3), (64, 4, 4, 3), (64, 4, 4, 2)],
    256: [(64, 4, 2, 2), (64, 4, 3, 2), (64, 4, 5, 2)],
}
RAGGED = {
    128: [(64, 4, 4, 3), (64, 4, 3, 3), (64, 4, 6, 3), (64, 4, 4, 2), (128, 4, 3, 2)],
    256: [(64, 4, 4, 2), (64, 4, 3, 2), (64, 4, 6, 2)],
}
#: Blackwell's stages of Q, of K and of the scores.
STAGES = {
    64: [(4, 8, 4), (2, 8, 4), (8, 8, 4), (4, 8, 2), (4, 8, 8), (4, 4, 4)],
    128: [(4, 8, 4), (2, 8, 4), (4, 8, 2), (4, 4, 4)],
    256: [(2, 8, 2), (2, 4, 2), (4, 4, 2)],
}
#: The longest row without parts, the fewest parts, and the columns to prefetch.
TOPK = [
    (32768, 4, 65536, 16384),
    (131072, 4, 65536, 16384),
    (65536, 2, 65536, 16384),
    (65536, 8, 65536, 16384),
    (65536, 4, 16384, 0),
    (65536, 4, 131072, 65536),
]


class Entry(NamedTuple):
    name: str
    table: dict[int, Any]
    key: int
    candidates: list[Any]
    spec: Callable[[], Spec]
    cases: list[Callable[[], Case]]


def hopper_entries() -> list[Entry]:
    found = []
    for columns in (table := _tiles.SM90_PAGED):
        tokens, tiles = columns // HEADS, list(starmap(LogitsTile, PAGED[columns]))
        spec = partial(_logits.planner(90).paged_spec, tokens, HEADS, DIM, PAGE)
        cases: list[Any] = [partial(paged_logits, contexts, tokens) for contexts in CONTEXTS]
        found.append(Entry(f"SM90_PAGED, {columns}", table, columns, tiles, spec, cases))
    for columns in (table := _tiles.SM90_RAGGED):
        heads, tiles = columns // 4, list(starmap(LogitsTile, RAGGED[columns]))
        spec = partial(_logits.planner(90).ragged_spec, heads, DIM)
        cases = [partial(ragged_logits, *shape, heads) for shape in PROMPTS]
        found.append(Entry(f"SM90_RAGGED, {columns}", table, columns, tiles, spec, cases))
    return found


def blackwell_entries(capability: int) -> list[Entry]:
    """Prefill has the widest MMA, so it decides that entry."""
    planner, table, found = _logits.planner(capability), _tiles.SM100_STAGES, []
    for columns in table:
        tokens, stages = columns // HEADS, list(starmap(Stages, STAGES[columns]))
        spec = partial(planner.paged_spec, tokens, HEADS, DIM, PAGE)
        cases: list[Any] = [partial(paged_logits, contexts, tokens) for contexts in CONTEXTS]
        if columns == max(table):
            spec = partial(planner.ragged_spec, HEADS, DIM)
            cases = [partial(ragged_logits, *shape, HEADS) for shape in PROMPTS]
        found.append(Entry(f"SM100_STAGES, {columns}", table, columns, stages, spec, cases))
    return found


def entries(capability: int) -> list[Entry]:
    found = blackwell_entries(capability) if _tiles.has_tmem(capability) else hopper_entries()
    key, spec = (
        100 if _tiles.has_tmem(capability) else 90,
        partial(_topk.topk_spec, TOP_K, staged=True),
    )
    shapes = (48, 30000), (8, 50000), (4, 130000), (24, 100000), (50, 100000), (300, 24000)
    cases: list[Any] = [partial(top_k, *x) for x in shapes]
    topk = list(starmap(TopkTile, TOPK))
    return [*found, Entry("TOPK", _tiles.TOPK, key, topk, spec, cases)]


def compile_all(chosen: list[Entry], capability: int) -> None:
    specs = []
    for entry in chosen:
        for tile in entry.candidates:
            with mock.patch.dict(entry.table, {entry.key: tile}):
                specs.append(entry.spec())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda spec: spec.compile(capability), specs))


def microseconds(entry: Entry, tile: Any, case: Case) -> float:
    with mock.patch.dict(entry.table, {entry.key: tile}), mock.patch.object(_launch, "_plans", {}):
        try:
            return measure(case)[0][OURS]
        except (WrongResultError, OutOfResources) as error:
            print(f"{tile} FAILED: {error}")
            return math.inf


def main() -> None:
    if not torch.cuda.is_available():
        print("No GPU was found: skipped.")
        sys.exit()
    capability = _launch.gpu_of(torch.device("cuda", 0)).capability
    compile_all(chosen := entries(capability), capability)
    for entry in chosen:
        torch.manual_seed(0)
        cases, means = [replace(make(), peers={}) for make in entry.cases], {}
        print(f"\n{entry.name}, on {torch.cuda.get_device_name()}: µs for each shape")
        for tile in dict.fromkeys([entry.table[entry.key], *entry.candidates]):
            times = [microseconds(entry, tile, case) for case in cases]
            means[tile] = geometric_mean(times)
            print(f"{tile!s:56}", *(f"{time:8.1f}" for time in times), flush=True)
        best, present = min(means, key=means.__getitem__), means[entry.table[entry.key]]
        print(f"Best: {best}, {present / means[best]:.3f} times as fast as the table's")


if __name__ == "__main__":
    main()
