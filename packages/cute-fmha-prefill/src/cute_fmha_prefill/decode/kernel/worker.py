"""A warp's place in its team, and in shared memory."""

from typing import Any, TypeVar

from cutlass import Boolean, Int32, cute

from cute_core import Record, Static
from cute_core.device.pipeline import shared_start
from cute_core.device.tma import ROW_BYTES
from cute_core.fast_math import WARP_SIZE
from cute_core.ptx import TYPES, Value, asm, load_shared, store_shared
from cute_core.record import leaves, rebuild

from ..config import PARKED_BYTES, WEIGHTS_BYTES, DecodeConfig
from ..params import Params, Tile

T = TypeVar("T")

_VECTORS = ROW_BYTES // 16


def swizzled(rows: int, row: Value, vector: Value, skipped: int = 0) -> Value:
    """Where 16 bytes lie in a tile of so many `rows`: a row's `vector + skipped`.

    The two must have no bit in common, and `vector` must lie in the first chunk.
    """
    chunk, within = divmod(skipped, _VECTORS)
    return (
        (row * ROW_BYTES + ((vector ^ (row & 7)) << 4)) ^ (within << 4)
    ) + chunk * rows * ROW_BYTES


class Worker(Record):
    """The base of the kernel's parts."""

    config: Static[DecodeConfig]
    params: Params
    worker: int  # the team's range on the line
    kv_head: int
    row_tile: int
    warp: int
    lane: int

    @classmethod
    def of(cls, config: DecodeConfig, params: Params, team: Value, warp: Value) -> "Worker":
        rest, row_tile = params.row_tiles.divide(team)
        worker, kv_head = params.kv_heads.divide(rest)
        return cls(config, params, worker, kv_head, row_tile, warp, cute.arch.lane_idx())

    def after(self, count: Value) -> "Worker":
        """The same, but nothing that follows from it can be computed before `count` is known.

        The assembler would otherwise move such work ahead of the first load, and spill its results.
        """
        (zero,) = asm("shr.u32 $0, $1, 31;", count, returns=[Int32], pure=True)
        names = "kv_head", "row_tile", "warp", "lane"
        return self.replace(**{name: getattr(self, name) + zero for name in names})

    @property
    def team_warps(self) -> Value:
        return 1 << self.params.team_log2

    @property
    def member(self) -> Value:
        """This warp's number in its team."""
        return self.warp & (self.team_warps - 1)

    @property
    def first_row(self) -> Value:
        """The team's, among the tile's rows."""
        return self.row_tile * self.config.tile_m

    @property
    def memory(self) -> Value:
        return shared_start() + self.warp * self.config.warp_bytes

    @property
    def team_memory(self) -> Value:
        return self.memory - self.member * self.config.warp_bytes

    def k_stage(self, stage: Value) -> Value:
        return self.memory + stage * self.config.stage_bytes

    def v_stage(self, stage: Value) -> Value:
        return self.k_stage(stage) + self.config.block_bytes(self.config.qk_dim)

    @property
    def q_tile(self) -> Value:
        return self.k_stage(self.config.stages)

    @property
    def scratch(self) -> Value:
        """The scheduler's words."""
        config = self.config
        return shared_start() + config.warps * (config.warp_bytes + config.private_bytes)

    @property
    def weights(self) -> Value:
        config = self.config
        return shared_start() + config.warps * config.warp_bytes + self.warp * config.private_bytes

    def park(self, values: Any) -> None:
        """Keep integers that are the same in all lanes out of the main loop's registers."""
        words = [Int32(x) for _, x in leaves(values)]
        words += [Int32(0)] * (-len(words) % 4)
        if 4 * len(words) > PARKED_BYTES:
            raise ValueError(f"{len(words)} words exceed {PARKED_BYTES} bytes")
        for i in range(0, len(words), 4):
            store_shared(self.weights + WEIGHTS_BYTES + 4 * i, words[i : i + 4], self.lane == 0)
        cute.arch.sync_warp()

    def unpark(self, like: T) -> T:
        kinds = [TYPES[kind] for kind, _ in leaves(like)]
        starts = range(WEIGHTS_BYTES, WEIGHTS_BYTES + 4 * len(kinds), 16)
        words = (x for start in starts for x in load_shared(self.weights + start, [Int32] * 4))
        return rebuild(like, (kind(word) for kind, word in zip(kinds, words, strict=False)))

    def token_and_head(self, row: Value) -> tuple[Value, Value]:
        """Of one of the team's rows. The token counts from the tile's first."""
        token, head = self.params.pack.divide(self.first_row + row)
        return token, self.kv_head * self.params.pack.value + head

    def place(self, tile: Tile, row: Value) -> tuple[Value, Value]:
        """A row's position among the keys, and its head."""
        token, head = self.token_and_head(row)
        return tile.position + token, head

    def sync_team(self) -> None:
        asm("bar.sync $0, $1;", *self._barrier())

    def any_in_team(self, flag: Value) -> Value:
        text = "bar.red.or.pred $0, $1, $2, $3;"
        return asm(text, *self._barrier(), Boolean(flag), returns=[Boolean])[0]

    def _barrier(self) -> tuple[Value, Value]:
        return 1 + (self.warp >> self.params.team_log2), self.team_warps * WARP_SIZE
