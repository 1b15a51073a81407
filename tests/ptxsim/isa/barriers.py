"""Named barriers, the cluster barrier, and fences."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..cta import Rendezvous
from ..decode import Action, Decoder, decodes
from ..errors import UndefinedBehaviour
from ..lanes import WARP_SIZE, Lanes
from ..warp import Wait
from .control import no_effect
from .loads_stores import SCOPES

if TYPE_CHECKING:
    from ..warp import Warp


@decodes("bar.warp.sync")
def _warp_barrier(d: Decoder) -> Action:
    return Action(no_effect, members=d.source("u32"))  # gathering the members is all it does


def _arrive(warp: Warp, number: int, threads: int | None) -> Rendezvous:
    cta = warp.cta
    if not 0 <= number < 16 or (threads is not None and (threads % WARP_SIZE or not threads)):
        raise UndefinedBehaviour(f"there is no barrier {number} for {threads} threads")
    expected = None if threads is None else threads // WARP_SIZE
    barrier = cta.named_barriers.get(number)
    if barrier is None or barrier.complete:
        barrier = Rendezvous(f"barrier {number}", expected, cta.cluster.agents.zero)
        cta.named_barriers[number] = barrier
    if (expected or len(cta.warps)) != (barrier.expected or len(cta.warps)):
        raise UndefinedBehaviour(f"this warp counts {threads} threads on {barrier}")
    barrier.arrive(warp, warp.time.release())
    barrier.update(cta.warps)
    warp.device.note_progress()
    return barrier


@decodes("bar", "barrier")
def _named_barrier(d: Decoder) -> Action:
    d.flag("cta")
    d.flag("aligned")
    mode = d.choose("sync", "arrive", "red")
    if mode == "red":
        return _reducing_barrier(d)
    number = d.source("u32")
    threads = d.source("u32") if d.operands or mode == "arrive" else None

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        barrier = _arrive(
            warp, warp.uniform(number, lanes), threads and warp.uniform(threads, lanes)
        )
        if mode == "arrive":
            return None
        return Wait(
            lambda: barrier.complete, barrier.__str__, lambda: warp.time.acquire(barrier.clock)
        )

    return Action(run, d.whole_warp(), synchronises=True)


def _reducing_barrier(d: Decoder) -> Action:
    name = d.choose("popc", "and", "or")
    result, number = d.result(d.choose("u32" if name == "popc" else "pred")), d.source("u32")
    threads = d.source("u32") if len(d.operands) > 1 else None
    vote, negated = d.predicate()

    def run(warp: Warp, lanes: Lanes) -> Wait:
        barrier = _arrive(
            warp, warp.uniform(number, lanes), threads and warp.uniform(threads, lanes)
        )
        barrier.votes += (warp.views["pred"][vote.row, lanes.index] ^ negated).tolist()

        def finish() -> None:
            warp.time.acquire(barrier.clock)
            votes = barrier.votes
            warp.write(
                result, lanes, {"popc": sum(votes), "and": all(votes), "or": any(votes)}[name]
            )

        return Wait(lambda: barrier.complete, barrier.__str__, finish)

    return Action(run, d.whole_warp(), synchronises=True)


@decodes("barrier.cluster.arrive")
def _cluster_arrive(d: Decoder) -> Action:
    relaxed = d.option("relaxed", "release") == "relaxed"
    d.flag("aligned")

    def arrive(warp: Warp) -> None:
        cluster = warp.cta.cluster
        warp.cluster_barriers.append(cluster.barrier)
        cluster.barrier.arrive(warp, warp.time.at_fence if relaxed else warp.time.release())
        cluster.update_barrier()
        warp.device.note_progress()

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        if not warp.cluster_barriers:
            arrive(warp)
            return None
        error = UndefinedBehaviour("a second arrival on the cluster barrier, without a wait")
        warp.device.breach(warp.site, "one cluster arrival at a time", error)
        earlier = warp.cluster_barriers[-1]
        return Wait(lambda: earlier.complete, earlier.__str__, lambda: arrive(warp))

    return Action(run, d.whole_warp(), synchronises=True)


@decodes("barrier.cluster.wait")
def _cluster_wait(d: Decoder) -> Action:
    d.flag("acquire")
    d.flag("aligned")

    def run(warp: Warp, lanes: Lanes) -> Wait:
        # A warp that has not arrived waits for itself.
        barrier = (warp.cluster_barriers or [warp.cta.cluster.barrier]).pop(0)
        return Wait(
            lambda: barrier.complete, barrier.__str__, lambda: warp.time.acquire(barrier.clock)
        )

    return Action(run, d.whole_warp(), synchronises=True)


@decodes("fence", "membar")
def _fence(d: Decoder) -> Action:
    if d.name == "membar":
        d.choose("cta", "gl", "sys")
    else:
        d.flag("mbarrier_init")
        d.option("sc", "acq_rel", "acquire", "release")
        d.choose(*SCOPES)
    return Action(lambda warp, lanes: warp.time.fence())


@decodes("fence.proxy.async")
def _proxy_fence(d: Decoder) -> Action:
    space = d.option("global", "shared::cta", "shared::cluster")
    if space == "global":
        return Action(no_effect)  # the order of global accesses is not checked

    def run(warp: Warp, lanes: Lanes) -> None:
        rank = warp.cta.rank
        warp.time.fence_proxy(slice(rank, rank + 1) if space == "shared::cta" else slice(None))

    return Action(run)
