"""Tile loads by TMA that end exactly at a request's last token.

TMA fills with zeros outside a tensor, but a request ends in the middle of one, and the NaN that
may follow would survive a weight of zero. So the token axis appears twice in the map: once with
just the box's length, once whole. To load `count` tokens from `first`, the short axis starts at
`box - count` and the long one at `first + count`; the origin lies `box` tokens before the tensor to
make up for it. The rows after `count` then fall off the short axis, and are never read.
"""

from typing import Any

from .record import Address, Record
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

    @classmethod
    def of(cls, slot: int, tensor: TensorInfo, tokens: int, heads: int = 1) -> "TokenTiles":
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
        return cls(tensor_map, tokens, heads)

    def corner(self, batch: Any, first: Any, count: Any, head: Any) -> tuple[Any, ...]:
        """Coordinates, less the channel, of the tile that ends after `count` tokens."""
        return head, self.tokens - count, first + count, batch
