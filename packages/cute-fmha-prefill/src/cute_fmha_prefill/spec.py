"""What is static in a prefill kernel, on any chip."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import cute_schedulers
from cute_core import Record
from cute_core.roles import Team
from cute_core.spec import Block, Spec


@dataclass(frozen=True)
class PrefillSpec(Spec):
    """Mask bounds, lengths, head counts and the exact head dims are all run-time values."""

    dtype: str
    qk_dim: int  # the head dims, rounded up
    v_dim: int
    ragged: bool  # the queries; keys can be ragged in any kernel
    slab_rows: int  # query rows that are loaded together
    block_keys: int
    q_stages: int
    kv_stages: int
    slabs: int = 1  # in each CTA's share of a tile
    ctas: int = 1  # that share a tile, each loading its part of the keys and values
    segment_blocks: int = 0  # a power of two: the most key blocks in one accumulator; 0 for any
    serves: bool = False  # it takes a page table, a sink and left padding, and splits keys
    gathers: bool = False  # threads copy the keys, as pages are too small for TMA

    stores_by_tma: ClassVar[bool] = False

    @property
    def parts(self) -> int:
        return self.ctas * self.slabs

    @property
    @abstractmethod
    def team(self) -> Team: ...

    @property
    def block(self) -> Block:
        return self.team.block

    def example(self) -> Record:
        from .plan import example_params

        return example_params(self)

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return Path(__file__).parent, Path(cute_schedulers.__file__).parent
