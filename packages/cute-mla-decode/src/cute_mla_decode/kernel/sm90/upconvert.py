"""Swap-AB MMAs over plain e4m3 keys, under a 16-bit query.

Keys stay FP8 in shared memory. They are the A operand of both MMAs, so the warps that multiply
convert them in registers. The MMAs are fp16, as that takes one instruction for two codes.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_core import Record, Static
from cute_core.attention.numbers import Numbers
from cute_core.device.score_tile import ScoreTile
from cute_core.device.sm90 import fragments, transposed, wgmma
from cute_core.device.tma import CHUNK, ROW_BYTES, tile_bytes
from cute_core.device.upconvert import fp16_scale, upconverted
from cute_core.fast_math import warp_max
from cute_core.ptx import (
    Value,
    asm,
    load_global,
    load_shared,
    operands,
    pack_all,
    store_shared,
    unpack,
)

from ...sizes import FP8
from .config import KEYS, MlaSm90
from .worker import GroupWorker, fence_for_mma

Registers = tuple[Value, ...]

_ROW_LANES = ROW_BYTES // 16  # lanes that convert one row of Q


def _to_fp16(codes: Value) -> list[Value]:
    return upconverted(codes, FP8, "float16")


def start_qk(
    keys: Value, queries: Value, warp: Value, config: MlaSm90, near_end: Callable[[], None]
) -> Registers:
    """Start `K @ Q.T`. Each chunk of channels is converted under the MMAs of the one before."""
    rows, chunks = config.tile_m, config.cache_format.key // CHUNK

    def codes(chunk: int) -> Registers:
        return fragments.load_operand(keys, warp, range(2 * chunk, 2 * min(chunk + 1, chunks)))

    scores: Registers = ()
    words = codes(0)
    for chunk in range(chunks):
        # A word is four adjacent channels of a key, where the MMA expects two and two more, eight
        # further on. `Fp16Queries` orders Q's channels to match.
        pairs = zip(map(_to_fp16, words[::2]), map(_to_fp16, words[1::2]), strict=True)
        held = [x for upper, lower in pairs for x in (upper[0], lower[0], upper[1], lower[1])]
        q = queries + tile_bytes(rows, chunk * CHUNK)
        if scores:
            scores = wgmma.mma_rs_nt(scores, held, q, rows, "float16")
        else:
            scores = wgmma.mma_nt(q, 0, q, rows, CHUNK, "float16", held)
        words = codes(chunk + 1)
        if chunk == chunks - 2:
            near_end()
        if 0 < chunk < chunks - 1:
            wgmma.wait((), pending=1)  # which frees the registers of the chunk before
    return scores


def value_operand(chunk: Value, half: int, warp: Value) -> Registers:
    """`transposed.fp8_operand`, but in fp16, and so with the keys in their own order."""
    lane = cute.arch.lane_idx()
    start = chunk + lane * ROW_BYTES + (((4 * half + warp) ^ (lane & 7)) << 4)
    text = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {operands(0, 4)}, [$4];"
    loads = [asm(text, start + key * ROW_BYTES, returns=[Int32] * 4) for key in range(0, KEYS, 32)]
    # A word has two channels of one key, then of the next. The MMA wants a channel's keys together.
    by_channel = "prmt.b32 $0, $1, 0, 0x3120;"
    words = (asm(by_channel, x, returns=[Int32], pure=True)[0] for x in sum(loads, ()))
    return tuple(x for word in words for x in _to_fp16(word))


class Fp16Queries(Record):
    """Rewrites a tile of Q in place, for `start_qk`.

    A row that fp16 cannot hold is scaled by a power of two, and its scores are scaled back.
    """

    config: Static[MlaSm90]
    part_descales: tuple[Numbers, Numbers]  # Q takes them, in place of the keys
    inverses: int  # the address of a float for each row

    @classmethod
    def of(cls, worker: GroupWorker) -> "Fp16Queries":
        assert worker.params.part_descales
        return cls(worker.config, worker.params.part_descales, worker.exchange(3))

    @cute.jit
    def convert(self, tile: Value) -> None:
        """The QK group calls this together; or with 64 rows the two PV groups, which are faster."""
        threads = 256 if self.config.upconverts_64_rows else 128
        descales = self._read_descales()
        first = (cute.arch.thread_idx()[0] & (threads - 1)) >> 3
        for row in cutlass.range(0, self.config.tile_m, threads // _ROW_LANES, unroll=1):
            self._convert_row(tile, first + row, descales)
        fence_for_mma()

    def meet(self) -> None:
        """A barrier for the QK group and those that `convert`.

        Not a `bar.red` that also tells `any_scaled`: the assembler has been seen to repeat one
        with a constant input where its result is used, which hangs.
        """
        asm("bar.sync 2, 384;" if self.config.upconverts_64_rows else "bar.sync 1, 128;")

    def any_scaled(self) -> Value:
        row = 2 * cute.arch.lane_idx() & (self.config.tile_m - 1)
        even, odd = load_shared(self.inverses + 4 * row, [Float32] * 2)
        return Boolean(cute.arch.vote_any_sync((even != 1.0) | (odd != 1.0)))

    def scale_back(self, scores: ScoreTile) -> ScoreTile:
        rows = transposed.rows(self.config.tile_m)
        inverses = [load_shared(self.inverses + 4 * row, [Float32])[0] for row in rows]
        return scores.map(lambda score, row, _: score * inverses[row])

    def latent_descale(self) -> Value:
        """The output's share of the `part_descales`."""
        return self._read_descales()[0]

    def _read_descales(self) -> Registers:
        parts = self.part_descales
        return tuple(load_global(x.start, [Float32(1.0)], x.start != 0)[0] for x in parts)

    def _convert_row(self, tile: Value, row: Value, descales: Sequence[Value]) -> None:
        config = self.config
        vector = cute.arch.lane_idx() & (_ROW_LANES - 1)
        channels = range(0, config.cache_format.key, CHUNK)

        def address(channel: int, vector: Value) -> Value:
            within = row * ROW_BYTES + ((vector ^ (row & 7)) << 4)
            return tile + within + tile_bytes(config.tile_m, channel)

        def values(channel: int) -> list[Value]:
            words = load_shared(address(channel, vector), [Int32] * 4)
            return [x for word in words for x in unpack(word, config.dtype)]

        chunks = [(values(c), descales[c >= config.latent]) for c in channels]
        sizes = (
            reduce(cute.arch.fmax, map(cute.math.abs, chunk)) * cute.math.abs(descale)
            for chunk, descale in chunks
        )
        scale, inverse = fp16_scale(warp_max(reduce(cute.arch.fmax, sizes), _ROW_LANES))
        store_shared(self.inverses + 4 * row, [inverse], vector == 0)
        cute.arch.sync_warp()
        for channel, (chunk, descale) in zip(channels, chunks, strict=True):
            words = pack_all([x * (descale * scale) for x in chunk], "float16")
            # Of the eight words that two lanes hold, the even ones come first.
            for odd in (0, 1):
                target = address(channel, vector & -2 | odd) + 8 * (vector & 1)
                store_shared(target, words[odd::2])
