"""The mbarrier instructions."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ..decode import Action, Decoder, Pointer, decodes
from ..errors import UndefinedBehaviour
from ..lanes import Lanes, lanes_of
from ..mbarrier import MBarrier
from ..memory import SharedMemory, check_aligned, span_footprint
from ..races import Access
from ..warp import Wait

if TYPE_CHECKING:
    from ..warp import Warp


def _is_remote(d: Decoder) -> bool:
    """Claim the state space. A generic address may be remote too."""
    d.require("b64")
    return d.option("shared", "shared::cta", "shared::cluster") in ("shared::cluster", None)


def lanes_by_address(warp: Warp, pointer: Pointer, lanes: Lanes) -> dict[int, Lanes]:
    bases = warp.views[pointer.base.type][pointer.base.row, lanes.index].tolist()
    if bases.count(bases[0]) == len(bases):
        return {bases[0] + pointer.offset: lanes}
    bits: Counter[int] = Counter()
    for lane, base in zip(lanes.numbers, bases, strict=True):
        bits[base + pointer.offset] |= 1 << lane
    return {address: lanes_of(mask) for address, mask in bits.items()}


def _overwrite(warp: Warp, address: int) -> tuple[SharedMemory, int, Access]:
    """Write over the eight bytes of an mbarrier, which ends any that was there."""
    memory, offset = warp.cta.locate(address, remote=False)
    check_aligned(offset, 8)
    memory.check_bounds(offset, offset + 8)
    access = Access(warp.time.agent, warp.time.epoch, warp.site, writes=True)
    memory.record(span_footprint(offset, 8), access, warp.time.clock)
    return memory, offset, access


@decodes("mbarrier.init")
def _initialise(d: Decoder) -> Action:
    _is_remote(d)
    pointer, count = d.pointer(), d.source("u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        for address, team in lanes_by_address(warp, pointer, lanes).items():
            memory, offset, access = _overwrite(warp, address)
            name = f"the mbarrier at {offset:#x} of {memory.owner}"
            arrivals = warp.uniform(count, team)
            memory.barriers[offset] = MBarrier(name, arrivals, access, warp.cta.cluster.agents)

    return Action(run)


@decodes("mbarrier.inval")
def _invalidate(d: Decoder) -> Action:
    _is_remote(d)
    pointer = d.pointer()

    def run(warp: Warp, lanes: Lanes) -> None:
        for address in lanes_by_address(warp, pointer, lanes):
            _overwrite(warp, address)

    return Action(run)


@decodes("mbarrier.arrive")
def _arrive(d: Decoder) -> Action:
    expects, relaxed = d.flag("expect_tx"), d.option("release", "relaxed") == "relaxed"
    d.option("cta", "cluster")
    remote = _is_remote(d)
    state, pointer = d.result("u64"), d.pointer()
    amount = d.source("u32") if d.operands or expects else d.constant(1)

    def run(warp: Warp, lanes: Lanes) -> None:
        time = warp.time
        clock = time.at_fence if relaxed else time.release()
        for address, team in lanes_by_address(warp, pointer, lanes).items():
            barrier = warp.cta.barrier(address, time.clock, remote=remote)
            warp.cta.note_signal(warp.cta.locate(address, remote=remote)[0], warp.site, clock)
            for lane in team.numbers:
                warp.views["u64"][state.row, lane] = barrier.phase
                if expects:
                    barrier.expect(warp.value(amount, lane))
                barrier.arrive(1 if expects else warp.value(amount, lane), clock)
        warp.device.note_progress()

    return Action(run, synchronises=True)


@decodes("mbarrier.expect_tx")
def _expect_bytes(d: Decoder) -> Action:
    d.flag("relaxed")
    d.option("cta", "cluster")
    remote, pointer, size = _is_remote(d), d.pointer(), d.source("u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.numbers:
            barrier = warp.cta.barrier(warp.address(pointer, lane), warp.time.clock, remote=remote)
            barrier.expect(warp.value(size, lane))

    return Action(run, synchronises=True)


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(d: Decoder) -> Action:
    by_parity = d.flag("parity")
    d.option("acquire", "relaxed")
    d.option("cta", "cluster")
    _is_remote(d)
    result, pointer = d.result("pred"), d.pointer()
    phase = d.source("u32" if by_parity else "u64")
    if d.operands and d.name == "mbarrier.try_wait":
        d.source("u32")  # how long to sleep at most

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        watched, idle, line = [], warp.device.idle, warp.step.instruction.line
        for address, team in lanes_by_address(warp, pointer, lanes).items():
            parity = warp.uniform(phase, team)
            if by_parity and parity > 1:
                raise UndefinedBehaviour(f"a phase parity of {parity}")
            barrier = warp.cta.barrier(address, warp.time.clock, remote=False)
            watched.append((barrier, parity & 1, team))

        def look() -> None:
            for barrier, parity, team in watched:
                warp.write(result, team, barrier.has_passed(parity))
                if barrier.has_passed(parity):
                    if idle.setdefault(line, True):
                        idle[line] = warp.time.knows(barrier.completed)
                    warp.time.acquire(barrier.completed)

        blocking = [(barrier, p) for barrier, p, _ in watched if not barrier.has_passed(p)]
        if not blocking:
            look()
            return None
        first, first_parity = blocking[0]
        if warp.step.spins:
            return Wait(lambda: first.has_passed(first_parity), first.__str__, look)
        look()
        return warp.poll(first.__str__)

    return Action(run, synchronises=True)
