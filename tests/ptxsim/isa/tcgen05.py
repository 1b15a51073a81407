"""Blackwell's tensor memory: allocation, loads and stores, and their waits and fences."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..decode import Action, Decoder, decodes
from ..errors import OutOfBounds, Unsupported
from ..lanes import WARP_SIZE, Lanes
from ..memory import check_aligned, span_footprint
from ..races import LOADS_FENCED, LOADS_WAITED, STORES_FENCED, STORES_WAITED, Access, advanced
from ..tensor_memory import Issue
from ..vectorize import select_rows
from ..warp import Wait
from .collectives import need_whole_warp

if TYPE_CHECKING:
    from ..warp import Warp


def is_paired(d: Decoder) -> bool:
    return d.choose("cta_group::1", "cta_group::2") == "cta_group::2"


def _meet_peer(warp: Warp, paired: bool) -> Callable[[], bool]:
    """With two CTAs, one warp of each makes the call, and either may block until both have."""
    if not paired:
        return lambda: True
    own, peer = warp.cta.tensor_memory, warp.cta.cluster.cta(warp.cta.rank ^ 1).tensor_memory
    own.pair_calls += 1
    calls = own.pair_calls
    return lambda: peer.pair_calls >= calls


@decodes("tcgen05.alloc")
def _allocate(d: Decoder) -> Action:
    paired = is_paired(d)
    d.require("sync", "aligned", "b32")
    d.flag("shared::cta")
    pointer, columns = d.pointer(), d.source("u32")

    def run(warp: Warp, lanes: Lanes) -> Wait:
        need_whole_warp(lanes)
        memory, size = warp.cta.tensor_memory, warp.uniform(columns, lanes)
        memory.check_request(size)
        peer_called = _meet_peer(warp, paired)

        def finish() -> None:
            shared, offset = warp.cta.locate(warp.address(pointer, 0), remote=False)
            check_aligned(offset, 4)
            shared.check_bounds(offset, offset + 4)
            access = Access(warp.time.agent, warp.time.epoch, warp.site, writes=True)
            shared.record(span_footprint(offset, 4), access, warp.time.clock)
            shared.data.view(np.uint32)[offset // 4] = memory.allocate(size, warp.site)

        return Wait(
            lambda: peer_called() and memory.free_range(size) is not None,
            lambda: f"{size} free columns of tensor memory" if peer_called() else "the peer CTA",
            finish,
        )

    return Action(run, d.whole_warp(), synchronises=True)


@decodes("tcgen05.dealloc")
def _deallocate(d: Decoder) -> Action:
    paired = is_paired(d)
    d.require("sync", "aligned", "b32")
    address, columns = d.source("u32"), d.source("u32")

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        need_whole_warp(lanes)
        start = warp.uniform(address, lanes)
        freed = range(start, start + warp.uniform(columns, lanes))
        warp.cta.tensor_memory.free(freed, Issue(warp, needs_fences=False))
        peer_called = _meet_peer(warp, paired)
        # It may or may not wait for the peer, so a kernel can rely on neither.
        return Wait(peer_called, lambda: "the peer CTA") if warp.device.toss() else None

    return Action(run, d.whole_warp(), synchronises=True)


@decodes("tcgen05.relinquish_alloc_permit")
def _relinquish(d: Decoder) -> Action:
    is_paired(d)
    d.require("sync", "aligned")

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.cta.tensor_memory.may_allocate = False

    return Action(run, d.whole_warp())


def _cells(shape: str, repeats: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the column that each register of each thread stands for."""
    thread = np.arange(WARP_SIZE)
    if shape == "32x32b":
        column, lane = np.indices((repeats, WARP_SIZE))
        return lane, column
    run = {"16x128b": 1, "16x256b": 2}[shape]  # a thread's adjacent columns
    repeat, lower, within = np.indices((repeats, 2, run)).reshape(3, -1, 1)
    return thread // 4 + 8 * lower, (4 * repeat + thread % 4) * run + within


@decodes("tcgen05.ld", "tcgen05.st")
def _transfer(d: Decoder) -> Action:
    """In 32x32b a thread has one lane. In the others, four threads share two lanes, 8 apart."""
    d.require("sync", "aligned", "b32")
    shape = d.choose("32x32b", "16x128b", "16x256b")
    places = _cells(shape, int(d.choose(*(f"x{1 << power}" for power in range(8)))[1:]))
    count, (height, width) = len(places[0]), (int(x.max()) + 1 for x in places)
    storing = d.name == "tcgen05.st"
    if storing:
        pointer, names = d.pointer(), d.words()
    else:
        names, pointer = d.words(), d.pointer()
    if len(names) != count:
        raise Unsupported(f"expected {count} registers")
    rows = select_rows([d.resolve(name, "b32", written=not storing).row for name in names])

    def run(warp: Warp, lanes: Lanes) -> None:
        need_whole_warp(lanes)
        lane, column = divmod(warp.uniform(pointer.base, lanes) + pointer.offset, 1 << 16)
        own = warp.number % 4 * WARP_SIZE
        if lane not in range(own, own + WARP_SIZE, height):
            error = OutOfBounds(f"lanes from {lane} of tensor memory belong to another warp")
            warp.device.breach(warp.site, "own lanes", error)
            lane = own  # all that its data path reaches
        issue = Issue(warp)
        access = Access(issue.agent, issue.epoch, issue.site, storing)
        own_lanes, columns = range(lane, lane + height), range(column, column + width)
        cells = warp.cta.tensor_memory.use(own_lanes, columns, access, issue)
        if storing:
            cells[places] = warp.views["b32"][rows]
        else:
            warp.views["b32"][rows] = cells[places]

    return Action(run, d.whole_warp())


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(d: Decoder) -> Action:
    d.require("sync", "aligned")
    row = STORES_WAITED if d.name == "tcgen05.wait::st" else LOADS_WAITED

    def run(warp: Warp, lanes: Lanes) -> None:
        time = warp.time
        time.clock = advanced(time.clock, row, time.agent, time.epoch - 1)  # an issue ends an epoch

    return Action(run, d.whole_warp())


@decodes("tcgen05.fence::before_thread_sync")
def _fence_before(d: Decoder) -> Action:
    waited, fenced = [STORES_WAITED, LOADS_WAITED], [STORES_FENCED, LOADS_FENCED]

    def run(warp: Warp, lanes: Lanes) -> None:
        time = warp.time
        idle, line = warp.device.idle, warp.step.instruction.line
        own = time.clock[:, time.agent]
        idle[line] = idle.get(line, True) and bool((own[fenced] == own[waited]).all())
        time.clock = time.clock.copy()
        time.clock[fenced] = time.clock[waited]
        time.fence()

    return Action(run)


@decodes("tcgen05.fence::after_thread_sync")
def _fence_after(d: Decoder) -> Action:
    def run(warp: Warp, lanes: Lanes) -> None:
        warp.time.at_tcgen05_fence = warp.time.clock
        warp.time.tcgen05_fence_line = warp.step.instruction.line
        warp.device.idle.setdefault(warp.step.instruction.line, True)

    return Action(run)
