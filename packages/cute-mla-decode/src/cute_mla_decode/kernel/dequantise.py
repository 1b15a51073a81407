"""Dequantises keys of any `CacheFormat` into rows of a 16-bit tile, by one warp and in place.

A chunk of the tile is 64 channels. The codes of two chunks land in the second of them, and those
of an odd last chunk in its own first half. A row's scales land in the last even chunk of a part.
Code times scale is computed in float32 and rounded once, so any scale will do.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_core import Record, Static
from cute_core.attention.numbers import Numbers
from cute_core.device.tma import CHUNK, ROW_BYTES, tile_bytes
from cute_core.device.upconvert import upconverted
from cute_core.fast_math import WARP_SIZE, maximum
from cute_core.ptx import Value, asm, load_global, load_shared, pack_all, store_shared, unpack

from ..cache_formats import CacheFormat
from ..sizes import FP8
from .key_slots import slot_address

_CHUNK_BYTES = tile_bytes(64, CHUNK)
_VECTORS = ROW_BYTES // 16
_ROUND = 8  # rows that a warp dequantises at a time
_LANE_CHANNELS = 16  # of each chunk


def key_addresses(params: Any, cache_format: CacheFormat, slot: Value) -> tuple[Value, ...]:
    """For `QuantisedRows.gather`: a key's address, then that of any part that may lie elsewhere."""
    parts = ["latent"]
    if cache_format.scales_apart:
        parts.append("scales")
    elif cache_format.coded > cache_format.latent:
        parts.append("rotary")
    return tuple(slot_address(params, part, slot) for part in parts)


