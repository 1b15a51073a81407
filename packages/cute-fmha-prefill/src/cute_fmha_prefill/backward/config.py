"""What is static in the main backward kernel, on any chip."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from cute_core.attention.variants.program import parse
from cute_core.device.tma import ROW_BYTES
from cute_core.device.warp_layout import Pipe, WarpLayout
from cute_core.record import leaves

from .params import any_tile
from .scratch import STATISTICS_BYTES

#: A launch gives at most so many channels of the gradients: no chip has accumulators for more.
MOST_CHANNELS = 256


@dataclass(frozen=True)
class BackwardConfig(ABC):
    """Masks, lengths, raggedness, head counts and determinism are all run-time values."""

    arch: str
    dtype: str
    qk_dim: int  # the head dims, rounded up
    v_dim: int
    tile_n: int  # keys in a work tile
    tile_m: int  # queries in a step of its loop
    q_stages: int = 2  # and as many of dO
    kv_stages: int = 1
    variant: str = ""  # a `variants.program`
    block_sparse: bool = False  # walks a block mask's lists

    ctas: ClassVar[int]  # that share a tile
    dq_in_strips: ClassVar[bool]  # the layout of the dQ accumulator; see `Scratch`
    has_marks: ClassVar[bool] = False  # whether this chip's kernels know `Scratch.marks`
    has_sink_sums: ClassVar[bool] = False  # and `Scratch.sink_sums`

    @property
    def can_skip_clearing(self) -> bool:
        """Whether the kernel can take a dQ accumulator that holds anything."""
        return False

    @property
    def replaces_softmax(self) -> bool:
        return parse(self.variant).replaces_softmax

    @property
    def is_sliced(self) -> bool:
        """Whether each launch, though it sums S and dP over all channels, gives only some."""
        return self.qk_dim > MOST_CHANNELS

    @property
    def dk_dim(self) -> int:
        """The channels of dK, and of dQ, that a launch gives."""
        return min(self.qk_dim, MOST_CHANNELS)

    @property
    def dv_dim(self) -> int:
        return min(self.v_dim, MOST_CHANNELS)

    def swizzle(self, dim: int) -> int:
        """That of the operands whose head dim this is."""
        return ROW_BYTES

    def tiles_pipe(self, followers: tuple[str, ...]) -> Pipe:
        record_bytes = -(-4 * len(leaves(any_tile(self.variant, self.block_sparse))) // 16) * 16
        return Pipe("tiles", "queries", followers, 2, record_bytes, align=16, lanes_read=True)

    def statistics_pipe(self, consumer: str, stages: int) -> Pipe:
        size = self.tile_m * STATISTICS_BYTES
        return Pipe("statistics", "queries", (consumer,), stages, size, align=16, lanes_write=True)

    @property
    @abstractmethod
    def warp_layout(self) -> WarpLayout: ...
