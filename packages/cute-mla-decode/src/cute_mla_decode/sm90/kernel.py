"""The Hopper latent attention kernel: persistent CTAs whose warps each have one role.

    Role      Warps  Registers  Waits for                 Signals
    schedule  0      24         tiles free                tiles ready
    load      1-3    24         tiles ready, keys free    keys ready
    scores    4-7    184        tiles and keys ready      weights and totals ready
    output    8-15   152        weights and totals ready  keys and totals free

    Shared memory for 16 bits: 3 x keys 72 + the queries' rotary part 8 = 224 KiB of 227.

A block of keys is loaded once, and its latent channels then serve as its values.
"""

from cutlass import cute

from cute_core.pipeline import open_rings, take_registers
from cute_core.ptx import Value, asm
from cute_core.roles import Team
from cute_core.transfers import prefetch_map

from ..head_start import prefetch_keys, prefetch_tables
from ..params import Params
from ..schedule import Schedule
from ..sizes import LATENT, ROTARY
from .few_rows import FewRows
from .few_scores import FewScores
from .load import Loader
from .many_rows import ManyRows
from .scores import Scores
from .spec import MlaSm90


def run(spec: MlaSm90, params: Params) -> None:
    prefetch_tables(params)
    for tiles in () if spec.gathers else (params.latent, params.rotary):
        prefetch_map(tiles)  # type: ignore[arg-type]
    asm("griddepcontrol.launch_dependents;")
    team, warp, rings = spec.team, cute.arch.warp_idx(), open_rings(spec.team)
    if spec.head_start:
        _head_start(spec, params, warp - team.role("scores").warps.start)
    half, width = warp - team.role("load").warps.start, LATENT * spec.element_bytes // 2
    latent = params.q_latent, params.latent, width, half * width, half * (spec.latent_bytes // 2)
    rotary = params.q_rotary, params.rotary, ROTARY * spec.element_bytes, 0, spec.latent_bytes
    common = spec, params, *(rings[n] for n in ("tiles", "keys", "weights", "totals", "queries"))
    output = ManyRows(*common) if spec.own_channels else FewRows(*common, (warp >> 2) & 1)
    scores = (FewScores if spec.few_scores else Scores)(*common)
    loaders = Loader(*common, *latent), Loader(*common, *rotary)
    _part(team, warp, Schedule(*common[:3]), *loaders, scores, output)


@cute.jit
def _head_start(spec: MlaSm90, params: Params, warp: Value) -> None:
    """By eight warps that have nothing to do yet."""
    lane, each = cute.arch.lane_idx(), spec.head_start // 8
    if (warp >= 0) & (warp < 8):
        prefetch_keys(params, spec.element_bytes, warp * each + lane, lane < each)


@cute.jit
def _part(
    team: Team,
    warp: Value,
    schedule: Schedule,
    latent: Loader,
    rotary: Loader,
    scores: FewScores | Scores,
    output: FewRows | ManyRows,
) -> None:
    if warp < team.role("load").warps.stop:
        take_registers(team, team.role("load"))
        if warp == team.role("schedule").warps.start:
            schedule.run()
        elif warp < team.role("load").warps[-1]:
            latent.run()
        else:
            rotary.run()
    elif warp < team.role("scores").warps.stop:
        take_registers(team, team.role("scores"))
        scores.run()
    else:
        take_registers(team, team.role("output"))
        output.run()
