"""Executes a straight run of register arithmetic in few NumPy calls.

A kernel spends most instructions doing the same thing to each of a hundred registers, and a NumPy
call costs about the same for one register as for a hundred. So the run is sorted into levels of
independent instructions, and those of one form in one level become one call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .decode import Formula, Run
from .lanes import WARP_SIZE, Lanes
from .registers import TYPES, Ref, Views

if TYPE_CHECKING:
    from .warp import Warp

Rows = int | slice | np.ndarray


def select_rows(rows: Sequence[int]) -> slice | np.ndarray:
    """An index for `rows`: a slice if they are evenly spaced, because that copies nothing."""
    step = rows[1] - rows[0] if len(rows) > 1 else 1
    stop = rows[-1] + step
    if step and list(rows) == list(range(rows[0], stop, step)):
        return slice(rows[0], stop if stop >= 0 else None, step)
    return np.array(rows)


def fuse(formulas: list[tuple[str, Formula]]) -> Run:
    """One function for a run of formulas. Those with the same key must compute the same thing."""
    batches: list[_Batch] = []
    calls: list[Callable[[Views], None]] = []

    def run(warp: Warp, lanes: Lanes) -> None:
        if not batches:  # on first use: much of a kernel never runs in a given test
            batches.extend(_Batch(group) for group in _independent_groups(formulas))
            calls.extend(batch.for_whole_warp() for batch in batches)
        views = warp.views
        if lanes.full:
            for call in calls:
                call(views)
        else:
            for batch in batches:
                batch.run_masked(views, lanes)

    return run


def _independent_groups(formulas: list[tuple[str, Formula]]) -> list[list[Formula]]:
    last_write: dict[tuple[int, int], int] = {}
    last_use: dict[tuple[int, int], int] = {}
    groups: dict[tuple[int, str, tuple[str, ...]], list[Formula]] = defaultdict(list)
    for key, formula in formulas:
        reads = [(TYPES[ref.type][0], ref.row) for ref in formula.sources]
        writes = [(TYPES[ref.type][0], ref.row) for ref in formula.results]
        level = 1 + max(
            [last_write.get(register, 0) for register in reads]
            + [last_use.get(register, 0) for register in writes]
        )
        for register in reads + writes:
            last_use[register] = max(level, last_use.get(register, 0))
        last_write.update(dict.fromkeys(writes, level))
        types = tuple(ref.type for ref in formula.results + formula.sources)
        groups[level, key, types].append(formula)
    return [groups[key] for key in sorted(groups)]


def _column(refs: Sequence[Ref]) -> tuple[str, Rows]:
    rows = [ref.row for ref in refs]
    return refs[0].type, rows[0] if len(set(rows)) == 1 else select_rows(rows)


class _Batch:
    """Independent formulas of one form."""

    def __init__(self, group: list[Formula]) -> None:
        self.compute = group[0].compute
        self.results = [_column(refs) for refs in zip(*(f.results for f in group), strict=True)]
        self.sources = [_column(refs) for refs in zip(*(f.sources for f in group), strict=True)]

    def _values(self, views: Views) -> Sequence[np.ndarray]:
        values = self.compute(*[views[kind][rows] for kind, rows in self.sources])
        return values if len(self.results) > 1 else (values,)

    def run_masked(self, views: Views, lanes: Lanes) -> None:
        for (kind, rows), value in zip(self.results, self._values(views), strict=True):
            merged = views[kind][rows]
            mask = lanes.mask if merged.shape[-1] == WARP_SIZE else lanes.mask.repeat(2)
            np.copyto(merged, value, casting="unsafe", where=mask)
            views[kind][rows] = merged

    def for_whole_warp(self) -> Callable[[Views], None]:
        """The simulator's innermost function, so the common shapes are spelt out."""
        compute = self.compute
        (d, d_rows), (a, a_rows), (b, b_rows) = self.results[0], self.sources[0], self.sources[-1]

        def unary(views: Views) -> None:
            views[d][d_rows] = compute(views[a][a_rows])

        def binary(views: Views) -> None:
            views[d][d_rows] = compute(views[a][a_rows], views[b][b_rows])

        def general(views: Views) -> None:
            for (kind, rows), value in zip(self.results, self._values(views), strict=True):
                views[kind][rows] = value

        shape = (len(self.results), len(self.sources))
        return {(1, 1): unary, (1, 2): binary}.get(shape, general)
