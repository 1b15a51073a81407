"""Tile loads by TMA that end exactly at a request's last token.

TMA fills with zeros outside a tensor, but a request ends in the middle of one, and the NaN that
may follow would survive a weight of zero. So the token axis appears twice in the map: once with
just the box's length, once whole. To load `count` tokens from `first`, the short axis starts at
`box - count` and the long one at `first + count`; the origin lies `box` tokens before the tensor to
make up for it. The rows after `count` then fall off the short axis, and are never read.
"""

from typing import Any

from .record import Address, Record, Static
from .spec import TensorMap
from .tensors import TensorInfo

ELEMENT_BYTES = 2
ROW_BYTES = 128  # one swizzle span
CHUNK = ROW_BYTES // ELEMENT_BYTES
_NOWHERE = 1 << 12  # an empty tensor's address may be null, which a map refuses


def tile_bytes(rows: int, channels: int) -> int:
    """A tile lies in shared memory as chunks of `CHUNK` channels, each `rows` swizzled rows."""
    return rows * ROW_BYTES * -(-channels // CHUNK)


class TokenTiles(Record):
    """Tiles of a (batch, tokens, heads, channels) tensor. In a tile, heads run fastest."""

    map: Address
    tokens: int
    heads: int
    alt: Static[bool] = False
    hint: Static[int] = 0

    @classmethod
    def of(cls, slot: int, tensor: TensorInfo, tokens: int, heads: int = 1, alt=False, hint=0) -> "TokenTiles":
        empty = 0 in tensor.shape
        shape = [max(size, 1) for size in tensor.shape]
        batch_stride, token_stride, head_stride = (
            # The stride of an axis of size 1 can be anything, and TMA takes only multiples of 16.
            16 if size == 1 or empty else stride * ELEMENT_BYTES
            for size, stride in zip(shape[:3], tensor.strides, strict=False)
        )
        tensor_map = TensorMap(
            slot,
            tensor.dtype,
            offset=_NOWHERE if empty else -tokens * token_stride,
            dims=(shape[3], shape[2], tokens, shape[1] + 1, shape[0]),
            strides=(head_stride, token_stride, token_stride, batch_stride),
            box=(CHUNK, heads, tokens, 1, 1),
        )
        if alt:
            tensor_map = tensor_map._replace(dims=(shape[3], tokens, shape[1] + 1, shape[2], shape[0]),strides=(token_stride, token_stride, head_stride, batch_stride), box=(CHUNK, tokens, 1, 1, 1))
        return cls(tensor_map, tokens, heads, alt, hint)

    def corner(self, batch: Any, first: Any, count: Any, head: Any) -> tuple[Any, ...]:
        """Coordinates, less the channel, of the tile with `count` tokens and then zeros."""
        if self.alt:
            return self.tokens - count, first + count, head, batch
        return head, self.tokens - count, first + count, batch

    def load(self, corner: tuple[Any, ...], channels: int, rows: int, ring: Any, item: Any) -> None:
        """Load a tile, laid out for `rows` rows, as `item` of a ring. A whole warp calls this."""
        from cutlass import cute

        from .ptx import asm

        starts = range(0, channels, CHUNK)
        ring.acquire(item)
        with cute.arch.elect_one():
            ready = ring.expect(item, self.tokens * self.heads * (ROW_BYTES * len(starts)))
            for channel in starts:
                asm(
                    "cp.async.bulk.tensor.5d.shared::cluster.global.tile"
                    + (".mbarrier::complete_tx::bytes.L2::cache_hint [$0], [$2, {$3, $4, $5, $6, $7}], [$1], %d;" % self.hint if self.hint else ".mbarrier::complete_tx::bytes [$0], [$2, {$3, $4, $5, $6, $7}], [$1];"),
                    ring.buffer(item) + tile_bytes(rows, channel),
                    ready,
                    self.map,
                    channel,
                    *corner,
                )

    def prefetch(self, corner: tuple[Any, ...], channels: int) -> None:
        """Bring a tile into L2. A whole warp calls this."""
        from cutlass import cute

        from .ptx import asm

        with cute.arch.elect_one():
            for channel in range(0, channels, CHUNK):
                text = "cp.async.bulk.prefetch.tensor.5d.L2.global.tile [$0, {$1, $2, $3, $4, $5}];"
                asm(text, self.map, channel, *corner)

    def prefetch_map(self) -> None:
        from .ptx import asm

        asm("prefetch.tensormap [$0];", self.map)
