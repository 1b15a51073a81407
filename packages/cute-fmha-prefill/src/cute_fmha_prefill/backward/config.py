"""What is static in the main backward kernel, on any chip."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cute_schedulers
from cute_core import Record
from cute_core.attention.variants.program import parse
from cute_core.device.tma import CHUNK, tile_bytes
from cute_core.device.warp_layout import Pipe, WarpLayout
from cute_core.record import leaves
from cute_core.runtime.spec import Block, Spec

from .params import any_tile
from .scratch import DQ_ACCUM_BYTES, DQ_REDUCERS, STATISTICS_BYTES


@dataclass(frozen=True)
class AnyBackward(Spec):
    dtype: str

    @property
    def proven(self) -> bool:  # type: ignore[override]
        return self.arch == "sm_90a"

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return Path(__file__).parent, Path(cute_schedulers.__file__).parent


@dataclass(frozen=True)
class BackwardConfig(AnyBackward):
    """Masks, lengths, raggedness, head counts and determinism are all run-time values."""

    qk_dim: int  # the head dims, rounded up
    v_dim: int
    tile_n: int  # of a tile
    tile_m: int  # of a step
    q_stages: int = 2  # and of the output's gradient
    kv_stages: int = 1
    dq_stages: int = 1  # for each adder
    variant: str = ""  # a `variants.program`

    @property
    def replaces_softmax(self) -> bool:
        return parse(self.variant).replaces_softmax

    @property
    def chunks(self) -> int:
        return -(-self.qk_dim // CHUNK)

    @property
    def halves_queries(self) -> bool:
        """Whether an adder has half of a step's queries, and not every other chunk of channels."""
        return False

    @property
    def dq_slice_rows(self) -> int:
        return self.tile_m // DQ_REDUCERS if self.halves_queries else self.tile_m

    def dq_slices(self, reducer: Any) -> list[tuple[Any, Any]]:
        """An adder's share of a step's gradients of queries, each as (chunk, first query)."""
        if self.halves_queries:
            return [(chunk, reducer * self.dq_slice_rows) for chunk in range(self.chunks)]
        return [(chunk + reducer, 0) for chunk in range(0, self.chunks, DQ_REDUCERS)]

    def common_pipes(
        self, followers: tuple[str, ...], multiplier: str, weigher: str, stager: str, k_dim: int
    ) -> tuple[Pipe, ...]:
        """Given the roles that issue products, that form weights and that stage the sums."""
        queries, keys, users = self.tile_m, self.tile_n, (multiplier,)
        record_bytes = -(-4 * len(leaves(any_tile(self.variant))) // 16) * 16
        statistics = "statistics", "queries", (weigher,), self.q_stages, queries * STATISTICS_BYTES
        dq_accum = (
            "dq_accum",
            stager,
            ("add",),
            DQ_REDUCERS * self.dq_stages,
            self.dq_slice_rows * DQ_ACCUM_BYTES,
        )
        return (
            Pipe("tiles", "queries", followers, 2, record_bytes, align=16, lanes_read=True),
            Pipe("k", "keys", users, self.kv_stages, tile_bytes(keys, k_dim)),
            Pipe("v", "keys", users, self.kv_stages, tile_bytes(keys, self.v_dim)),
            Pipe("q", "queries", users, self.q_stages, tile_bytes(queries, self.qk_dim)),
            Pipe("grad_out", "queries", users, self.q_stages, tile_bytes(queries, self.v_dim)),
            Pipe(*statistics, align=16, lanes_write=True),  # a stage is free when that of q is
            Pipe(*dq_accum, alternating=True),
        )

    @property
    @abstractmethod
    def warp_layout(self) -> WarpLayout: ...

    @property
    def block(self) -> Block:
        return self.warp_layout.block

    def example(self) -> Record:
        from .params_builder import example

        return example(self).main
