"""The ways in which a latent cache can hold a key.

Checks, the reference, the append, the kernels' loaders and the tests all follow from a format's
row. Two packages that cannot import each other ship this file, so it imports nothing of theirs.
Edit cute-mla-decode's; `nox -s formats` copies that into triton-paged-metadata.
"""

from typing import NamedTuple

#: A key's channels: the latent ones, which are also its value, then the rotary ones.
WIDTHS = ((512, 64), (512, 0), (256, 64))
_BITS = {"": 0, "e2m1": 4, "e4m3": 8, "ue8m0": 8, "float32": 32}


class CacheFormat(NamedTuple):
    """A quantised key is its codes, then any scales, then its other channels in bf16."""

    name: str
    latent: int
    rotary: int
    codes: str = ""  # their type; none if the key has the query's dtype
    coded: int = 0  # how many channels they stand for, from the first on
    scales: str = ""  # their type; none if the call's descales serve the whole cache
    scale_group: int = 0  # channels that share a scale
    scales_apart: bool = False  # a page has all its keys first, and then all their scales

    @property
    def key(self) -> int:
        return self.latent + self.rotary

    @property
    def is_quantised(self) -> bool:
        """Whether kernels convert it to 16 bits."""
        return bool(self.codes)

    @property
    def is_packed(self) -> bool:
        """Whether it has scales of its own. If not, it may also be a (latent, rotary) pair."""
        return bool(self.scales)

    @property
    def is_plain_fp8(self) -> bool:
        """Whether it is e4m3 rows and nothing else, under a 16-bit query."""
        return self.is_quantised and not self.is_packed

    @property
    def code_bytes(self) -> int:
        return self.coded * _BITS[self.codes] // 8

    @property
    def scale_bytes(self) -> int:
        """Of a key, padded to a multiple of 8."""
        bits = self.coded // self.scale_group * _BITS[self.scales] if self.scales else 0
        return -(-bits // 64) * 8

    @property
    def tail(self) -> int:
        """The channels of a packed key that stay in bf16."""
        return self.key - self.coded

    @property
    def tail_offset(self) -> int:
        """The byte at which a packed key's bf16 channels start."""
        return self.code_bytes + (0 if self.scales_apart else self.scale_bytes)

    @property
    def row_bytes(self) -> int:
        """Of a packed key, less any scales that lie apart."""
        return self.tail_offset + 2 * self.tail

    @property
    def rotary_offset(self) -> int:
        """In elements of the cache."""
        return self.tail_offset if self.is_packed else self.latent

    @property
    def width(self) -> int:
        """The size of the cache's last axis."""
        if not self.is_packed:
            return self.key
        return self.row_bytes + (self.scale_bytes if self.scales_apart else 0)


_V41 = (
    CacheFormat("v41", 512, 0, "e4m3", coded=512, scales="ue8m0", scale_group=32),
    CacheFormat("v41_fp4", 512, 0, "e2m1", coded=512, scales="e4m3", scale_group=16),
)
_ROWS = (
    *(CacheFormat(f"{latent}+{rotary}", latent, rotary) for latent, rotary in WIDTHS),
    *(
        CacheFormat(f"{latent}+{rotary}_e4m3", latent, rotary, "e4m3", coded=latent + rotary)
        for latent, rotary in WIDTHS
    ),
    CacheFormat("v32", 512, 64, "e4m3", coded=512, scales="float32", scale_group=128),
    CacheFormat("v32_no_rope", 512, 0, "e4m3", coded=512, scales="float32", scale_group=128),
    CacheFormat("v4", 512, 0, "e4m3", coded=448, scales="ue8m0", scale_group=64, scales_apart=True),
    *_V41,
    *(row._replace(name=f"{row.name}_apart", scales_apart=True) for row in _V41),
)
CACHE_FORMATS = {row.name: row for row in _ROWS}
#: DeepSeek-V3's keys, in the query's dtype.
USUAL_FORMAT = CACHE_FORMATS["512+64"]
#: A second cache has the first's format, or the one that this gives for it.
OTHER_EXTRA_FORMAT = {"v41": "v41_fp4", "v41_apart": "v41_fp4_apart"}


def format_named(name: str, argument: str = "kv_format") -> CacheFormat:
    if not isinstance(name, str) or name not in CACHE_FORMATS:
        raise ValueError(f"{argument} must be one of {', '.join(CACHE_FORMATS)}, got {name!r}")
    return CACHE_FORMATS[name]
