"""The ways in which a latent cache can hold a key."""

from typing import NamedTuple

from .sizes import FP8, KEY, LATENT, ROTARY


class CacheFormat(NamedTuple):
    """A cache's width tells its format. Offsets count its elements, from the start of a key."""

    width: int
    dtypes: tuple[str, ...]  # that its tensor may have; none for the query's
    rotary_offset: int
    scales_offset: int = 0
    scale_group: int = 0  # latent channels that share a scale; 0 if there are no scales

    @property
    def is_quantised(self) -> bool:
        """Whether kernels dequantise it, in shared memory."""
        return self.scale_group > 0


#: The latent channels, then the rotary ones, in the query's dtype. These may also be two tensors.
LIKE_QUERY = CacheFormat(width=KEY, dtypes=(), rotary_offset=LATENT)
#: Latent channels in e4m3, a float32 scale for each 128 of them, and rotary channels in bf16.
PACKED_FP8 = CacheFormat(
    width=LATENT + 16 + 2 * ROTARY,
    dtypes=("uint8", FP8),
    rotary_offset=LATENT + 16,
    scales_offset=LATENT,
    scale_group=128,
)
#: By width. Dense kernels read only the first.
CACHE_FORMATS = {x.width: x for x in (LIKE_QUERY, PACKED_FP8)}
