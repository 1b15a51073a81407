"""The device side of `warp_layout`: mbarrier pipelines and the ping-pong barrier.

A pipeline keeps no state. Each call names the *item* it is about, counted from 0 since the kernel
started, and the stage and phase follow from that. Whole warps make every call.

In CUTLASS's terms, `acquire`, `publish`, `wait` and `release` are `producer_acquire`,
`producer_commit`, `consumer_wait` and `consumer_release`; `ready` and `free` are the full and empty
barriers.
"""

from typing import Any, TypeVar

from cutlass import AddressSpace, Boolean, Float32, Int32, Int64, Uint8, cute

from ..fast_math import WARP_SIZE, divide, select
from ..ptx import TYPES, Value, asm, load_shared, store_shared
from ..record import Record, Static, leaves, rebuild
from .warp_layout import BARRIER_BYTES, WARP_GROUP, Placement, Role, WarpLayout

R = TypeVar("R", bound=Record)


def shared_pointer(dtype: Any, address: Value, align: int) -> Any:
    return cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=align)


def shared_start() -> Value:
    return Int32(cute.arch.get_dyn_smem(Uint8, 1024).toint())


def _target(barrier: Value, in_leader: bool) -> tuple[str, Value]:
    """The state space and address of a barrier, in this CTA or in the cluster's first."""
    if not in_leader:
        return "shared::cta", barrier
    text = "mapa.shared::cluster.u32 $0, $1, 0;"
    return "shared::cluster", asm(text, barrier, returns=[Int32], pure=True)[0]


def _arrive(barrier: Value, in_leader: bool, all_lanes: bool, when: Value = True) -> None:
    space, barrier = _target(barrier, in_leader)
    when = when if all_lanes else (cute.arch.lane_idx() == 0) & when
    asm(f"mbarrier.arrive.{space}.b64 _, [$0];", barrier, when=when)


