"""Warp roles and the pipes between them, declared as data.

Arrival counts, shared-memory offsets and every budget follow from the declaration and are checked
when it is made, long before a compiler sees it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from ..fast_math import WARP_SIZE
from ..runtime.architectures import ARCHITECTURES
from ..runtime.spec import Block

WARP_GROUP = 4  # warps
BARRIER_BYTES = 8
_REGISTER_FILE = 1 << 16
_MAX_WARPS = 32


class Role(NamedTuple):
    name: str
    warps: range
    registers: int  # per thread
    groups: int = 1  # equal parts of the role, which take an alternating pipe's items in turn


class Pipe(NamedTuple):
    """Declares a `Pipeline`: shared-memory stages, each with a `ready` and a `free` barrier.

    One lane of each producer warp arrives on `ready`, one of each consumer warp on `free`. Where
    the lanes write or read a stage themselves, let them all arrive: compute-sanitizer's racecheck
    does not see that one speaks for the others.
    """

    name: str
    producer: str
    consumers: tuple[str, ...]
    stages: int
    stage_bytes: int
    align: int = 1024  # a 128-byte swizzle repeats after eight rows
    alternating: bool = False
    # One end is a leader in the first CTA; the other end is in every CTA.
    cta_pair: bool = False
    lanes_write: bool = False
    lanes_read: bool = False
    broadcast: bool = False  # every CTA's producer publishes to every CTA of the cluster
    relayed: bool = False  # in the cluster's first CTA, an item is ready once it is so in all
    feeds: str = ""  # uses the stages of that pipe: its consumer rewrites them in place


def flag_pipe(name: str, producer: str, consumer: str, tiles: Pipe) -> Pipe:
    """A pipe with a flag for each of the `tiles`, sent later. Freeing a tile frees its flag."""
    return Pipe(name, producer, (consumer,), tiles.stages, 16, align=16, lanes_write=True)


class Columns(NamedTuple):
    """Buffers of equal width in tensor memory."""

    name: str
    width: int
    buffers: int = 1


class Placement(NamedTuple):
    """Where a pipe lies in shared memory, and how many arrivals its barriers expect."""

    stages: int
    stage_bytes: int
    buffers: int
    barriers: int  # all `ready` ones, then all `free` ones
    frees: int  # the `free` ones that its producer waits for
    ready_arrivals: int
    free_arrivals: int
    ready_in_leader: bool  # all CTAs arrive on the barriers of the cluster's first
    free_in_leader: bool
    lanes_write: bool
    lanes_read: bool
    relays: int  # further arrivals on `ready`, in the cluster's first CTA


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class WarpLayout:
    """The roles and pipes of one CTA."""

    arch: str
    roles: tuple[Role, ...]
    pipes: tuple[Pipe, ...]
    tmem: tuple[Columns, ...] = ()
    cluster: int = 1
    leaders: tuple[str, ...] = ()  # the roles that, in a cluster's first CTA, work for them all
    spare_bytes: int = 0  # further bytes of shared memory, after the barriers

    def __post_init__(self) -> None:
        _require(
            self.arch in ARCHITECTURES,
            f"arch must be one of {list(ARCHITECTURES)}, got {self.arch!r}",
        )
        self._check_warps()
        self._check_registers()
        self._check_pipes()
        self._check_tmem()
        used = self.block.shared_bytes
        limit = ARCHITECTURES[self.arch].shared_bytes
        _require(
            used <= limit, f"{used} bytes of shared memory are needed, and {self.arch} has {limit}"
        )

    def role(self, name: str) -> Role:
        return next(role for role in self.roles if role.name == name)

    @property
    def warps(self) -> int:
        return sum(len(role.warps) for role in self.roles)

    @property
    def launch_registers(self) -> int:
        """The registers that each thread starts with; roles then trade them among themselves."""
        return min(_REGISTER_FILE // (self.warps * WARP_SIZE), 255) // 8 * 8

    @property
    def tmem_columns(self) -> int:
        """How many columns to allocate: a power of two, from 32 up."""
        used = sum(columns.width * columns.buffers for columns in self.tmem)
        return used and max(1 << (used - 1).bit_length(), 32)

    def column(self, name: str, buffer: Any) -> Any:
        """The first column of a buffer in tensor memory."""
        index = [columns.name for columns in self.tmem].index(name)
        before = sum(columns.width * columns.buffers for columns in self.tmem[:index])
        return before + buffer * self.tmem[index].width

    def _leads(self, names: tuple[str, ...]) -> bool:
        return len(names) == 1 and names[0] in self.leaders

    def _arrivals(self, pipe: Pipe, names: tuple[str, ...], all_lanes: bool) -> int:
        roles = [self.role(name) for name in names]
        warps = sum(len(role.warps) // (role.groups if pipe.alternating else 1) for role in roles)
        from_all = names == (pipe.producer,) if pipe.broadcast else pipe.cta_pair
        ctas = self.cluster if from_all and not self._leads(names) else 1
        return ctas * warps * (WARP_SIZE if all_lanes else 1)

    @cached_property
    def placements(self) -> dict[str, Placement]:
        placements = {}
        buffers = 0
        barriers = sum(pipe.stages * pipe.stage_bytes for pipe in self.pipes)
        for pipe in sorted(self.pipes, key=lambda pipe: -pipe.align):
            ends = ((pipe.producer,), pipe.consumers)
            remote = pipe.cta_pair and self.cluster > 1
            placements[pipe.name] = Placement(
                pipe.stages,
                pipe.stage_bytes,
                buffers,
                barriers,
                barriers + pipe.stages * BARRIER_BYTES,
                ready_arrivals=self._arrivals(pipe, ends[0], pipe.lanes_write),
                free_arrivals=self._arrivals(pipe, ends[1], pipe.lanes_read),
                ready_in_leader=remote and self._leads(ends[1]),
                free_in_leader=remote and self._leads(ends[0]),
                lanes_write=pipe.lanes_write,
                lanes_read=pipe.lanes_read,
                relays=(self.cluster - 1) * pipe.relayed,
            )
            buffers += pipe.stages * pipe.stage_bytes
            barriers += pipe.stages * 2 * BARRIER_BYTES
        for pipe in self.pipes:
            if pipe.feeds:
                _, stage_bytes, buffers, _, frees, *_ = placements[pipe.feeds]
                own = placements[pipe.name]
                placements[pipe.name] = own._replace(
                    stage_bytes=stage_bytes, buffers=buffers, frees=frees
                )
        return placements

    @property
    def spare(self) -> int:
        """Where the spare bytes start in shared memory."""
        return sum(pipe.stages * (pipe.stage_bytes + 2 * BARRIER_BYTES) for pipe in self.pipes)

    @property
    def block(self) -> Block:
        return Block(self.warps * WARP_SIZE, self.spare + self.spare_bytes, self.cluster)

    def _check_warps(self) -> None:
        names = [role.name for role in self.roles]
        _require(len(set(names)) == len(names), f"role names must be unique, got {names}")
        warps = [warp for role in self.roles for warp in role.warps]
        _require(
            warps == list(range(len(warps))) and all(role.warps for role in self.roles),
            f"roles must list warps 0, 1, 2, ... once each and in order, got {warps}",
        )
        _require(
            len(warps) % WARP_GROUP == 0 and 0 < len(warps) <= _MAX_WARPS,
            f"a CTA has whole warp groups and at most {_MAX_WARPS} warps, got {len(warps)} warps",
        )

    def _check_registers(self) -> None:
        for role in self.roles:
            _require(
                role.registers in range(24, 257, 8),
                f"{role.name} must have a multiple of 8 from 24 to 256 registers, "
                f"got {role.registers}",
            )
        for a, b in pairwise(self.roles):
            _require(
                b.warps.start % WARP_GROUP == 0 or a.registers == b.registers,
                f"{a.name} and {b.name} share a warp group, so they need equal registers",
            )
        used = sum(len(role.warps) * role.registers for role in self.roles) * WARP_SIZE
        limit = self.warps * self.launch_registers * WARP_SIZE
        _require(used <= limit, f"{used} registers are needed, and the CTA has {limit}")

    def _check_pipes(self) -> None:
        names = [pipe.name for pipe in self.pipes]
        _require(len(set(names)) == len(names), f"pipe names must be unique, got {names}")
        roles = {role.name for role in self.roles}
        for pipe in self.pipes:
            ends = (pipe.producer, *pipe.consumers)
            _require(roles >= set(ends), f"pipe {pipe.name} names an unknown role among {ends}")
            # A role can meet itself in its other groups, or by a broadcast in the other CTAs.
            meets_itself = pipe.broadcast or self.role(pipe.producer).groups > 1
            _require(
                len(ends) > 1 and len(set(ends)) >= len(ends) - meets_itself,
                f"pipe {pipe.name} must join a producer to other, distinct roles, got {ends}",
            )
            _require(pipe.stages > 0, f"pipe {pipe.name} needs a stage, got {pipe.stages}")
            _require(
                pipe.align in (8, 16, 128, 1024) and pipe.stage_bytes % pipe.align == 0,
                f"pipe {pipe.name} needs an alignment of 8, 16, 128 or 1024 that divides its "
                f"{pipe.stage_bytes} bytes, got {pipe.align}",
            )
            _require(
                not pipe.cta_pair or self._leads((pipe.producer,)) or self._leads(pipe.consumers),
                f"pipe {pipe.name} is paired, so one end must be a leader alone: {self.leaders}",
            )
            for role in map(self.role, ends if pipe.alternating else ()):
                _require(
                    len(role.warps) % role.groups == pipe.stages % role.groups == 0,
                    f"{role.name} has {role.groups} groups, which must divide its warps and the "
                    f"{pipe.stages} stages of pipe {pipe.name}",
                )

    def _check_tmem(self) -> None:
        names = [columns.name for columns in self.tmem]
        _require(len(set(names)) == len(names), f"column names must be unique, got {names}")
        used = sum(columns.width * columns.buffers for columns in self.tmem)
        limit = ARCHITECTURES[self.arch].tmem_columns
        _require(
            used <= limit,
            f"{used} columns of tensor memory are needed, and {self.arch} has {limit}",
        )
