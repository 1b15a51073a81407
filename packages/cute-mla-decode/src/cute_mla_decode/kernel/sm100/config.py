"""Tiles, roles, pipes and tensor memory of the Blackwell kernel; `kernel` draws the map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cute_core.device.tma import ROW_BYTES
from cute_core.device.warp_layout import Columns, Pipe, Role, WarpLayout, flag_pipe

from ...cache_formats import CacheFormat
from ...config import MlaConfig
from ...params import TILE_BYTES
from ...sizes import FP8

#: A CTA's query rows, and the keys of a stage.
ROWS = KEYS = 64
CHUNK_BYTES = KEYS * ROW_BYTES
#: The MMA rows that a query row takes, in a kernel that works `in_terms`.
TERMS = 4
#: The output channels of the widest PV MMA.
WIDEST = 256
#: Shared memory for the softmax threads' exchange: two floats each.
EXCHANGE_BYTES = 2 * 4 * 2 * ROWS
#: And, in a pair that `splits_channels`, for half of each thread's partial scores.
PARTIAL_SCORES_BYTES = 4 * ROWS * KEYS

_PART_BYTES = 512
_TMEM_COLUMNS = 512
_SEGMENT_KEYS = 1 << 16  # as on Hopper, in case these tensor cores truncate alike
#: (CTAs, latent channels, element bytes) -> stages of (latent, rotary, values).
_STAGES = {
    (1, 512, 2): (6, 1, 0),
    (1, 512, 1): (5, 5, 0),
    (1, 256, 2): (5, 5, 0),
    (1, 256, 1): (8, 8, 0),
    (2, 512, 2): (2, 1, 2),
    (2, 512, 1): (3, 2, 4),
    (2, 256, 2): (3, 2, 3),
}
#: Latent channels -> the same, in a pair that `splits_channels`.
_SPLIT_STAGES = {512: (5, 5, 0), 256: (8, 8, 0)}
#: (Latent channels, whether threads gather) -> the same `in_terms`, beside a stage for Q.
_TERM_STAGES = {(512, False): (5, 4, 0), (512, True): (4, 4, 0)}
_TERM_STAGES |= dict.fromkeys([(256, False), (256, True)], (8, 8, 0))
#: The same, over a quantised cache. Its keys wait in registers, so shared memory stays under
#: 196 KiB, which leaves 60 to the L1 cache that they pass through.
_DEQUANTISED_STAGES = 4, 2, 0
#: CTAs -> the roles' registers there, if not an equal share. Four warps hold a CTA's whole block.
_DEQUANTISED_REGISTERS = {
    1: {"qk": 80, "pv": 80, "schedule": 80, "rotary": 80, "latent": 136, "queries": 32},
    2: {"latent": 112, "queries": 64},
}
#: In a kernel that `swaps_qk`: the roles, and the stages of K in tensor memory.
_SWAPPED_ROLES = (
    Role("softmax", range(4), 144),
    *(
        Role(name, range(warp, warp + 1), 64)
        for warp, name in enumerate(("qk", "pv", "schedule", "rotary"), 4)
    ),
    Role("latent", range(8, 16), 152, groups=2),
)
_KEY_STAGES = 6
#: There, a float for each row and softmax warp, for the maxima and again for the sums.
REDUCTION_BYTES = 4 * ROWS * 4


def chunks(size: int) -> int:
    """How many chunks hold `size` bytes of each row."""
    return -(-size // ROW_BYTES)


@dataclass(frozen=True)
class MlaSm100(MlaConfig):
    in_terms: bool = False  # e4m3 keys meet a 16-bit Q and P in FP8 MMAs; see `terms`
    swaps_qk: bool = False  # S is transposed, and K is in tensor memory; see `swapped_load`

    @classmethod
    def choose(
        cls, arch: str, dtype: str, row_class: int, gathers: bool, cache_format: CacheFormat
    ) -> "MlaSm100":
        in_terms = cache_format.is_plain_fp8 and row_class * TERMS <= ROWS
        # A pair moves more for each key, which pays only if it has rows for both.
        has_pairs = (2, cache_format.latent, 1 if dtype == FP8 else 2) in _STAGES
        ctas = 2 if row_class > ROWS and has_pairs else 1
        config = cls(
            arch,
            dtype,
            tile_m=ROWS // TERMS if in_terms else ROWS * ctas,
            tile_n=KEYS,
            gathers=gathers or (cache_format.is_quantised and not in_terms),
            overhead=2,
            ctas=ctas,
            cache_format=cache_format,
            in_terms=in_terms,
        )
        # With 256 channels, one PV MMA would hold up both groups of loading warps.
        swaps_qk = config.dequantises and ctas == 1 and config.latent == 2 * WIDEST
        return replace(config, swaps_qk=swaps_qk)._with_blocks()

    def variant_form(self, variant: str) -> "MlaSm100":
        """A thread of a swapped softmax has 16 rows, and no registers for their hooks."""
        return replace(self, variant=variant, swaps_qk=self.swaps_qk and not variant)._with_blocks()

    def sparse_form(self, extra_format: CacheFormat | None) -> "MlaSm100":
        if self.in_terms:  # only the dense kernel has that form
            usual = self.choose(self.arch, self.dtype, ROWS, True, self.cache_format)
            return usual.sparse_form(extra_format)
        return replace(self, sparse=True, extra_format=extra_format)._with_blocks()

    def _with_blocks(self) -> "MlaSm100":
        keys = 2 * KEYS if self.splits_keys or self.swaps_qk else KEYS
        overhead = 4 if self.splits_channels else 1 if self.swaps_qk else 2
        return replace(self, tile_n=keys, overhead=overhead, segment_blocks=_SEGMENT_KEYS // keys)

    @property
    def dequantises(self) -> bool:
        return super().dequantises and not self.in_terms

    @property
    def key_element_bytes(self) -> int:
        return 1 if self.in_terms else self.element_bytes

    @property
    def mma_dtype(self) -> str:
        return "float16" if self.in_terms else self.dtype

    @property
    def lanes_per_row(self) -> int:
        """In a softmax warp."""
        return TERMS if self.in_terms else 1

    @property
    def splits_channels(self) -> bool:
        """Whether it is a pair whose CTAs each hold half of every key's channels, for K and V.

        A key is then gathered and dequantised once, but each half gives only a partial score.
        """
        return self.pair_holds_q and not self.fp8

    @property
    def splits_keys(self) -> bool:
        """Whether it is a pair whose CTAs each hold half of the keys, and load V apart."""
        return self.ctas > 1 and not self.splits_channels

    @property
    def latent_bytes(self) -> int:
        return self.latent * self.key_element_bytes

    @property
    def rotary_bytes(self) -> int:
        return self.rotary * self.key_element_bytes

    @property
    def pair_holds_q(self) -> bool:
        """Whether it is a pair with all of Q in tensor memory. That takes four `queries` warps."""
        return self.ctas > 1 and self.sends_slots

    @property
    def holds_all_q(self) -> bool:
        """Whether Q's rotary channels are in tensor memory too."""
        return self.pair_holds_q or self.in_terms

    @property
    def rotary_swizzle(self) -> int:
        """TMA would fill up wider rows with zeros."""
        return self.rotary_bytes if self.rotary and not self.gathers else ROW_BYTES

    @property
    def copies_rotary(self) -> bool:
        """Whether the `rotary` warp has work."""
        return self.rotary > 0 and not self.dequantises

    def own(self, size: int) -> int:
        """A CTA's share of so many of a key's bytes or channels."""
        return size // 2 if self.splits_channels else size

    @property
    def key_shares(self) -> int:
        """How many CTAs, or groups of warps, share out a quantised key's channels."""
        return 2 if self.splits_channels or self.swaps_qk else 1

    @property
    def part_bytes(self) -> int:
        """The bytes of each key in a latent stage: a *part*. 512 channels of 16 bits make two."""
        return min(self.own(self.latent_bytes), _PART_BYTES)

    @property
    def parts(self) -> int:
        return self.own(self.latent_bytes) // self.part_bytes

    @property
    def qk_columns(self) -> int:
        """The N of QK: each CTA has a stage's keys."""
        return KEYS * self.ctas

    @property
    def held_bytes(self) -> int:
        """The bytes of Q in a lane of tensor memory. A single CTA's are all that fit."""
        if self.holds_all_q:
            return self.own(self.latent_bytes + self.rotary_bytes)
        if self.ctas > 1 or self.swaps_qk:
            return 0
        return min(self.latent_bytes, 4 * (_TMEM_COLUMNS - (self.latent + self.qk_columns) // 2))

    @property
    def q_items(self) -> int:
        """How many latent stages Q takes on its way to tensor memory."""
        passes = self.held_bytes and not self.in_terms
        return self.latent_bytes // self.part_bytes if passes else 0

    @property
    def score_stages(self) -> int:
        spare = _TMEM_COLUMNS - self.latent // 2 - self.held_bytes // 4
        return min(self.ctas, spare // (self.qk_columns // 2))

    @property
    def exchange_bytes(self) -> int:
        if self.swaps_qk:
            return EXCHANGE_BYTES + 2 * REDUCTION_BYTES
        return EXCHANGE_BYTES + PARTIAL_SCORES_BYTES * self.splits_channels

    @property
    def _stages(self) -> tuple[int, int, int]:
        if self.dequantises:
            return _DEQUANTISED_STAGES
        if self.in_terms:
            return _TERM_STAGES[self.latent, self.gathers]
        if self.splits_channels:
            return _SPLIT_STAGES[self.latent]
        return _STAGES[self.ctas, self.latent, self.element_bytes]

    def _roles(self) -> tuple[Role, ...]:
        warps = {"softmax": 4, "qk": 1, "pv": 1, "schedule": 1, "rotary": 1}
        loaders = 4 if self.sends_slots else 2
        warps |= {"latent": 8 if self.dequantises else loaders, "queries": loaders}
        roles = []
        first = 0
        share = 2048 // sum(warps.values()) // 8 * 8
        traded = _DEQUANTISED_REGISTERS[self.ctas] if self.dequantises else {}
        for name, count in warps.items():
            groups = 2 if name == "latent" and self.dequantises else 1
            roles.append(Role(name, range(first, first + count), traded.get(name, share), groups))
            first += count
        return tuple(roles)

    def _swapped_layout(self) -> WarpLayout:
        followers = tuple(role.name for role in _SWAPPED_ROLES if role.name != "schedule")
        tiles = Pipe("tiles", "schedule", followers, 3, TILE_BYTES, align=16, lanes_read=True)
        q_bytes = chunks(self.latent_bytes + self.rotary_bytes) * CHUNK_BYTES
        half_bytes = self.tile_n * self.part_bytes
        pipes = (
            tiles,
            flag_pipe("missing", "schedule", "softmax", tiles),
            Pipe("q", "latent", ("qk",), stages=1, stage_bytes=q_bytes, lanes_write=True),
            Pipe("latent", "latent", ("pv",), stages=2, stage_bytes=half_bytes, alternating=True),
            Pipe("keys", "latent", ("qk",), _KEY_STAGES, 0, alternating=True, lanes_write=True),
            Pipe("scores", "qk", ("softmax",), stages=1, stage_bytes=0),
            Pipe("p", "softmax", ("pv",), stages=1, stage_bytes=2 * ROWS * self.tile_n),
            Pipe("finished", "softmax", ("qk",), stages=1, stage_bytes=0, broadcast=True),
            *self.key_slots(("softmax",) * self.sparse + ("rotary", "latent"), stages=3),
        )
        tmem = (
            Columns("output", self.latent // 2),
            Columns("scores", ROWS),
            Columns("keys", ROW_BYTES // 4, buffers=_KEY_STAGES),
        )
        spare = self.exchange_bytes + 4  # and the address of the tensor memory
        return WarpLayout(
            self.arch, _SWAPPED_ROLES, pipes, tmem, leaders=("qk", "pv"), spare_bytes=spare
        )

    @cached_property
    def warp_layout(self) -> WarpLayout:
        if self.swaps_qk:
            return self._swapped_layout()
        roles = self._roles()
        idle = () if self.copies_rotary else ("rotary",)
        followers = tuple(role.name for role in roles if role.name not in ("schedule", *idle))

        latent, rotary, values = self._stages
        staged = self.latent_bytes - (0 if self.in_terms else self.held_bytes)
        q_chunks = chunks(staged) + chunks(self.rotary_bytes)
        q_chunks *= not self.pair_holds_q
        value_chunks = chunks(self.latent_bytes // 2)
        p_chunks = chunks(self.tile_n * self.key_element_bytes)
        qk = ("qk",)
        pv = ("pv",)
        slot_readers = ("softmax",) * self.sparse + ("rotary",) * (not idle) + ("latent",)
        slot_stages = 3 if values else 6 if self.dequantises else 5
        key_slots = self.key_slots(slot_readers + ("queries",) * bool(values), slot_stages)
        last_reader = qk if values else pv  # the last to read a latent stage
        loaded: dict[str, Any] = {"lanes_write": True, "relayed": True}
        in_turns: dict[str, Any] = {"alternating": self.dequantises}
        ahead = 4 - self.ctas if self.sends_slots else 4  # tiles in flight, as memory allows
        tiles = Pipe(
            "tiles",
            "schedule",
            followers,
            stages=ahead,
            stage_bytes=TILE_BYTES,
            align=16,
            lanes_read=True,
        )
        pipes = [
            tiles,
            flag_pipe("missing", "schedule", "softmax", tiles),
            Pipe("q", "queries", qk, stages=1, stage_bytes=q_chunks * CHUNK_BYTES, **loaded),
            Pipe(
                "latent",
                "latent",
                last_reader,
                stages=latent,
                stage_bytes=chunks(self.part_bytes) * CHUNK_BYTES,
                **loaded | in_turns,
            ),
            Pipe(
                "scores", "qk", ("softmax",), stages=self.score_stages, stage_bytes=0, cta_pair=True
            ),
            Pipe("p", "softmax", pv, stages=1, stage_bytes=p_chunks * CHUNK_BYTES, cta_pair=True),
            Pipe("finished", "softmax", qk, stages=1, stage_bytes=0, broadcast=True),
            *(pipe._replace(**in_turns) for pipe in key_slots),
        ]
        if self.rotary:
            loader = "latent" if self.dequantises else "rotary"
            size = KEYS * self.rotary_swizzle
            pipes += [
                Pipe("rotary", loader, qk, stages=rotary, stage_bytes=size, **loaded | in_turns)
            ]
        if self.in_terms:
            size = 4 * self.tile_m
            pipes += [
                Pipe("q_scales", "queries", ("softmax",), stages=2, stage_bytes=size, align=16)
            ]
        if values:
            pipes += [
                Pipe(
                    "values",
                    "queries",
                    pv,
                    stages=values,
                    stage_bytes=value_chunks * CHUNK_BYTES,
                    **loaded,
                )
            ]
        tmem = (
            Columns("output", self.latent // 2),
            Columns("scores", self.qk_columns // 2, buffers=self.score_stages),
            Columns("queries", self.held_bytes // 4),
        )
        spare = self.exchange_bytes + 4  # and the address of the tensor memory
        return WarpLayout(
            self.arch,
            roles,
            (*pipes,),
            tmem,
            cluster=self.ctas,
            leaders=qk + pv,
            spare_bytes=spare,
        )
