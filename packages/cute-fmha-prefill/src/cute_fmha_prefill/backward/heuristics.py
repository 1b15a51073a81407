"""Which backward kernel a call gets, and how its work is cut. Any choice gives the right result."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cute_core.attention.mask import UNBOUNDED, Mask
from cute_core.attention.variants.program import parse
from cute_core.runtime.architectures import by_family, row_for
from cute_core.runtime.gpus import Device

from ..block_lists.params_builder import heads_alike
from ..operation import check_head_dim
from .config import BackwardConfig
from .kernel import sm90, sm100
from .operation import AttentionBackward, check_dtype, check_variant


class Heuristics(NamedTuple):
    #: Of (arch, dtype, whether there is a variant): a config for each head dim, smallest first.
    choices: Callable[[str, str, bool], list[BackwardConfig]]
    #: The part of L2 that Q, dO and the dQ accumulator of the heads in flight may fill.
    l2_share: float
    #: With up to so many queries for each key, memory limits a tile, so that share counts most.
    short_tile_queries: int
    #: A tile goes through several heads only if so many such tiles fit that share,
    packs_in_l2: int
    #: and so many fall to each SM.
    rounds: float
    #: The dQ accumulator is not cleared if a query sees at most so many keys.
    keys_without_clearing: int


_H100 = Heuristics(
    choices=sm90.choices,
    l2_share=0.65,
    short_tile_queries=2048,
    packs_in_l2=2,
    rounds=3.5,
    keys_without_clearing=4096,
)
#: Blackwell has not been measured, so it starts from the H100's numbers.
HEURISTICS = by_family(sm90=_H100, sm100=_H100._replace(choices=sm100.choices))


def configs(arch: str, dtype: str, has_variant: bool = False) -> list[BackwardConfig]:
    return row_for(arch, HEURISTICS, "attention's backward pass").choices(arch, dtype, has_variant)


def choose_config(
    arch: str,
    dtype: str,
    head_dim: int,
    value_dim: int,
    variant: str = "",
    block_sparse: bool = False,
) -> BackwardConfig:
    """The first that holds these dims; TMA pads their channels."""
    choices = configs(arch, dtype, parse(variant).changes_every_block)
    check_dtype("q", dtype)
    check_variant(variant)
    for name, dim in (("q", head_dim), ("v", value_dim)):
        check_head_dim(name, dim, dtype)
    config = next(x for x in choices if x.qk_dim >= head_dim and x.v_dim >= value_dim)
    if block_sparse:  # a step lies within one of the mask's blocks
        config = replace(config, tile_m=1 << config.tile_m.bit_length() - 1)
    return replace(config, variant=variant, block_sparse=block_sparse)


def streamed_bytes(call: AttentionBackward) -> int:
    """What a tile streams for each query of a head: its Q, its dO and its dQ accumulator."""
    return 6 * call.q.shape[-1] + 2 * call.v.shape[-1]


def _reach(call: AttentionBackward) -> int:
    """The most keys that the window lets a query see, and the most queries that see a key."""
    mask = Mask.of(call.causal, call.window)
    return int(mask.left + mask.right + 1)


def skips_clearing(config: BackwardConfig, call: AttentionBackward) -> bool:
    """Whether the first tile to reach a row of the dQ accumulator stores it, and the others wait.

    That saves a pass over it. But in long requests many tiles reach each row at the same time.
    """
    if call.deterministic or not config.can_skip_clearing:
        return False
    most = HEURISTICS[config.arch].keys_without_clearing
    batch, tokens = call.k.with_rank(4).shape[:2]
    return _reach(call) <= most or bool(batch * tokens <= most * call.batch)


def _queries_per_tile(config: BackwardConfig, call: AttentionBackward) -> int:
    """The most, for each of its heads, in a request of the mean length."""
    batch, tokens = call.q.with_rank(4).shape[:2]
    return min(batch * tokens // max(call.batch, 1), _reach(call) + config.tile_n)


def group_bytes(config: BackwardConfig, call: AttentionBackward, device: Device, pack: int) -> int:
    """What the heads that go through their tiles together, longest first, may stream.

    They have at least a tile for each SM. A causal mask's longest tile takes twice the mean, so
    it takes two for the last group to end evenly; that is worth some misses in L2 on long tiles.
    """
    if Mask.of(call.causal, call.window).right == UNBOUNDED:
        return 0  # the tiles are equally long, so one head at a time is best for L2
    tuned = HEURISTICS[config.arch]
    is_long = _queries_per_tile(config, call) > tuned.short_tile_queries
    rounds = 2 if pack == 1 and is_long else 1
    keys = rounds * (device.sm_count // config.ctas) * config.tile_n
    return max(int(device.l2_bytes * tuned.l2_share), keys * pack * streamed_bytes(call))


def heads_per_tile(config: BackwardConfig, call: AttentionBackward, device: Device) -> int:
    """GQA: how many of a key head's query heads a tile goes through. Postprocess sums the tiles."""
    tuned, q, k = HEURISTICS[config.arch], call.q.with_rank(4), call.k.with_rank(4)
    group, requests = int(q.shape[2] // k.shape[2]), max(call.batch, 1)
    if config.block_sparse:
        group = heads_alike(call)
    head_bytes = _queries_per_tile(config, call) * streamed_bytes(call)
    # In a fixed order, a short tile's next head waits for the longer tiles to reach theirs.
    packs = tuned.packs_in_l2 * (2 if call.deterministic else 1)
    blocks = max(k.shape[0] * -(-k.shape[1] // config.tile_n), requests)

    def suits(pack: int) -> bool:
        fits = packs * pack * head_bytes <= tuned.l2_share * device.l2_bytes
        return fits and config.ctas * blocks * q.shape[2] // pack >= tuned.rounds * device.sm_count

    return next((n for n in range(group, 1, -1) if group % n == 0 and suits(n)), 1)
