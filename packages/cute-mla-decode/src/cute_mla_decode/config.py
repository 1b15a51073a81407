"""What is static in a latent attention kernel, on any chip."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import cute_schedulers
from cute_core import Record
from cute_core.attention.variants.program import parse
from cute_core.device.warp_layout import Pipe, WarpLayout
from cute_core.runtime.spec import Block, Spec

from .sizes import FP8, out_dtype


@dataclass(frozen=True)
class MlaConfig(Spec):
    """Heads, tokens, page sizes, the mask and the way of splitting are all run-time values."""

    dtype: str
    tile_m: int  # tokens x heads
    tile_n: int
    gathers: bool  # threads copy the keys, as pages are too small for TMA
    overhead: int  # what starting a piece costs, in key blocks
    ctas: int = 1  # that share a tile
    segment_blocks: int = 0  # a power of two: the most key blocks in one accumulator; 0 for any
    variant: str = ""  # a `variants.program`
    sparse: bool = False  # each token has its own list of keys
    packed: bool = False  # those come as FP8 records, which are dequantised in shared memory

    def sparse_form(self, packed: bool) -> "MlaConfig":
        """The sparse form of a kernel that `gathers`."""
        return replace(self, sparse=True, packed=packed)

    def topk_slots(self, readers: tuple[str, ...], stages: int) -> tuple[Pipe, ...]:
        """If `sparse`, the pipe that has the cache slot of each of a block's keys, or -1."""
        pipe = Pipe("topk_slots", "schedule", readers, stages, 4 * self.tile_n, align=16)
        return (pipe._replace(lanes_write=True, lanes_read=True),) if self.sparse else ()

    @property
    def fp8(self) -> bool:
        return self.dtype == FP8

    @property
    def element_bytes(self) -> int:
        return 1 if self.fp8 else 2

    @property
    def out_dtype(self) -> str:
        return out_dtype(self.dtype)

    @property
    def replaces_softmax(self) -> bool:
        """Whether the variant replaces softmax."""
        return parse(self.variant).replaces_softmax

    @property
    def negates(self) -> bool:
        """Whether a negative descale takes `mask.NEGATED`. A score hook gets the signed scale."""
        return not (self.sparse or parse(self.variant).changes_scores)

    @property
    @abstractmethod
    def warp_layout(self) -> WarpLayout: ...

    @property
    def block(self) -> Block:
        return self.warp_layout.block

    def example(self) -> Record:
        from .dense import plan
        from .sparse import plan as sparse

        return (sparse.example_params if self.sparse else plan.example_params)(self)

    @classmethod
    def sources(cls) -> tuple[Path, ...]:
        return Path(__file__).parent, Path(cute_schedulers.__file__).parent
