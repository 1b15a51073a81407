"""Tiles, roles, pipes and tensor memory of the Blackwell kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.device.warp_layout import Columns, Pipe, Role, WarpLayout
from cute_core.fast_math import select

from ...config import BackwardConfig
from ...scratch import DQ_REDUCERS

KEYS = 128
QUERIES = CHUNK
GROUP_QUERIES = QUERIES // 2  # queries of a step, for each softmax warp group
_SOFTMAX_REGISTERS = 128
_EPILOGUE_REGISTERS = 96
_OTHER_REGISTERS = 64


@dataclass(frozen=True)
class BackwardSm100(BackwardConfig):
    @property
    def first_chunks(self) -> list[int]:
        """The first chunk of K for each dQ MMA, which takes two chunks.

        A lone chunk is followed by zeros, and the last of three goes with the one before again.
        """
        return [max(min(first, self.chunks - 2), 0) for first in range(0, self.chunks, DQ_REDUCERS)]

    def dq_slices(self, reducer: Any) -> list[tuple[Any, Any]]:
        """As in the base class. A chunk that is computed twice is given an index past the last."""
        chunks = (first + reducer for first in self.first_chunks)
        return [(select(x < DQ_REDUCERS * i, self.chunks, x), 0) for i, x in enumerate(chunks)]

    @cached_property
    def warp_layout(self) -> WarpLayout:
        roles = (
            Role("softmax", range(8), _SOFTMAX_REGISTERS),
            Role("epilogue", range(8, 12), _EPILOGUE_REGISTERS, groups=DQ_REDUCERS),
            Role("mma", range(12, 13), _OTHER_REGISTERS),
            Role("queries", range(13, 14), _OTHER_REGISTERS),
            Role("keys", range(14, 15), _OTHER_REGISTERS),
            Role("reduce", range(15, 15 + DQ_REDUCERS), _OTHER_REGISTERS, groups=DQ_REDUCERS),
            Role("idle", range(15 + DQ_REDUCERS, 20), _OTHER_REGISTERS),
        )
        followers = ("softmax", "epilogue", "mma", "keys", "reduce")
        k_dim = max(self.qk_dim, 2 * CHUNK)
        pipes = (
            *self.common_pipes(followers, "mma", "softmax", "epilogue", k_dim),
            Pipe("scores", "mma", ("softmax",), stages=1, stage_bytes=0),
            Pipe("p", "softmax", ("mma",), stages=1, stage_bytes=0),
            Pipe("dp", "mma", ("softmax",), stages=1, stage_bytes=0),
            Pipe("ds", "softmax", ("mma",), stages=2, stage_bytes=tile_bytes(KEYS, QUERIES)),
            Pipe("grad_q", "mma", ("epilogue",), stages=1, stage_bytes=0),
            Pipe("dkv", "mma", ("epilogue",), stages=1, stage_bytes=0),
            Pipe("finished", "epilogue", ("mma",), stages=1, stage_bytes=0),
        )
        tmem = (
            *(Columns(name, QUERIES) for name in ("scores", "dp", "grad_q")),
            Columns("grad_v", self.v_dim),
            Columns("grad_k", self.qk_dim),
        )
        # The spare bytes are for the address of the tensor memory.
        return WarpLayout(self.arch, roles, pipes, tmem, leaders=("mma",), spare_bytes=4)


def choices(arch: str, dtype: str, has_variant: bool) -> list[BackwardConfig]:
    """Tensor memory has no room for wider heads."""
    config = partial(BackwardSm100, arch, dtype, tile_n=KEYS, tile_m=QUERIES)
    return [
        config(qk_dim=64, v_dim=64, q_stages=3, kv_stages=2),
        config(qk_dim=96, v_dim=96, q_stages=3),
        config(qk_dim=128, v_dim=128, q_stages=3),
        config(qk_dim=192, v_dim=128),
    ]
