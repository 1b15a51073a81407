"""Swap-AB PV for 64 rows over plain e4m3 values, which it converts to fp16 in registers.

No register is left for a fresh sum, so O accumulates in the tensor cores, in segments. Channels
may lie on M in any order, so a thread takes *runs* of adjacent ones, and its stores are wide.
"""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64, cute

from cute_core.attention.invariant.fold import add_earlier
from cute_core.device.descriptors import MMA_K
from cute_core.device.sm90 import transposed, wgmma
from cute_core.device.tma import ROW_BYTES
from cute_core.device.upconvert import upconverted
from cute_core.fast_math import select
from cute_core.ptx import Value, asm, load_global, load_shared, pack_all, pin, store_global

from ...params import Tile
from ...sizes import FP8
from ..rows import RowOutput
from .config import CHUNK_BYTES, KEYS, ROWS
from .pv_swap_ab import Parts, PvSwapAB
from .upconvert import Fp16Queries

Registers = tuple[Value, ...]


class PvUpconverting(PvSwapAB):
    @property
    def thread_channels(self) -> int:
        return 2 * self.channels // transposed.CHANNELS

    @property
    def run_channels(self) -> int:
        """A run is at most 16 bytes of a partial result."""
        return min(4 if self.config.partial_dtype == "float32" else 8, self.thread_channels)

    def runs(self) -> list[Value]:
        """The first channel of each of the thread's runs, among the group's."""
        size = self.run_channels
        first = self.warp() * (8 * self.thread_channels) + size * (cute.arch.lane_idx() >> 2)
        return [first + 8 * done for done in range(0, self.thread_channels, size)]

    def prepare_queries(self, tile_idx: Value) -> None:
        queries = Fp16Queries.of(self)
        self.queries.wait(tile_idx)
        queries.convert(self.queries.buffer(tile_idx))
        queries.meet()
        self.queries.done(tile_idx)  # the QK group's release would do, but not for racecheck

    @cute.jit
    def add_blocks(self, out: Parts, tile_idx: Value, step: Value, end: Value) -> Parts:
        """There is at least one, which saves the code that would clear O for none."""
        more = Boolean(True)
        while more:
            out = self.take_step(out, tile_idx, step)
            step += 1
            more = step < end
        return out

    def add_block(self, out: Parts, item: Value) -> Parts:
        """16 keys at a time, whose codes are loaded under the MMAs of the 16 before."""
        parts = [pin(part) for part in out]
        codes = self.load_codes(item, 0)
        for key in range(0, KEYS, MMA_K):
            p = self.p_at(item) + 2 * key
            for part, held in enumerate(x for four_keys in codes for x in _operands(four_keys)):
                parts[part] = wgmma.mma_rs_nt(parts[part], held, p, ROWS, "float16")
            codes = self.load_codes(item, key + MMA_K) if key + MMA_K < KEYS else []
            wgmma.wait(())
        self.keys.done(item)
        return tuple(map(pin, parts))

    def load_codes(self, item: Value, first_key: int) -> list[Registers]:
        """For each four of the thread's channels, a word of each of its four keys in one MMA."""
        even = 2 * (cute.arch.lane_idx() & 3)

        def load(channel: Value, odd: int, later: int) -> Registers:
            row, vector = even + odd, channel >> 4 & 7
            within = row * ROW_BYTES + ((vector ^ row) << 4) + (channel & 15)
            start = self.values_at(item) + ((channel >> 7) * CHUNK_BYTES + within)
            key = first_key + later
            return load_shared(start + key * ROW_BYTES, [Int32] * (self.run_channels // 4))

        loads = ([load(x, odd, later) for later in (0, 8) for odd in (0, 1)] for x in self.runs())
        return [words for keys in loads for words in zip(*keys, strict=True)]

    @cute.jit
    def store_tile(self, tile: Tile, out: Parts, tile_idx: Value) -> None:
        """The commonest case comes first, within the code that a launch fetches."""
        is_wide = self.params.is_float32(tile, self.config.partial_dtype)
        if (tile.earlier < 0) & ~is_wide:
            self.store_rows(tile, out, tile_idx, {self.config.out_dtype: True}, joins=False)
        elif tile.earlier < 0:
            self.store_rows(tile, out, tile_idx, {"float32": True}, joins=False)
        else:
            dtypes = {"float32": is_wide, self.config.out_dtype: ~is_wide}
            self.store_rows(tile, out, tile_idx, dtypes, joins=True)

    def store_rows(
        self, tile: Tile, out: Parts, tile_idx: Value, dtypes: dict[str, Value], joins: bool
    ) -> None:
        """In whichever of the `dtypes` applies. If it `joins`, it adds the earlier segments."""
        size = self.run_channels
        for index, row in enumerate(transposed.rows(ROWS)):
            own = self.read_row_output(tile_idx, row)
            values = [x for part in out for x in transposed.channel_pair(part, index, fp8=True)]
            values = [x * own.factor for x in values]
            for i, first in enumerate(self.runs()):
                run, channel = values[i * size : (i + 1) * size], self.group * self.channels + first
                if joins:
                    run = self.joined(run, tile, row, channel, own)
                for dtype, applies in dtypes.items():
                    words = run
                    if dtype != "float32":
                        at = channel, range(size)
                        words = pack_all(
                            self.apply_output_hook(tile, row, run, at, own.factor), dtype
                        )
                    words = words if joins else _cleared(words, own)
                    start = own.address + Int64(channel * (4 * len(words) // size))
                    for j in range(0, len(words), 4):
                        store_global(start + 4 * j, words[j : j + 4], (own.address != 0) & applies)

    def joined(
        self, run: Sequence[Value], tile: Tile, row: Value, channel: Value, own: RowOutput
    ) -> list[Value]:
        start = self.params.partial.out.address(tile.earlier, row, 0) + Int64(4 * channel)
        zeros, exists = [Float32(0.0)] * 4, own.earlier_factor != 0.0
        earlier = (
            x for j in range(0, len(run), 4) for x in load_global(start + 4 * j, zeros, exists)
        )
        pairs = zip(_cleared(run, own), earlier, strict=True)
        return [add_earlier(new, old, own.earlier_factor) for new, old in pairs]


def _cleared(words: Sequence[Value], own: RowOutput) -> list[Value]:
    """A factor of zero also clears NaN."""
    return [select(own.factor == 0.0, type(word)(0), word) for word in words]


def _operands(four_keys: Sequence[Value]) -> list[list[Value]]:
    """Two parts' A operands. The MMA wants a channel's adjacent keys in one register."""

    def paired(first: int, order: int) -> list[Value]:
        text = f"prmt.b32 $0, $1, $2, {order};"
        (word,) = asm(text, *four_keys[first : first + 2], returns=[Int32], pure=True)
        return upconverted(word, FP8, "float16")

    return [paired(0, order) + paired(2, order) for order in (0x5140, 0x7362)]