class Pipeline(Record):
    base: int  # the start of shared memory
    place: Static[Placement]

    def buffer(self, item: Value) -> Value:
        """The shared-memory address of the item's stage."""
        return self.base + self.place.buffers + self._stage(item) * self.place.stage_bytes

    def acquire(self, item: Value) -> None:
        """Producer: wait until the item's stage is free."""
        cute.arch.mbarrier_wait(shared_pointer(Int64, self.free(item), 8), self._phase(item) ^ 1)

    def landing(self, item: Value) -> Value:
        """The barrier that a copy into the item's stage signals."""
        return _target(self.ready(item), self.place.ready_in_leader)[1]

    def expect(self, item: Value, size: Value) -> Value:
        """Producer, one lane: the item is ready once `size` bytes reach the returned barrier."""
        space, barrier = _target(self.ready(item), self.place.ready_in_leader)
        asm(f"mbarrier.arrive.expect_tx.{space}.b64 _, [$0], $1;", barrier, size)
        return barrier

    def publish(self, item: Value) -> None:
        """Producer: every lane of this warp has written its part of the item."""
        if not self.place.lanes_write:
            cute.arch.sync_warp()
        _arrive(self.ready(item), self.place.ready_in_leader, self.place.lanes_write)

    def broadcast(self, item: Value, ctas: int) -> None:
        """Producer: `publish`, in each of the cluster's `ctas`."""
        if ctas == 1:
            return self.publish(item)
        cute.arch.sync_warp()
        rank = cute.arch.lane_idx()
        text = "mapa.shared::cluster.u32 $0, $1, $2;"
        (barrier,) = asm(text, self.ready(item), rank & (ctas - 1), returns=[Int32], pure=True)
        asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", barrier, when=rank < ctas)

    def publish_copies(self, item: Value) -> None:
        """Producer, with `lanes_write`: `publish`, once this lane's `cp.async` copies land."""
        # The mask keeps an offset out of the instruction: racecheck misreads a negative one.
        (barrier,) = asm("and.b32 $0, $1, 0xffffff8;", self.ready(item), returns=[Int32], pure=True)
        asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

    def wait(self, item: Value) -> None:
        """Consumer: wait until the item is ready.

        Without the DSL's time limit, which can cost a second trip to the barrier.
        """
        test = "mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1;"
        text = f"{{\n.reg .pred over;\nAGAIN:\n{test}\n@!over bra AGAIN;\n}}"
        asm(text, self.ready(item), self._phase(item))

    def relay(self, item: Value) -> None:
        """Consumer, in a cluster's other CTAs: tell the first that the item is ready here."""
        _arrive(self.ready(item), in_leader=True, all_lanes=False)

    def release(self, item: Value, when: Value = True) -> None:
        """Consumer: this warp is done with the item."""
        _arrive(self.free(item), self.place.free_in_leader, self.place.lanes_read, when)

    def send(self, item: Value, record: Record) -> None:
        """Producer: pass a record of 32-bit numbers and flags, the same in all lanes."""
        values = [
            Float32(value).bitcast(Int32) if kind == "f32" else Int32(value)
            for kind, value in leaves(record)
        ]
        if 4 * len(values) > self.place.stage_bytes:
            raise ValueError(f"{len(values)} words exceed a {self.place.stage_bytes}-byte stage")
        self.acquire(item)
        words = self._words(item)
        with cute.arch.elect_one():
            for i, value in enumerate(values):
                words[i] = value
            cute.arch.mbarrier_arrive(shared_pointer(Int64, self.ready(item), 8))

    def read(self, item: Value, like: R) -> R:
        """Consumer: the record that was sent, between `wait` and `done`. Unused fields are free."""
        words = self._words(item)
        values = (
            words[i].bitcast(Float32) if kind == "f32" else TYPES[kind](words[i])
            for i, (kind, _) in enumerate(leaves(like))
        )
        return rebuild(like, values)

    def send_flag(self, item: Value, flag: Value) -> None:
        """Producer of a `flag_pipe`: pass on whether any lane has raised its `flag`."""
        raised = Int32(Boolean(cute.arch.vote_any_sync(flag)))
        store_shared(self.buffer(item), [raised], cute.arch.lane_idx() == 0)
        self.publish(item)

    def receive_flag(self, item: Value) -> Value:
        """Consumer of a `flag_pipe`: the flag. Call this before freeing the tile of that number."""
        self.wait(item)
        return load_shared(self.buffer(item), [Int32])[0] != 0

    def done(self, item: Value) -> None:
        """Consumer: release an item that every lane has read for itself."""
        if not self.place.lanes_read:
            cute.arch.sync_warp()
        self.release(item)

    def _words(self, item: Value) -> Any:
        layout = cute.make_layout(self.place.stage_bytes // 4)
        return cute.make_tensor(shared_pointer(Int32, self.buffer(item), 16), layout)

    def _stage(self, item: Value) -> Value:
        return divide(item, self.place.stages)[1]

    def _phase(self, item: Value) -> Value:
        return divide(item, self.place.stages)[0] & 1

    def ready(self, item: Value) -> Value:
        return self.base + self.place.barriers + self._stage(item) * BARRIER_BYTES

    def free(self, item: Value) -> Value:
        return self.ready(item) + (self.place.frees - self.place.barriers)


def open_pipelines(warp_layout: WarpLayout) -> dict[str, Pipeline]:
    """Set up the pipelines. Every thread of the CTA calls this once, before it takes its role."""
    pipelines = make_pipelines(warp_layout)
    cute.arch.sync_threads()
    sync_cluster(warp_layout)
    return pipelines


def make_pipelines(warp_layout: WarpLayout) -> dict[str, Pipeline]:
    """`open_pipelines`, without the CTA and cluster barriers that must follow."""
    base = shared_start()
    if warp_layout.cluster == 1:
        # The top byte is a CTA's rank, and the assembler would ask for that in every round.
        (base,) = asm("and.b32 $0, $1, 0xffffff;", base, returns=[Int32], pure=True)
    _init_barriers_once(warp_layout, base)
    cute.arch.mbarrier_init_fence()
    return {name: Pipeline(base, place) for name, place in warp_layout.placements.items()}


@cute.jit
def _init_barriers_once(warp_layout: WarpLayout, base: Value) -> None:
    """Initialise the mbarriers under one branch. Predicated singly, they take 4 times the code."""
    if cute.arch.thread_idx()[0] == 0:
        _make_barriers(warp_layout, base)


def _make_barriers(warp_layout: WarpLayout, base: Value) -> None:
    for place in warp_layout.placements.values():
        ready: Value = place.ready_arrivals
        if place.relays:
            ready += select(cute.arch.block_idx()[0] % warp_layout.cluster == 0, place.relays, 0)
        for i, count in enumerate([ready] * place.stages + [place.free_arrivals] * place.stages):
            barrier = base + place.barriers + i * BARRIER_BYTES
            asm("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, count)


def sync_cluster(warp_layout: WarpLayout) -> None:
    """Wait for every thread of the cluster, if there is one. This orders only `mbarrier.init`."""
    if warp_layout.cluster > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


def take_registers(warp_layout: WarpLayout, role: Role) -> None:
    """Set the role's register count (`setmaxnreg`). A warp group calls this together."""
    if role.registers > warp_layout.launch_registers:
        cute.arch.setmaxregister_increase(role.registers)
    else:
        cute.arch.setmaxregister_decrease(role.registers)


class PingPongBarrier(Record):
    """Passes the right to issue MMAs round the warp groups, on named barriers 1 and up.

    One group's softmax then runs under the other groups' MMAs.
    """

    group: int
    groups: Static[int]
    enabled: Static[bool] = True

    def open(self) -> None:
        """The last group hands the first turn to the first."""
        self._signal("arrive", 1, self.group == self.groups - 1)

    def take(self) -> None:
        self._signal("sync", 1 + self.group)

    def pass_on(self) -> None:
        self._signal("arrive", select(self.group == self.groups - 1, 1, 2 + self.group))

    def close(self) -> None:
        """The first group takes the turn that is left over."""
        self._signal("sync", 1, self.group == 0)

    def _signal(self, verb: str, barrier: Value, when: Value = None) -> None:
        if self.enabled:
            asm(f"bar.{verb} $0, {2 * WARP_GROUP * WARP_SIZE};", barrier, when=when)
