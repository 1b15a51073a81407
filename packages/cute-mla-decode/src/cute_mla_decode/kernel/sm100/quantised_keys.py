"""A quantised key's way from global memory to 16-bit numbers in the registers of four lanes.

Code times scale is computed in float32 and rounded once, as on Hopper.
"""

from itertools import pairwise
from typing import NamedTuple

from cutlass import Float32, Int32, cute

from cute_core.device.tma import CHUNK
from cute_core.device.upconvert import upconverted
from cute_core.fast_math import divide
from cute_core.ptx import Value, asm, load_global, operands, pack_all, unpack

from ...cache_formats import CacheFormat
from ...params import Params
from ...sizes import FP8
from ..dequantise import e2m1_to_e4m3, key_addresses, scale_of
from .config import MlaSm100
from .worker import TensorWorker

LANES = 4  # that share a key
_VECTOR = 16  # bytes in the widest load


class Piece(NamedTuple):
    """Up to 64 channels of a key. Each of its lanes takes a quarter, in the lanes' order."""

    channels: range
    column: int  # its first channel in the stage


class Key(NamedTuple):
    """A lane's share of a key, in registers."""

    words: dict[Piece, tuple[Value, ...]]
    scales: dict[int, Value]  # words, by their first byte among the key's scales


def quarter() -> Value:
    return cute.arch.lane_idx() & (LANES - 1)


def stages_of(config: MlaSm100, cache_format: CacheFormat, share: int) -> list[list[Piece]]:
    """In one of the `key_shares`: the pieces of each latent stage, and then any rotary ones."""
    # 32 channels of bf16 make one load; but the pieces of a permuted V must all be alike.
    widest = CHUNK if config.swaps_qk else CHUNK // 2

    def pieces(first: int, size: int) -> list[Piece]:
        coded = max(min(cache_format.coded - first, size), 0)
        edges = [*range(0, coded, CHUNK), *range(coded, size, widest), size]
        return [Piece(range(first + start, first + stop), start) for start, stop in pairwise(edges)]

    size, rotary = config.part_bytes // 2, config.rotary // config.key_shares
    parts = config.latent // size // config.key_shares
    stages = [pieces((share + part) * size, size) for part in range(parts)]
    return [*stages, pieces(config.latent + share * rotary, rotary)] if rotary else stages


def part_descales(params: Params) -> list[Value]:
    """Those of the latent and the rotary channels, over plain e4m3 rows."""
    parts = params.part_descales or ()
    return [load_global(x.start, [Float32(1.0)], x.start != 0)[0] for x in parts]


def _scale_byte(cache_format: CacheFormat, channel: int) -> int:
    return channel // cache_format.scale_group * (4 if cache_format.scales == "float32" else 1)


def load_key(
    worker: TensorWorker, cache_format: CacheFormat, pieces: list[Piece], slot: Value
) -> Key:
    """Start the loads. A key that is skipped gets zeros."""
    addresses = key_addresses(worker.params, cache_format, slot)
    policy = worker.key_policy()

    def load(address: Value, offset: int, size: int) -> tuple[Value, ...]:
        if size > _VECTOR:
            return load(address, offset, _VECTOR) + load(address, offset + _VECTOR, size - _VECTOR)
        count = size // 4
        kind = f"v{count}.b32 {operands(0, count)}" if count > 1 else "b32 $0"
        text = f"ld.global.L2::cache_hint.{kind}, [${count} + {offset}], ${count + 1};"
        return asm(text, address, policy, updates=[Int32(0)] * count, when=slot >= 0)

    def words(channels: range) -> tuple[Value, ...]:
        address, first = addresses[0], channels.start
        if first >= cache_format.coded:
            offset = cache_format.tail_offset + 2 * (first - cache_format.coded)
            size = 2 * len(channels) // LANES
        else:
            if first >= cache_format.latent:
                address, first = addresses[1], first - cache_format.latent
            offset = first * cache_format.code_bytes // cache_format.coded
            size = len(channels) // LANES * cache_format.code_bytes // cache_format.coded
        return load(address + size * quarter(), offset, size)

    scales: dict[int, Value] = {}
    if cache_format.is_packed:
        first = _scale_byte(cache_format, pieces[0].channels.start)
        start = 0 if cache_format.scales_apart else cache_format.code_bytes
        size = cache_format.scale_bytes // worker.config.key_shares
        scales = {first + 4 * i: x for i, x in enumerate(load(addresses[-1], start + first, size))}
    return Key({piece: words(piece.channels) for piece in pieces}, scales)


def widened(
    cache_format: CacheFormat, key: Key, piece: Piece, descales: list[Value], dtype: str
) -> list[Value]:
    """The lane's channels of a piece, in the query's dtype."""
    words, first = key.words[piece], piece.channels.start
    if first >= cache_format.coded:
        if dtype == "bfloat16":
            return list(words)
        return pack_all([x for word in words for x in unpack(word, "bfloat16")], dtype)
    if cache_format.is_packed:
        scale = _scale(cache_format, key, first)
    else:
        scale = descales[first >= cache_format.latent]
    if cache_format.codes == "e2m1":
        words = sum(map(e2m1_to_e4m3, words), ())
    pairs = (unpack(x, "float16") for word in words for x in upconverted(word, FP8, "float16"))
    products = [x for pair in pairs for x in cute.arch.mul_packed_f32x2(pair, (scale, scale))]
    return pack_all(products, dtype)


def _scale(cache_format: CacheFormat, key: Key, channel: int) -> Value:
    """That of the lane's 16 channels, in the piece that starts at `channel`."""
    byte = _scale_byte(cache_format, channel)
    word = key.scales[byte & -4]
    if cache_format.scales == "float32":
        return word.bitcast(Float32)
    place: Value = byte & 3
    if cache_format.scale_group < CHUNK:
        place += divide(quarter(), cache_format.scale_group * LANES // CHUNK)[0]
    return scale_of(word >> 8 * place & 0xFF, cache_format.scales)
