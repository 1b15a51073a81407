"""Tile sizes, warp roles and pipes of the Hopper kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from cute_core.attention.variants.program import parse
from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.device.warp_layout import WARP_GROUP, Pipe, Role, WarpLayout

from ...config import BackwardConfig
from ...scratch import DQ_ACCUM_BYTES, DQ_REDUCERS

GROUPS, GROUP_KEYS = DQ_REDUCERS, 64
SCORE_STAGES = 2
_TILE_ALIGN = 1024
_ENTRY_BYTES = 16  # a word, padded to the alignment of the statistics
_REGISTERS = 24, 240  # of a loading thread, and of a computing one


class DqSlice(NamedTuple):
    """A part of a step's dQ, which one MMA gives and one bulk copy takes."""

    chunk: Any  # of channels
    query: Any  # its first
    rows: int


@dataclass(frozen=True)
class BackwardSm90(BackwardConfig):
    dq_stages: int = 1  # for each dQ reducer

    ctas = 1
    dq_in_strips = False
    has_marks = True
    has_sink_sums = True

    @property
    def chunks(self) -> int:
        return -(-self.dk_dim // CHUNK)

    @property
    def is_wide(self) -> bool:
        """Whether the warp groups have the same keys, as one cannot hold both dK and dV."""
        return self.tile_n == GROUP_KEYS

    @property
    def has_slopes(self) -> bool:
        """Whether a variant makes P's derivative differ from P."""
        return self.replaces_softmax or parse(self.variant).changes_every_block

    @property
    def early_dk(self) -> bool:
        """Whether dK comes before dQ, which frees Q's stage sooner.

        It slows steps with several slices of dQ, and deterministic calls under a block mask.
        """
        return len(self.dq_slices(0)) == 1 and not self.block_sparse

    def dq_slices(self, reducer: Any) -> list[DqSlice]:
        """A reducer has every other chunk, and half the queries of one that is left over.

        A half reads as much of K from shared memory as a whole does.
        """
        paired, half = self.chunks - self.chunks % DQ_REDUCERS, self.tile_m // DQ_REDUCERS
        whole = [DqSlice(i + reducer, 0, self.tile_m) for i in range(0, paired, DQ_REDUCERS)]
        return whole + [DqSlice(i, reducer * half, half) for i in range(paired, self.chunks)]

    @property
    def can_skip_clearing(self) -> bool:
        """The steps of wider heads are too short to hide the wait for a row's first store."""
        return len(self.dq_slices(0)) == 1

    @property
    def score_bytes(self) -> int:
        """The bytes of a step's dS."""
        return tile_bytes(self.tile_m, self.tile_n)

    @property
    def scores_start(self) -> int:
        return -(-self.warp_layout.spare // _TILE_ALIGN) * _TILE_ALIGN

    @cached_property
    def warp_layout(self) -> WarpLayout:
        load_registers, compute_registers = _REGISTERS
        roles = (
            Role("queries", range(1), load_registers),
            Role("keys", range(1, 2), load_registers),
            Role("reduce", range(2, WARP_GROUP), load_registers, groups=DQ_REDUCERS),
            Role(
                "compute",
                range(WARP_GROUP, WARP_GROUP * (1 + GROUPS)),
                compute_registers,
                groups=GROUPS,
            ),
        )
        queries, keys, users = self.tile_m, self.tile_n, ("compute",)
        entry_bytes = _ENTRY_BYTES if self.block_sparse else 0
        statistics = self.statistics_pipe("compute", self.q_stages)
        grad_out = Pipe(
            "grad_out", "queries", users, self.q_stages, tile_bytes(queries, self.v_dim)
        )
        pipes = (
            self.tiles_pipe(followers=("keys", "reduce", "compute")),
            Pipe("k", "keys", users, self.kv_stages, tile_bytes(keys, self.qk_dim)),
            Pipe("v", "keys", users, self.kv_stages, tile_bytes(keys, self.v_dim)),
            Pipe("q", "queries", users, self.q_stages, tile_bytes(queries, self.qk_dim)),
            grad_out._replace(lanes_read=True),  # it frees the statistics too
            statistics._replace(stage_bytes=statistics.stage_bytes + entry_bytes),
            Pipe(
                "dq_accum",
                "compute",
                ("reduce",),
                DQ_REDUCERS * self.dq_stages,
                self.dq_slices(0)[0].rows * DQ_ACCUM_BYTES,
                alternating=True,
            ),
            *[
                Pipe(
                    "p",
                    "compute",
                    users,
                    stages=1,
                    stage_bytes=0,
                    lanes_write=True,
                    lanes_read=True,
                )
            ]
            * self.is_wide,
        )
        padding = -WarpLayout(self.arch, roles, pipes).spare % _TILE_ALIGN
        return WarpLayout(
            self.arch, roles, pipes, spare_bytes=padding + SCORE_STAGES * self.score_bytes
        )


def choices(arch: str, dtype: str, has_variant: bool) -> list[BackwardConfig]:
    """The largest `tile_m` that fits the registers; a variant's derivatives need some too."""
    config = partial(BackwardSm90, arch, dtype)
    return [
        config(qk_dim=64, v_dim=64, tile_n=128, tile_m=96 if has_variant else 128, kv_stages=2),
        config(qk_dim=96, v_dim=96, tile_n=128, tile_m=64 if has_variant else 80),
        config(qk_dim=128, v_dim=128, tile_n=128, tile_m=64 if has_variant else 80),
        config(qk_dim=192, v_dim=128, tile_n=128, tile_m=32 if has_variant else 48, dq_stages=2),
        config(qk_dim=256, v_dim=256, tile_n=64, tile_m=48, dq_stages=2),
        config(qk_dim=512, v_dim=512, tile_n=64, tile_m=32, q_stages=1),
    ]
