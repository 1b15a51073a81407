"""Turns packed FP8 records into rows of a 16-bit tile, by one warp and in place.

A group's codes land in the second of the two chunks that it will fill, and a row's scales in a
part's last chunk but one. Products are exact in float32 and rounded once, so any scale will do.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core import Record, Static
from cute_core.device.tma import CHUNK, ROW_BYTES, tile_bytes
from cute_core.device.upconvert import upconverted
from cute_core.fast_math import WARP_SIZE
from cute_core.ptx import Value, asm, load_shared, pack_all, store_shared, unpack

from ..sizes import FP8, GROUP, ROTARY_AT, SCALES_AT

_CHUNK_BYTES = tile_bytes(64, CHUNK)
_PIECES = ROW_BYTES // 16
_ROUND = 8  # rows that a warp dequantises at a time


class PackedFp8(Record):
    """A warp's rows of a tile of 64 keys, for some groups of their latent channels."""

    start: int  # of its first row, a multiple of eight, in the first chunk
    rows: int
    first_group: int
    parts: Static[tuple[range, ...]]  # of the groups from there on; each can be dequantised alone
    dtype: Static[str]
    rotary: Static[bool]  # those channels come too, as the next chunk

    @cute.jit
    def gather(self, address: Value, policy: Value) -> None:
        """Start the copies. Each lane has a row's `address`, or 0 for zeros."""
        for first in cutlass.range(0, self.rows, WARP_SIZE // _PIECES, unroll=1):
            self._copy(address, first + (cute.arch.lane_idx() >> 3), policy)

    def _copy(self, address: Value, row: Value, policy: Value) -> None:
        record, piece = cute.arch.shuffle_sync(address, row), cute.arch.lane_idx() & (_PIECES - 1)
        target = self.start + row * ROW_BYTES + ((piece ^ (row & 7)) << 4)
        whole = record + Int64(16 * piece)

        def copy(chunk: int, source: Value, offset: int, when: Value = None) -> None:
            text = "cp.async.cg.shared.global.L2::cache_hint"
            text += f" [$0 + {chunk * _CHUNK_BYTES}], [$1 + {offset}], 16, $2, $3;"
            asm(text, target, source, record == 0, policy, when=when)

        for group in range(groups := self.parts[-1].stop):
            copy(2 * group + 1, whole + Int64(self.first_group * GROUP), group * GROUP)
        for part in self.parts:
            copy(2 * part.stop - 2, whole, SCALES_AT, piece == 0)
        if self.rotary:
            copy(2 * groups, whole, ROTARY_AT)

    @cute.jit
    def dequantise(self, part: int = 0) -> None:
        """Once the copies have landed."""
        groups = self.parts[part]
        cute.arch.sync_warp()
        for first in cutlass.range(0, self.rows, _ROUND, unroll=1):
            self._dequantise_rows(self.start + first * ROW_BYTES, groups)
        if cutlass.const_expr(self.rotary and groups == self.parts[-1] and self.dtype == "float16"):
            rotary_to_float16(self.start + 2 * groups.stop * _CHUNK_BYTES, self.rows)

    def _dequantise_rows(self, start: Value, groups: range) -> None:
        """Eight lanes take two rows that differ in bits 0 and 2, which avoids bank conflicts."""
        lane = cute.arch.lane_idx()
        row, piece = (lane >> 3) ^ (lane >> 2 & 1) * 5, lane & 3

        def address(chunk: int, piece: Value) -> Value:
            return start + (row * ROW_BYTES + ((piece ^ row) << 4)) + chunk * _CHUNK_BYTES

        def codes(chunk: int) -> tuple[Value, ...]:
            return load_shared(address(chunk | 1, 4 * (chunk & 1) + piece), [Int32] * 4)

        def scale(group: int) -> Value:
            scales = address(2 * groups.stop - 2, 0) + 4 * self.first_group
            return load_shared(scales + 4 * group, [Float32])[0]

        # Each chunk's codes are read before the chunk ahead of it is written.
        words, factor = codes(2 * groups.start), scale(groups.start)
        for chunk in range(2 * groups.start, 2 * groups.stop):
            own, own_factor, more = words, factor, chunk + 1 < 2 * groups.stop
            words = codes(chunk + 1) if more else ()
            factor = scale(chunk // 2 + 1) if more and chunk & 1 else factor
            if not chunk & 1:
                cute.arch.sync_warp()
            for i in (0, 1):
                halves = [
                    x for word in own[2 * i : 2 * i + 2] for x in upconverted(word, FP8, "float16")
                ]
                values = [x * own_factor for pair in halves for x in unpack(pair, "float16")]
                store_shared(address(chunk, 2 * piece + i), pack_all(values, self.dtype))


@cute.jit
def rotary_to_float16(start: Value, rows: Value) -> None:
    """A warp's rows of a chunk of bf16, in place."""
    for offset in cutlass.range(0, rows * ROW_BYTES, 16 * WARP_SIZE, unroll=1):
        _to_float16(start + offset + 16 * cute.arch.lane_idx())


def _to_float16(address: Value) -> None:
    values = [x for word in load_shared(address, [Int32] * 4) for x in unpack(word, "bfloat16")]
    store_shared(address, pack_all(values, "float16"))
