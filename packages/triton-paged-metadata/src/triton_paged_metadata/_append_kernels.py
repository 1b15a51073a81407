"""Quantises tokens and writes them to their slots. A program takes one token."""

import triton
import triton.language as tl

from . import _formats
from ._cache import hash_in_order

E4M3_MAX, LEAST_PEAK = tl.constexpr(_formats.E4M3_MAX), tl.constexpr(_formats.LEAST_PEAK)
E4M3_LEAST = tl.constexpr(_formats.E4M3_LEAST)
E2M1_MAX = tl.constexpr(_formats.E2M1_MAX)


@triton.jit
def _quantise(x: tl.tensor, power_of_two: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """e4m3 values, and a scale for each row. Divisions are exact, so the bits are PyTorch's."""
    x = x.to(tl.float32)
    scales = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), LEAST_PEAK), E4M3_MAX)
    rounded_up = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    scales = tl.where(power_of_two != 0, rounded_up.to(tl.float32, bitcast=True), scales)
    return tl.div_rn(x, scales[:, None]).to(tl.float8e4nv), scales


@triton.jit
def _quantise_to_fp4(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """e2m1 codes, and the byte of an e4m3 scale for each row, which is NaN if a value is."""
    x = x.to(tl.float32)
    least = tl.div_rn(tl.max(tl.abs(x), 1), E2M1_MAX)
    scales = tl.minimum(tl.maximum(least, E4M3_LEAST), E4M3_MAX).to(tl.float8e4nv)
    has_nan = tl.max((x != x).to(tl.int32), 1) != 0
    x = tl.where(has_nan[:, None], 0.0, tl.div_rn(x, scales.to(tl.float32)[:, None]))
    size = tl.abs(x)
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    codes = codes + (size > 2.5) + (size >= 3.5) + (size > 5.0) + tl.where(x < 0, 8, 0)
    return codes, tl.where(has_nan, 0x7F, scales.to(tl.uint8, bitcast=True)).to(tl.uint8)


@triton.jit
def append_indexer(
    cache: tl.tensor,
    k: tl.tensor,
    slots: tl.tensor,
    count: tl.int64,
    page_size: tl.int64,
    page_stride: tl.int64,
    k_stride: tl.int64,
    slots_stride: tl.int64,
    power_of_two: tl.int32,
    DIM: tl.constexpr,
    UE8M0: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    values, scale = _quantise(tl.load(k + token * k_stride + channel), power_of_two)
    if (slot >= 0) & (slot < count):
        page, row = cache + slot // page_size * page_stride, slot % page_size
        tl.store(page.to(tl.pointer_type(tl.float8e4nv)) + row * DIM + channel, values)
        scales = (page + page_size * DIM).to(tl.pointer_type(tl.float32))
        if UE8M0:
            exponent = scale.to(tl.uint32, bitcast=True) >> 23
            scale = (exponent * 0x01010101).to(tl.float32, bitcast=True)
        tl.store(scales + row + tl.arange(0, 1), scale)


@triton.jit
def _store_scales(
    start: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
    COUNT: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """The first `COUNT` scales, and zeros up to so many `BYTES`."""
    USED: tl.constexpr = COUNT * (4 if KIND == "float32" else 1)
    if KIND == "float32":
        tl.store(start.to(tl.pointer_type(tl.float32)) + group, scales, group < COUNT)
    elif KIND == "ue8m0":
        tl.store(start + group, scales.to(tl.int32, bitcast=True) >> 23, group < COUNT)
    else:
        tl.store(start + group, scales, group < COUNT)
    if USED < BYTES:
        padding = USED + tl.arange(0, 8)
        tl.store(start + padding, 0, padding < BYTES)


@triton.jit
def append_mla(
    cache: tl.tensor,
    latent: tl.tensor,
    rotary: tl.tensor,
    slots: tl.tensor,
    count: tl.int64,
    page_size: tl.int64,
    page_stride: tl.int64,
    row_stride: tl.int64,
    latent_stride: tl.int64,
    rotary_stride: tl.int64,
    rotary_offset: tl.int32,
    slots_stride: tl.int64,
    power_of_two: tl.int32,
    LATENT: tl.constexpr,
    TAIL: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    CHANNELS: tl.constexpr,
    APART: tl.constexpr,
    CODED: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    TAIL_OFFSET: tl.constexpr,
) -> None:
    """The constants are a `CacheFormat`'s; a scale serves so many `CHANNELS`.

    The `TAIL` channels stay 16 bits. They are the rotary ones, or else the last latent ones.
    """
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, LATENT // CHANNELS)
    channel = group[:, None] * CHANNELS + tl.arange(0, CHANNELS)
    if TAIL:
        turned = tl.arange(0, TAIL)
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    values = tl.load(latent + token * latent_stride + channel)
    if TAIL:
        tail = tl.load(rotary + token * rotary_stride + rotary_offset + turned).to(tl.float32)
    if (slot >= 0) & (slot < count):
        page = cache + slot // page_size * page_stride
        row = page + slot % page_size * row_stride
        if CODES == "":
            tl.store(row + channel, values.to(tl.float32))
            if TAIL:
                tl.store(row + LATENT + turned, tail)
        else:
            if CODES == "e2m1":
                codes, scales = _quantise_to_fp4(values)
                low, high = tl.split(tl.reshape(codes, (LATENT // 2, 2)))
                pair = tl.arange(0, LATENT // 2)
                tl.store(row + pair, low + 16 * high, pair < CODE_BYTES)
            else:
                codes, scales = _quantise(values, 1 if SCALES == "ue8m0" else power_of_two)
                tl.store(row.to(tl.pointer_type(tl.float8e4nv)) + channel, codes, channel < CODED)
            start = row + CODE_BYTES
            if APART:
                start = page + page_size * row_stride + slot % page_size * SCALE_BYTES
            _store_scales(start, scales, group, SCALES, CODED // CHANNELS, SCALE_BYTES)
            if TAIL:
                tl.store((row + TAIL_OFFSET).to(tl.pointer_type(tl.bfloat16)) + turned, tail)


@triton.jit
def _store_e4m3(target: tl.tensor, source: tl.tensor, descale: tl.tensor) -> None:
    x = tl.div_rn(tl.load(source).to(tl.float32), descale)
    x = tl.where(x > E4M3_MAX, E4M3_MAX, tl.where(x < -E4M3_MAX, -E4M3_MAX, x))  # NaN stays
    tl.store(target.to(tl.pointer_type(tl.float8e4nv)), x.to(tl.float8e4nv))


@triton.jit
def append_mla_e4m3(
    cache: tl.tensor,
    latent: tl.tensor,
    rotary: tl.tensor,
    slots: tl.tensor,
    descale: tl.tensor,
    count: tl.int64,
    page_size: tl.int64,
    page_stride: tl.int64,
    row_stride: tl.int64,
    latent_stride: tl.int64,
    rotary_stride: tl.int64,
    rotary_offset: tl.int32,
    slots_stride: tl.int64,
    has_descale: tl.int32,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    """For plain e4m3 rows, which have one scale for the whole cache."""
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, LATENT)
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    divisor = tl.load(descale.to(tl.pointer_type(tl.float32)), has_descale != 0, other=1.0)
    if (slot >= 0) & (slot < count):
        row = cache + slot // page_size * page_stride + slot % page_size * row_stride
        _store_e4m3(row + channel, latent + token * latent_stride + channel, divisor)
        if ROTARY:
            turned = tl.arange(0, ROTARY)
            source = rotary + token * rotary_stride + rotary_offset + turned
            _store_e4m3(row + LATENT + turned, source, divisor)


hash_in_order(globals())
