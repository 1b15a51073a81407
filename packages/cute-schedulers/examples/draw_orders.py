"""Draws the orders and dispatches by playing them on Python ints: draw_orders.py FOLDER"""

import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cute_core import Sequences
from cute_schedulers import (
    Atomic,
    Order,
    Scheduler,
    Single,
    Strided,
    backward,
    linear,
    longest_first,
    ragged,
)

REQUESTS = Sequences(3, 70, [0, 20, 20, 70])
ORDERS = {
    "linear": linear(5, 5, 1),
    "linear, splits=2": linear(5, 3, 1, splits=2),
    "longest_first, two heads fit L2": longest_first(5, 5, 1, head_bytes=1, l2_bytes=2),
    "backward, cluster=2": backward(5, 5, 1, head_bytes=1, l2_bytes=2, cluster=2),
    "backward, descending": backward(5, 5, 1, head_bytes=1, l2_bytes=2, descending=True),
    "ragged: 2, 0 and 5 blocks": ragged(REQUESTS, 3, 10),
    "ragged, heads swizzled": ragged(REQUESTS, 3, 10, l2_bytes=100),
    "ragged, longest_first": ragged(REQUESTS, 3, 10, l2_bytes=100, longest_first=True),
}


def draw_order(axes: Any, order: Order) -> None:
    played = list(Scheduler(order, Single()).play())
    columns = sorted({(tile.batch, tile.head, tile.split) for _, tile in played})
    cells = [[float("nan")] * len(columns) for _ in range(1 + max(t.block for _, t in played))]
    for index, tile in played:
        column = columns.index((tile.batch, tile.head, tile.split))
        cells[tile.block][column] = index
        axes.text(column, tile.block, index, ha="center", va="center", fontsize=9)
    axes.imshow(cells, cmap="YlGn", vmax=1.5 * len(played), aspect="auto")
    axes.set_xticks(range(len(columns)), ["{}.{}.{}".format(*c) for c in columns], fontsize=8)
    axes.set(xlabel="batch.head.split", ylabel="block")


def draw_dispatch(axes: Any, scheduler: Scheduler) -> None:
    """A tile of block `b` takes `b + 1` units, as under a causal mask, and the idlest CTA asks."""
    clocks = dict.fromkeys(range(scheduler.grid), 0)
    cursors = {cta: scheduler.first(cta) for cta in clocks}
    while cursors:
        cta = min(cursors, key=clocks.__getitem__)
        if clocks[cta]:
            cursors[cta] = scheduler.next(cursors[cta], cta)
        if not cursors[cta].active:
            del cursors[cta]
            continue
        tile = cursors[cta].tile
        axes.barh(cta, tile.block + 1, left=clocks[cta], color=f"C{tile.head}", edgecolor="white")
        clocks[cta] += tile.block + 1
    axes.set(xlabel=f"time: {max(clocks.values())}", ylabel="CTA", xlim=(0, 42))


def main(folder: Path) -> None:
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    for axes, (title, order) in zip(figure.subplots(2, 4).flat, ORDERS.items(), strict=True):
        draw_order(axes, order)
        axes.set_title(title, fontsize=10)
    figure.savefig(folder / "orders.png", dpi=80)

    longest = longest_first(10, 6, 1, head_bytes=1, l2_bytes=3)
    schedulers = {
        "linear, Strided": Scheduler(linear(10, 6, 1), Strided(11)),
        "longest_first, Strided": Scheduler(longest, Strided(11)),
        "longest_first, Atomic": Scheduler(longest, Atomic(11, [0])),
    }
    figure = Figure(figsize=(12, 2.5), layout="constrained")
    for axes, (title, scheduler) in zip(figure.subplots(1, 3), schedulers.items(), strict=True):
        draw_dispatch(axes, scheduler)
        axes.set_title(title, fontsize=10)
    figure.savefig(folder / "dispatches.png", dpi=80)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
