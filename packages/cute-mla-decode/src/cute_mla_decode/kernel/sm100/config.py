"""Tiles, roles, pipes and tensor memory of the Blackwell kernel; `kernel` draws the map."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from cute_core.device.tma import ROW_BYTES
from cute_core.device.warp_layout import Columns, Pipe, Role, WarpLayout, flag_pipe

from ...config import MlaConfig
from ...params import TILE_BYTES
from ...sizes import LATENT, ROTARY

#: A CTA's query rows, and the keys of a stage.
ROWS = KEYS = 64
CHUNK_BYTES = KEYS * ROW_BYTES
#: Bytes of each key in a latent stage: a *part*. A 16-bit key has two.
PART_BYTES = 512
#: Channels of the widest output product.
WIDEST = 256
#: Of shared memory: two floats for each softmax thread.
EXCHANGE_BYTES = 2 * 4 * 2 * ROWS

_HELD_BYTES = 896  # of a query: all that fits in tensor memory beside the output and the scores
_SEGMENT_KEYS = 1 << 16  # as on Hopper, in case these tensor cores truncate alike
#: (CTAs, element bytes) -> stages of (latent, rotary, values).
_STAGES = {(1, 2): (6, 1, 0), (1, 1): (5, 5, 0), (2, 2): (2, 1, 2), (2, 1): (3, 2, 4)}


def chunks(size: int) -> int:
    """How many chunks hold `size` bytes of each row."""
    return -(-size // ROW_BYTES)


@dataclass(frozen=True)
class MlaSm100(MlaConfig):
    proven: ClassVar[bool] = False

    @classmethod
    def choose(cls, dtype: str, row_class: int, gathers: bool) -> "MlaSm100":
        # A pair loads the values apart from the keys, which pays only if it has rows for both.
        ctas = 1 if row_class <= ROWS else 2
        keys = KEYS * ctas
        return cls("sm_100a", dtype, ROWS * ctas, keys, gathers, 2, ctas, _SEGMENT_KEYS // keys)

    @property
    def latent_bytes(self) -> int:
        return LATENT * self.element_bytes

    @property
    def rotary_bytes(self) -> int:
        return ROTARY * self.element_bytes

    @property
    def parts(self) -> int:
        return self.latent_bytes // PART_BYTES

    @property
    def held_bytes(self) -> int:
        """Of a query, in tensor memory. That leaves a lone CTA room for three blocks of keys."""
        return min(self.latent_bytes, _HELD_BYTES) if self.ctas == 1 else 0

    @property
    def latent_warps(self) -> int:
        """Eight warps dequantise: all of this role, or in a pair four here and four for values."""
        return 2 if not self.sparse else 8 if self.packed and self.ctas == 1 else 4

    @cached_property
    def warp_layout(self) -> WarpLayout:
        warps = {"softmax": 4, "scores": 1, "output": 1, "schedule": 1, "rotary": 1}
        warps |= {"latent": self.latent_warps, "queries": 4 if self.sparse else 2}
        roles, first, registers = [], 0, 2048 // sum(warps.values()) // 8 * 8  # an equal share
        for name, count in warps.items():
            roles.append(Role(name, range(first, first + count), registers))
            first += count
        followers = tuple(role.name for role in roles if role.name != "schedule")

        latent, rotary, values = _STAGES[self.ctas, self.element_bytes]
        q_chunks = chunks(self.latent_bytes - self.held_bytes) + 1
        value_chunks = chunks(self.latent_bytes // 2)
        p_chunks = chunks(self.tile_n * self.element_bytes)
        scores, output, pickers = ("scores",), ("output",), ("softmax", "rotary", "latent")
        keeper = scores if values else output  # the last to read a latent stage
        loaded: dict[str, Any] = {"lanes_write": True, "relayed": True}
        ahead = 4 - self.ctas if self.sparse else 4  # as memory allows
        tiles = Pipe("tiles", "schedule", followers, ahead, TILE_BYTES, align=16, lanes_read=True)
        pipes = [
            tiles,
            flag_pipe("missing", "schedule", "softmax", tiles),
            Pipe("q", "queries", scores, 1, q_chunks * CHUNK_BYTES, **loaded),
            Pipe("latent", "latent", keeper, latent, chunks(PART_BYTES) * CHUNK_BYTES, **loaded),
            Pipe("rotary", "rotary", scores, rotary, CHUNK_BYTES, **loaded),
            Pipe("scores", "scores", ("softmax",), self.ctas, 0, paired=True),
            Pipe("weights", "softmax", output, 1, p_chunks * CHUNK_BYTES, paired=True),
            Pipe("finished", "softmax", scores, 1, 0, broadcast=True),
            *(self.topk_slots((*pickers, "queries"), 3) if values else self.topk_slots(pickers, 5)),
        ]
        if values:
            pipes += [
                Pipe("values", "queries", output, values, value_chunks * CHUNK_BYTES, **loaded)
            ]
        tmem = (
            Columns("output", LATENT // 2),
            Columns("scores", self.tile_n // 2, buffers=self.ctas),
            Columns("queries", self.held_bytes // 4),
        )
        spare = EXCHANGE_BYTES + 4  # and the address of the tensor memory
        return WarpLayout(self.arch, (*roles,), (*pipes,), tmem, self.ctas, scores + output, spare)

    def trace(self, params: Any) -> None:
        from .kernel import run

        run(self, params)
