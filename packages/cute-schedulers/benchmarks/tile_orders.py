"""The tile orders compared on one kernel with causal attention's traffic and no arithmetic.

The tile of query block `b` reads its head's key blocks `b` down to 0. Its time therefore shows both
how evenly an order loads the SMs and how often it finds the keys in L2.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cutlass import Int32, Int64, cute, range_constexpr

import cute_schedulers as cs
from benchmarks.bare import gpu_or_exit, microseconds
from cute_core import Address, Record, Sequences
from cute_core.device.pipeline import Pipeline, open_pipelines
from cute_core.device.warp_layout import LIMITS, Pipe, Role, WarpLayout
from cute_core.ptx import asm
from cute_core.runtime.spec import Block, Pointer, Spec
from support.memory import array

BLOCKS, HEADS, BATCH = 64, 16, 2
BLOCK_BYTES, READERS = 64 << 10, 512
HEAD_BYTES, L2_BYTES = BLOCKS * BLOCK_BYTES, 16 << 20
KEYS, COUNTER, OFFSETS = map(Pointer, range(3))

ORDERS = {
    "linear": cs.linear(BLOCKS, HEADS, BATCH),
    "longest_first, ignoring L2": cs.longest_first(
        BLOCKS, HEADS, BATCH, head_bytes=1, l2_bytes=L2_BYTES
    ),
    "longest_first": cs.longest_first(
        BLOCKS, HEADS, BATCH, head_bytes=HEAD_BYTES, l2_bytes=L2_BYTES
    ),
    "ragged, longest_first": cs.ragged(
        Sequences(BATCH, BATCH * BLOCKS, OFFSETS),
        HEADS,
        block_rows=1,
        longest_first=True,
        key_bytes=BLOCK_BYTES,
        l2_bytes=L2_BYTES,
    ),
}


def dispatches(sm_count: int) -> dict[str, cs.Dispatch]:
    return {
        "Single": cs.Single(),
        "Strided": cs.Strided(sm_count),
        "Atomic": cs.Atomic(sm_count, COUNTER),
    }


class Params(Record):
    slots: tuple[Address, ...]
    scheduler: cs.Scheduler


@dataclass(frozen=True)
class ReadKeys(Spec):
    order: str
    dispatch: str

    @property
    def warp_layout(self) -> WarpLayout:
        roles = (
            Role("schedule", range(0, 1), 96),
            Role("idle", range(1, 4), 96),
            Role("read", range(4, 20), 96),
        )
        return WarpLayout(
            self.arch, roles, (Pipe("tiles", "schedule", ("read",), 1, 48, align=16),)
        )

    @property
    def block(self) -> Block:
        # All the shared memory, as attention would take it: one CTA to an SM.
        return self.warp_layout.block._replace(shared_bytes=LIMITS[self.arch].shared_bytes)

    def example(self, sm_count: int = 1) -> Params:
        scheduler = cs.Scheduler(ORDERS[self.order], dispatches(sm_count)[self.dispatch])
        return Params((KEYS, COUNTER, OFFSETS), scheduler)

    def trace(self, params: Params) -> None:
        read_keys(params.slots[0], params.scheduler, open_pipelines(self.warp_layout)["tiles"])

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return *super().sources(), Path(cs.__file__).parent


@cute.jit
def read_keys(keys: Address, scheduler: cs.Scheduler, tiles: Pipeline) -> None:
    number, reader = Int32(0), cute.arch.thread_idx()[0] - 128
    cursor = scheduler.first()
    if cute.arch.warp_idx() == 0:
        while cursor.active:
            tiles.send(number, cursor)
            number += 1
            tiles.acquire(number)  # ask for a tile only when the readers are at their last block
            cursor = scheduler.next(cursor)
        tiles.send(number, cursor)
    elif reader >= 0:
        bits = Int32(0)
        while cursor.active:
            tiles.wait(number)
            cursor = tiles.read(number, cursor)
            tile = cursor.tile
            if cursor.active:
                for block in range(tile.block, -1, -1):
                    if block == 0:
                        tiles.done(number)
                    first = ((tile.batch * HEADS + tile.head) * BLOCKS + block) * BLOCK_BYTES
                    for offset in range_constexpr(0, BLOCK_BYTES, 16 * READERS):
                        address = keys + Int64(first + offset + 16 * reader)
                        text = "ld.global.cg.v4.b32 {$0, $1, $2, $3}, [$4];"
                        a, b, c, d = asm(text, address, returns=[Int32] * 4, pure=True)
                        bits |= a | b | c | d
            number += 1
        if bits != 0:  # never, but the loads must count for something
            array(Int32, keys)[0] = bits


def main() -> None:
    gpu = gpu_or_exit()
    sm_count = gpu.device.sm_count
    memory = np.zeros(BATCH * HEADS * HEAD_BYTES, np.uint8), np.zeros(1, np.int32)
    arrays = [*map(gpu.array, (*memory, np.arange(BATCH + 1, dtype=np.int32) * BLOCKS))]
    print(f"| Order, µs | {' | '.join(dispatches(1))} |\n|---|---:|---:|---:|")
    for order in ORDERS:
        times = []
        for dispatch in dispatches(1):
            spec = ReadKeys(gpu.arch, order, dispatch)
            params = spec.example(sm_count)
            times.append(microseconds(gpu.prepare(spec, params.scheduler.grid, params, *arrays)))
        print(f"| {order} | {' | '.join(f'{us:.0f}' for us in times)} |")


if __name__ == "__main__":
    main()
