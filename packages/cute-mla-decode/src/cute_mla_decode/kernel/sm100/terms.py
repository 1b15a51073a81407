"""An fp16 number as the exact sum of four e5m2 *terms*, `t0 + t1 / 8 + t2 / 64 + t3 / 512`.

e5m2 is the upper byte of fp16. So a term takes a number's first three bits, and leaves the rest to
the next. Each rest is scaled by 8, which also brings fp16's lowest bits within reach of e5m2.

An MMA's row `4 * r + t` holds term `t` of row `r`. A *quad* of lanes thus has one row's products.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import select
from cute_core.ptx import Value, asm, store_shared

from .config import TERMS

_BIAS = 127  # of float32's exponent
_STEP_BITS = 3
_REST = """{
.reg .b32 term, eight;
mov.b32 eight, 0x48004800;
and.b32 term, $1, 0xff00ff00;
sub.rn.f16x2 $0, $1, term;
mul.rn.f16x2 $0, $0, eight;
}"""
_UPPER_BYTES = "prmt.b32 $0, $1, $2, 0x7531;"


def place_in_quad() -> Value:
    return cute.arch.lane_idx() & (TERMS - 1)


def weight() -> Value:
    """Of the term that this lane has in tensor memory."""
    return (_BIAS - _STEP_BITS * place_in_quad() << 23).bitcast(Float32)


def split(words: Sequence[Value]) -> list[list[Value]]:
    """Each term's codes, four to a register. `words` have two fp16 numbers each."""
    rests = [list(words)]
    while len(rests) < TERMS:
        rests.append([asm(_REST, x, returns=[Int32], pure=True)[0] for x in rests[-1]])
    return [
        [
            asm(_UPPER_BYTES, low, high, returns=[Int32], pure=True)[0]
            for low, high in zip(rest[::2], rest[1::2], strict=True)
        ]
        for rest in rests
    ]


def store(chunk: Value, row: Value, column: Value, terms: Sequence[Sequence[Value]]) -> None:
    """Write up to 16 codes of each of a row's terms into a chunk of shared memory."""
    for term, words in enumerate(terms):
        mma_row = TERMS * row + term
        swizzled = (column ^ mma_row << 4) & (ROW_BYTES - 1)
        store_shared(chunk + (mma_row * ROW_BYTES + swizzled), words)


def summed(values: Sequence[Value], own_weight: Value) -> list[Value]:
    """The quad's weighted sums of `values`. Each lane gets a quarter, in the lanes' order."""
    pairs = zip(values[::2], values[1::2], strict=True)
    sums = [x for pair in pairs for x in cute.arch.mul_packed_f32x2(pair, (own_weight,) * 2)]
    for distance in (2, 1):
        is_upper, half = cute.arch.lane_idx() & distance != 0, len(sums) // 2
        sums = [
            select(is_upper, high, low)
            + cute.arch.shuffle_sync_bfly(select(is_upper, low, high), distance)
            for low, high in zip(sums[:half], sums[half:], strict=True)
        ]
    return sums
