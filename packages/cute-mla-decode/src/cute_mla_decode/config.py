"""What is static in a latent attention kernel, on any chip."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from cute_core.attention.variants.program import parse
from cute_core.device.tma import ROW_BYTES
from cute_core.device.warp_layout import Pipe, WarpLayout
from cute_core.runtime.tensors import out_dtype

from .cache_formats import USUAL_FORMAT, CacheFormat
from .sizes import FP8


@dataclass(frozen=True)
class MlaConfig(ABC):
    """Heads, tokens, page sizes, the mask and the way of splitting are all run-time values."""

    arch: str
    dtype: str
    tile_m: int  # tokens x heads
    tile_n: int
    gathers: bool  # threads copy the keys, as pages are too small for TMA
    overhead: int  # what starting a KV split costs, in key blocks
    ctas: int = 1  # that share a tile
    segment_blocks: int = 0  # a power of two: the most key blocks in one accumulator; 0 for any
    variant: str = ""  # a `variants.program`
    invariant: bool = False  # a dense kernel for `batch_invariant`; see `dense.invariant`
    sparse: bool = False  # each token has its own list of keys
    cache_format: CacheFormat = USUAL_FORMAT
    extra_format: CacheFormat | None = None  # of a sparse kernel's second cache

    def variant_form(self, variant: str) -> "MlaConfig":
        return replace(self, variant=variant)

    def sparse_form(self, extra_format: CacheFormat | None) -> "MlaConfig":
        """The sparse form of a kernel that `gathers`."""
        return replace(self, sparse=True, extra_format=extra_format)

    def max_score_form(self) -> "MlaConfig":
        """The form of a sparse kernel for calls that want the largest score."""
        return self

    def invariant_form(self) -> "MlaConfig":
        """Its segments are short enough for an accumulator that truncates."""
        return replace(self, invariant=True, segment_blocks=0)

    @property
    def latent(self) -> int:
        return self.cache_format.latent

    @property
    def rotary(self) -> int:
        return self.cache_format.rotary

    @property
    def rotary_swizzle(self) -> int:
        """The bytes of a row of the keys' rotary stage."""
        return ROW_BYTES

    @property
    def dequantises(self) -> bool:
        """Whether a block's keys are rewritten in shared memory, in the query's dtype."""
        return self.cache_format.is_quantised

    @property
    def mixes_formats(self) -> bool:
        """Whether the second cache has a format of its own. No block then has keys of both."""
        return self.extra_format not in (None, self.cache_format)

    @property
    def sends_slots(self) -> bool:
        """Whether the scheduling warp looks up each key, for the loading warps."""
        return self.sparse or self.dequantises

    @property
    def has_descales(self) -> bool:
        """Sparse kernels take them only over plain FP8 rows."""
        return self.fp8 or self.cache_format.is_plain_fp8 or not self.sparse

    def key_slots(self, readers: tuple[str, ...], stages: int) -> tuple[Pipe, ...]:
        """If it `sends_slots`, the pipe with the cache slot of each of a block's keys, or -1."""
        pipe = Pipe("key_slots", "schedule", readers, stages, 4 * self.tile_n, align=16)
        return (pipe._replace(lanes_write=True, lanes_read=True),) if self.sends_slots else ()

    @property
    def fp8(self) -> bool:
        return self.dtype == FP8

    @property
    def element_bytes(self) -> int:
        return 1 if self.fp8 else 2

    @property
    def key_element_bytes(self) -> int:
        """In the tiles that the MMAs' warps read."""
        return self.element_bytes

    @property
    def mma_dtype(self) -> str:
        return self.dtype

    @property
    def out_dtype(self) -> str:
        return out_dtype(self.dtype)

    @property
    def partial_dtype(self) -> str:
        """Of a KV split's result. Whichever it is, a row of the workspace has room for float32."""
        return "float32"

    @property
    def folds_whole_requests(self) -> bool:
        """Whether an invariant kernel itself folds a request of which it gets every segment."""
        return False

    @property
    def writes_tasks_first(self) -> bool:
        """Whether a sparse scheduler lacks the registers to keep a task until its tile is sent."""
        return False

    @property
    def replaces_softmax(self) -> bool:
        """Whether the variant replaces softmax."""
        return parse(self.variant).replaces_softmax

    @property
    def negates(self) -> bool:
        """Whether a negative descale takes `mask.NEGATED`. A score hook gets the signed scale."""
        return self.has_descales and not parse(self.variant).changes_scores

    @property
    @abstractmethod
    def warp_layout(self) -> WarpLayout: ...
