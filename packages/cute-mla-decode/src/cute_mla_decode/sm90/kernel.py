"""The Hopper latent attention kernel: persistent CTAs whose warps each have one role.

    Role      Warps       Waits for                    Signals
    schedule  0           tiles free                   tiles ready
    load      1-3         keys and queries free        keys and queries ready
    scores    4-7         keys and queries ready       weights and totals ready
    output    8-11 or 15  weights and totals ready     keys and totals free

    Rows, type     Scores      Output     Registers    Shared memory, KiB of 227
    16, 16 bits    FewScores   FewRows    56 104 176   2 x (keys 72 + queries 18) = 180
    64, 16 bits    Scores      ManyRows   24 256 224   3 x keys 72 + rotary queries 8 = 224
    64, FP8        Scores      FewRows    24  72 208   3 x keys 40 + queries 40 = 160

A block of keys is loaded once. Its latent channels then serve as its values, and its weights take
the place of its rotary ones.

In a sparse kernel the scheduling warp also sends picks to the loading and score warps. For up to 32
rows over FP8 records there are 11 loading warps, and the later roles move up by eight. For more
rows the output group shares the dequantising: it waits for `landed`, and signals `dequantised`.
"""

from typing import Any

from cutlass import cute

from cute_core.pipeline import open_rings, take_registers
from cute_core.ptx import Value, asm
from cute_core.roles import Team
from cute_core.transfers import prefetch_map

from ..head_start import prefetch_keys, prefetch_tables
from ..params import Params
from ..schedule import Schedule
from ..sparse.schedule import SparseSchedule
from .few_rows import FewRows
from .few_scores import FewScores
from .load import Loader
from .many_rows import ManyRows
from .scores import Scores
from .sparse_load import SparseLoader
from .spec import MlaSm90

_OPTIONAL: dict[str, Any] = dict.fromkeys(("picks", "landed", "dequantised"))


def run(spec: MlaSm90, params: Any) -> None:
    if not spec.sparse:
        prefetch_tables(params)
    for tiles in () if spec.gathers else (params.latent, params.rotary):
        prefetch_map(tiles)
    asm("griddepcontrol.launch_dependents;")
    team, warp, rings = spec.team, cute.arch.warp_idx(), _OPTIONAL | open_rings(spec.team)
    if not spec.sparse:
        _head_start(spec, params, warp - team.role("scores").warps.start)
    scheduling, loading = (SparseSchedule, SparseLoader) if spec.sparse else (Schedule, Loader)
    schedule = scheduling(spec, params, rings["tiles"], rings["missing"], rings["picks"])
    loader = loading(spec, params, **rings, member=warp - team.role("load").warps.start)
    scores = (FewScores if spec.few_scores else Scores)(spec, params, **rings)
    many, few = ManyRows(spec, params, **rings), FewRows(spec, params, **rings, group=warp >> 2 & 1)
    _part(team, warp, schedule, loader, scores, many if spec.own_channels else few)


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
    schedule: Schedule | SparseSchedule,
    loader: Loader,
    scores: FewScores | Scores,
    output: FewRows | ManyRows,
) -> None:
    if warp < team.role("load").warps.stop:
        take_registers(team, team.role("load"))
        if warp == team.role("schedule").warps.start:
            schedule.run()
        else:
            loader.run()
    elif warp < team.role("scores").warps.stop:
        take_registers(team, team.role("scores"))
        scores.run()
    else:
        take_registers(team, team.role("output"))
        output.run()
