"""Warp roles and the pipes between them, declared as data.

Arrival counts, shared-memory offsets and every budget follow from the declaration and are checked
when it is made, long before a compiler sees it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from .fast_math import WARP_SIZE
from .spec import Block

WARP_GROUP = 4  # warps
BARRIER_BYTES = 8
_REGISTER_FILE = 1 << 16
_MAX_WARPS = 32


class Limits(NamedTuple):
    shared_bytes: int
    tmem_columns: int


LIMITS = {"sm_90a": Limits(227 << 10, 0), "sm_100a": Limits(227 << 10, 512)}


class Role(NamedTuple):
    name: str
    warps: range
    registers: int  # per thread


class Pipe(NamedTuple):
    """A ring of shared-memory stages, each with a `ready` and a `free` barrier.

    One lane of each producer warp arrives on `ready`, one of each consumer warp on `free`.
    """

    name: str
    producer: str
    consumers: tuple[str, ...]
    stages: int
    stage_bytes: int
    align: int = 1024  # a 128-byte swizzle repeats after eight rows


class Placement(NamedTuple):
    """Where a pipe lies in shared memory, and how many arrivals its barriers expect."""

    stages: int
    stage_bytes: int
    buffers: int
    barriers: int  # all `ready` ones, then all `free` ones
    ready_arrivals: int
    free_arrivals: int


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class Team:
    """The roles and pipes of one CTA."""

    arch: str
    roles: tuple[Role, ...]
    pipes: tuple[Pipe, ...]
    tmem_columns: int = 0

    def __post_init__(self) -> None:
        _require(self.arch in LIMITS, f"arch must be one of {list(LIMITS)}, got {self.arch!r}")
        self._check_warps()
        self._check_registers()
        self._check_pipes()
        for what, used, limit in zip(
            ("bytes of shared memory", "columns of tensor memory"),
            (self.block.shared_bytes, self.tmem_columns),
            LIMITS[self.arch],
            strict=True,
        ):
            _require(used <= limit, f"{used} {what} are needed, and {self.arch} has {limit}")

    def role(self, name: str) -> Role:
        return next(role for role in self.roles if role.name == name)

    @property
    def warps(self) -> int:
        return sum(len(role.warps) for role in self.roles)

    @property
    def launch_registers(self) -> int:
        """What each thread starts with; roles then trade registers among themselves."""
        return min(_REGISTER_FILE // (self.warps * WARP_SIZE), 255) // 8 * 8

    @cached_property
    def placements(self) -> dict[str, Placement]:
        placements, buffers = {}, 0
        barriers = sum(pipe.stages * pipe.stage_bytes for pipe in self.pipes)
        for pipe in sorted(self.pipes, key=lambda pipe: -pipe.align):
            ready = len(self.role(pipe.producer).warps)
            free = sum(len(self.role(name).warps) for name in pipe.consumers)
            placements[pipe.name] = Placement(
                pipe.stages, pipe.stage_bytes, buffers, barriers, ready, free
            )
            buffers += pipe.stages * pipe.stage_bytes
            barriers += pipe.stages * 2 * BARRIER_BYTES
        return placements

    @property
    def block(self) -> Block:
        shared = sum(pipe.stages * (pipe.stage_bytes + 2 * BARRIER_BYTES) for pipe in self.pipes)
        return Block(self.warps * WARP_SIZE, shared)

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
            _require(
                len(set(ends)) == len(ends) > 1,
                f"pipe {pipe.name} must join a producer to other, distinct roles, got {ends}",
            )
            _require(pipe.stages > 0, f"pipe {pipe.name} needs a stage, got {pipe.stages}")
            _require(
                pipe.align in (8, 16, 128, 1024) and pipe.stage_bytes % pipe.align == 0,
                f"pipe {pipe.name} needs an alignment of 8, 16, 128 or 1024 that divides its "
                f"{pipe.stage_bytes} bytes, got {pipe.align}",
            )
