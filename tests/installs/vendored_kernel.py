"""A kernel on cute-schedulers, in the simulator: each token of a ragged batch gets its request."""

from dataclasses import dataclass

import numpy as np
from cutlass import Int64, cute

from cute_core import Address, Record, Sequences
from cute_core.ptx import store_global
from cute_core.runtime.launch import hooked
from cute_core.runtime.spec import Block, Pointer, Spec
from cute_schedulers import Scheduler, Strided, ragged
from ptxsim.hook import SimulatedGpu
from support.target import Target

THREADS, LENGTHS = 32, [70, 0, 1, 100]


class Params(Record):
    owners: Address
    requests: Sequences
    scheduler: Scheduler


@cute.jit
def write_owners(params):
    cursor = params.scheduler.first()
    while cursor.active:
        span = params.requests.read(cursor.tile.batch)
        token = cursor.tile.block * THREADS + cute.arch.thread_idx()[0]
        place = params.owners + 4 * Int64(span.offset + token)
        store_global(place, [cursor.tile.batch], cursor.tile.valid & (token < span.length))
        cursor = params.scheduler.next(cursor)


@dataclass(frozen=True)
class WriteOwners(Spec):
    block = Block(THREADS)

    def example(self):
        requests = Sequences(len(LENGTHS), sum(LENGTHS), Pointer(1))
        scheduler = Scheduler(ragged(requests, heads=1, block_rows=THREADS), Strided(3))
        return Params(Pointer(0), requests, scheduler)

    def trace(self, params):
        write_owners(params)


with hooked(gpu := SimulatedGpu("sm_90a")):
    target, spec = Target(gpu.device, is_gpu=False), WriteOwners("sm_90a")
    owners = target.array(np.full(sum(LENGTHS), -1, np.int32))
    offsets = target.array(np.cumsum([0, *LENGTHS], dtype=np.int32))
    target.launch(spec, spec.example().scheduler.grid, spec.example(), owners, offsets)
assert owners.numpy().tolist() == np.arange(len(LENGTHS)).repeat(LENGTHS).tolist()
