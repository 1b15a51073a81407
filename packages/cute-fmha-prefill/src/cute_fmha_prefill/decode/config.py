"""What is static in the decode kernel, and how it lays out shared memory."""

from dataclasses import dataclass

from cute_core.attention.variants.program import parse
from cute_core.device.tma import tile_bytes
from cute_core.fast_math import WARP_SIZE
from cute_core.runtime.spec import Block
from cute_core.runtime.tensors import FP8_DTYPES, element_bytes, out_dtype
from cute_schedulers.proportional import SCRATCH_BYTES

from ..block_mask import KEY_STEP

#: The N of an MMA: rows come in groups of so many, and a thread has two adjacent ones of each.
GROUP_ROWS = 8
#: The most partial results that are merged at a time.
MOST_PARTIALS = 32
#: In a partial result, the sector after a pair of rows holds their LSEs.
SECTOR = 32
#: A warp's table of the weights in a merge, and what it sets aside during its main loop.
WEIGHTS_BYTES, PARKED_BYTES = MOST_PARTIALS * GROUP_ROWS * 4, 128


@dataclass(frozen=True)
class DecodeConfig:
    """Head counts, page sizes, masks and the exact head dims are all run-time values."""

    dtype: str
    kv_dtype: str  # the query's, or FP8
    qk_dim: int  # the head dims, rounded up
    v_dim: int
    tile_m: int  # a team's query rows, of the tokens x the query heads of one KV head
    tile_n: int  # keys in a block, which one warp takes
    stages: int  # of K, and of V
    warps: int
    state_registers: int  # the most for O, Q and the softmax
    variant: str = ""  # a `variants.program`
    # The most that a warp sums in one accumulator, which truncates; see `SegmentSum`.
    segment_blocks: int = 2048
    block_sparse: bool = False  # walks a block mask's lists

    @property
    def blocks_per_entry(self) -> int:
        return KEY_STEP // self.tile_n

    @property
    def fp8_cache(self) -> bool:
        return self.kv_dtype in FP8_DTYPES

    @property
    def mma_dtype(self) -> str:
        """One instruction turns two FP8 numbers into fp16, and none into bf16."""
        return "float16" if self.fp8_cache else self.dtype

    @property
    def out_dtype(self) -> str:
        return out_dtype(self.dtype)

    @property
    def replaces_softmax(self) -> bool:
        return parse(self.variant).replaces_softmax

    @property
    def row_groups(self) -> int:
        return self.tile_m // GROUP_ROWS

    @property
    def outputs(self) -> int:
        """The floats of O that a thread holds."""
        return self.tile_m * self.v_dim // WARP_SIZE

    @property
    def merged_tiles(self) -> int:
        """How many tiles of 16 channels a warp merges at a time, to overlap their latencies."""
        return 2 if self.row_groups == 1 else 4

    @property
    def q_in_registers(self) -> bool:
        q, softmax = self.tile_m * self.qk_dim // (2 * WARP_SIZE), 4 * self.row_groups
        return self.outputs + q + softmax <= self.state_registers

    def block_bytes(self, dim: int) -> int:
        """Of a block of K or V in shared memory."""
        return tile_bytes(self.tile_n, dim * element_bytes(self.kv_dtype) // 2)

    @property
    def stage_bytes(self) -> int:
        return self.block_bytes(self.qk_dim) + self.block_bytes(self.v_dim)

    @property
    def pair_bytes(self) -> int:
        """Of two rows of a partial result. Their LSEs' sector also staggers the banks."""
        return 2 * 4 * self.v_dim + SECTOR

    @property
    def partial_bytes(self) -> int:
        return self.tile_m // 2 * self.pair_bytes

    @property
    def warp_bytes(self) -> int:
        """A warp's stages and then its Q. Partial results take their place at the end."""
        loaded = self.stages * self.stage_bytes + tile_bytes(self.tile_m, self.qk_dim)
        return max(loaded, self.partial_bytes)

    @property
    def private_bytes(self) -> int:
        """What else a warp has. These follow all warps' `warp_bytes`."""
        return WEIGHTS_BYTES + PARKED_BYTES

    @property
    def block(self) -> Block:
        per_warp = self.warp_bytes + self.private_bytes + SCRATCH_BYTES
        return Block(self.warps * WARP_SIZE, self.warps * per_warp)
