"""Tiles, roles, pipes and tensor memory of the Blackwell kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.device.warp_layout import Columns, Pipe, Role, WarpLayout
from cute_core.fast_math import select

from ...config import BackwardConfig
from ...scratch import DQ_REDUCERS

KEYS, QUERIES = 128, CHUNK
GROUP_QUERIES = QUERIES // 2  # that each group of the `weigh` role takes
_MANY, _SOME, _FEW = 128, 96, 64  # registers


@dataclass(frozen=True)
class BackwardSm100(BackwardConfig):
    @property
    def first_chunks(self) -> list[int]:
        """Of the products for the queries' gradients, which take two chunks of the keys each.

        A lone chunk is followed by zeros, and the last of three goes with the one before again.
        """
        return [max(min(first, self.chunks - 2), 0) for first in range(0, self.chunks, DQ_REDUCERS)]

    def dq_slices(self, reducer: Any) -> list[tuple[Any, Any]]:
        """A repeated chunk gets a number that no call has."""
        chunks = (first + reducer for first in self.first_chunks)
        return [(select(x < DQ_REDUCERS * i, self.chunks, x), 0) for i, x in enumerate(chunks)]

    @cached_property
    def warp_layout(self) -> WarpLayout:
        roles = (
            Role("weigh", range(8), _MANY),
            Role("stage", range(8, 12), _SOME, groups=DQ_REDUCERS),
            Role("mma", range(12, 13), _FEW),
            Role("queries", range(13, 14), _FEW),
            Role("keys", range(14, 15), _FEW),
            Role("add", range(15, 15 + DQ_REDUCERS), _FEW, groups=DQ_REDUCERS),
            Role("idle", range(15 + DQ_REDUCERS, 20), _FEW),
        )
        followers, k_dim = ("weigh", "stage", "mma", "keys", "add"), max(self.qk_dim, 2 * CHUNK)
        pipes = (
            *self.common_pipes(followers, "mma", "weigh", "stage", k_dim),
            Pipe("scores", "mma", ("weigh",), 1, 0),
            Pipe("weights", "weigh", ("mma",), 1, 0),
            Pipe("dp", "mma", ("weigh",), 1, 0),
            Pipe("grad_scores", "weigh", ("mma",), 2, tile_bytes(KEYS, QUERIES)),
            Pipe("grad_q", "mma", ("stage",), 1, 0),
            Pipe("totals", "mma", ("stage",), 1, 0),
            Pipe("finished", "stage", ("mma",), 1, 0),
        )
        tmem = (
            *(Columns(name, QUERIES) for name in ("scores", "dp", "grad_q")),
            Columns("grad_v", self.v_dim),
            Columns("grad_k", self.qk_dim),
        )
        # The spare bytes are for the address of the tensor memory.
        return WarpLayout(self.arch, roles, pipes, tmem, leaders=("mma",), spare_bytes=4)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)


def choices(dtype: str, has_variant: bool) -> list[BackwardConfig]:
    """Tensor memory has no room for wider heads."""
    return [
        BackwardSm100("sm_100a", dtype, 64, 64, KEYS, QUERIES, q_stages=3, kv_stages=2),
        BackwardSm100("sm_100a", dtype, 96, 96, KEYS, QUERIES, q_stages=3),
        BackwardSm100("sm_100a", dtype, 128, 128, KEYS, QUERIES, q_stages=3),
        BackwardSm100("sm_100a", dtype, 192, 128, KEYS, QUERIES),
    ]