class QuantisedRows(Record):
    """A warp's rows of a tile of 64 keys, for some of their chunks."""

    start: int  # the address of its first row, a multiple of eight, in its first chunk
    rows: int
    part_descales: tuple[Numbers, Numbers] | None
    # Consecutive ranges of a key's chunks. Each starts at an even one, and is dequantised alone.
    parts: Static[tuple[range, ...]]
    cache_format: Static[CacheFormat]
    dtype: Static[str]
    # Each lane copies the scales of its own row, all in one turn of shared memory. Otherwise they
    # go with their row, which they must follow in the cache.
    scales_by_lane: Static[bool]

    def _coded(self, part: range) -> range:
        """The chunks that come from codes. At most one follows, which is bf16 in the cache."""
        return range(part.start, min(part.stop, self.cache_format.coded // CHUNK))

    def _offset(self, chunk: int) -> int:
        return (chunk - self.parts[0].start) * _CHUNK_BYTES

    @staticmethod
    def _scales_place(coded: range) -> tuple[int, int]:
        """The chunk and the first vector where a row's scales land."""
        return coded[-1] & -2, len(coded) % 2 * _VECTORS // 2

    @cute.jit
    def gather(self, addresses: tuple[Value, ...], policy: Value) -> None:
        """Start the copies. Each lane has a row's `key_addresses`, which are 0 for zeros."""
        for first in cutlass.range(0, self.rows, WARP_SIZE // _VECTORS, unroll=1):
            self._copy(addresses, first + (cute.arch.lane_idx() >> 3), policy)
        if cutlass.const_expr(self.cache_format.is_packed and self.scales_by_lane):
            self._copy_scales(addresses[-1], policy)

    def _copy_text(self, chunk: int, offset: int, size: int) -> str:
        """It takes the target, the source, whether to write zeros, and the L2 policy."""
        text = f"cp.async.{'cg' if size >= 16 else 'ca'}.shared.global.L2::cache_hint"
        return f"{text} [$0 + {self._offset(chunk)}], [$1 + {offset}], {min(size, 16)}, $2, $3;"

    def _copy_scales(self, address: Value, policy: Value) -> None:
        size, row = self.cache_format.scale_bytes, cute.arch.lane_idx()
        start = 0 if self.cache_format.scales_apart else self.cache_format.code_bytes
        for part in self.parts:
            chunk, first = self._scales_place(self._coded(part))
            for vector, offset in enumerate(range(start, start + size, 16), first):
                target = self.start + row * ROW_BYTES + ((vector ^ (row & 7)) << 4)
                text = self._copy_text(chunk, offset, size)
                asm(text, target, address, address == 0, policy, when=row < self.rows)

    def _copy(self, addresses: tuple[Value, ...], row: Value, policy: Value) -> None:
        cache_format = self.cache_format
        record = cute.arch.shuffle_sync(addresses[0], row)
        vector = cute.arch.lane_idx() & (_VECTORS - 1)
        target = self.start + row * ROW_BYTES + ((vector ^ (row & 7)) << 4)
        whole = record + Int64(16 * vector)

        def copy(chunk: int, source: Value, offset: int, size: int) -> None:
            """Copy `size` bytes of the row to the start of the chunk's."""
            when = None if size == ROW_BYTES else vector == 0 if size <= 16 else vector < size // 16
            text = self._copy_text(chunk, offset, size)
            asm(text, target, source, record == 0, policy, when=when)

        chunks = range(self.parts[0].start, self.parts[-1].stop)
        coded = self._coded(chunks)
        size = cache_format.code_bytes * CHUNK // cache_format.coded  # of a chunk's codes
        for chunk in coded[::2]:
            if chunk + 1 in coded:
                copy(chunk + 1, whole, chunk * size, 2 * size)
            elif chunk * CHUNK == cache_format.latent:
                rotary = cute.arch.shuffle_sync(addresses[1], row)
                copy(chunk, rotary + Int64(16 * vector), 0, size)
            else:
                copy(chunk, whole, chunk * size, size)
        for part in self.parts if cache_format.is_packed and not self.scales_by_lane else ():
            chunk, first = self._scales_place(self._coded(part))
            assert first == 0 and not cache_format.scales_apart
            copy(chunk, whole, cache_format.code_bytes, cache_format.scale_bytes)
        if coded != chunks:
            copy(coded.stop, whole, cache_format.tail_offset, ROW_BYTES)

    @cute.jit
    def dequantise(self, part: int = 0) -> None:
        """Dequantise one of the `parts`, once the copies have landed."""
        chunks = self.parts[part]
        coded = self._coded(chunks)
        descales = self._read_descales()
        cute.arch.sync_warp()
        for first in cutlass.range(0, self.rows, _ROUND, unroll=1):
            self._dequantise_rows(self.start + first * ROW_BYTES, coded, descales)
        if cutlass.const_expr(coded != chunks and self.dtype == "float16"):
            bfloat16_to_float16(self.start + self._offset(coded.stop), self.rows)

    def _read_descales(self) -> tuple[Value, ...]:
        parts = self.part_descales or ()
        return tuple(load_global(x.start, [Float32(1.0)], x.start != 0)[0] for x in parts)

    def _dequantise_rows(self, start: Value, coded: range, descales: tuple[Value, ...]) -> None:
        """Eight lanes take two rows that differ in bits 0 and 2, which avoids bank conflicts."""
        cache_format, group = self.cache_format, self.cache_format.scale_group
        lane = cute.arch.lane_idx()
        row = (lane >> 3) ^ (lane >> 2 & 1) * 5
        vector = lane & 3

        def address(chunk: int, vector: Value) -> Value:
            return start + (row * ROW_BYTES + ((vector ^ row) << 4)) + self._offset(chunk)

        def codes(chunk: int) -> tuple[Value, ...]:
            """The lane's 16 channels, as e4m3."""
            landed = min(chunk | 1, coded[-1])
            if cache_format.codes == "e4m3":
                return load_shared(address(landed, 4 * (chunk & 1) + vector), [Int32] * 4)
            own = address(landed, 2 * (chunk & 1) + (vector >> 1)) + 8 * (vector & 1)
            return sum(map(e2m1_to_e4m3, load_shared(own, [Int32] * 2)), ())

        def scale(chunk: int) -> Value:
            if not cache_format.is_packed:
                return descales[chunk * CHUNK >= cache_format.latent]
            landed, first = self._scales_place(coded)
            index = chunk * CHUNK // group
            if cache_format.scales == "float32":
                return load_shared(address(landed, first) + 4 * index, [Float32])[0]
            own = address(landed, first + index // 16) + index % 16
            if group < CHUNK:
                own += vector >> (group // _LANE_CHANNELS).bit_length() - 1
            (byte,) = asm("ld.shared.u8 $0, [$1];", own, returns=[Int32])
            return scale_of(byte, cache_format.scales)

        # Each chunk's codes and scale are read before the chunk ahead of it is written.
        words = codes(coded.start)
        factor = scale(coded.start)
        for chunk in coded:
            own = words
            own_factor = factor
            more = chunk + 1 in coded
            words = codes(chunk + 1) if more else ()
            if more and (chunk + 1) * CHUNK % (group or CHUNK) == 0:
                factor = scale(chunk + 1)
            if not chunk & 1:
                cute.arch.sync_warp()
            for i in (0, 1):
                halves = [
                    x for word in own[2 * i : 2 * i + 2] for x in upconverted(word, FP8, "float16")
                ]
                values = [x * own_factor for pair in halves for x in unpack(pair, "float16")]
                store_shared(address(chunk, 2 * vector + i), pack_all(values, self.dtype))


def scale_of(byte: Value, kind: str) -> Value:
    if kind == "ue8m0":  # a float32's exponent; but 2 ** -127 is subnormal
        return maximum(byte << 23, 1 << 22).bitcast(Float32)
    return unpack(upconverted(byte, FP8, "float16")[0], "float16")[0]


def e2m1_to_e4m3(word: Value) -> tuple[Value, ...]:
    """Eight codes as two registers. `prmt` looks up four bytes by as many nibbles."""

    def look_up(low: int, high: int, nibbles: Value) -> Value:
        return asm(f"prmt.b32 $0, {low}, {high}, $1;", nibbles, returns=[Int32], pure=True)[0]

    sizes, signs = word & 0x77777777, word >> 3 & 0x11111111
    return tuple(
        look_up(0x3C383000, 0x4C484440, sizes >> shift) | look_up(0x8000, 0, signs >> shift)
        for shift in (0, 16)
    )


@cute.jit
def bfloat16_to_float16(start: Value, rows: Value) -> None:
    """Convert a warp's rows of a chunk, in place."""
    for offset in cutlass.range(0, rows * ROW_BYTES, 16 * WARP_SIZE, unroll=1):
        _to_float16(start + offset + 16 * cute.arch.lane_idx())


def _to_float16(address: Value) -> None:
    values = [x for word in load_shared(address, [Int32] * 4) for x in unpack(word, "bfloat16")]
    store_shared(address, pack_all(values, "float16"))
