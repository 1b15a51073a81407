"""The Blackwell latent attention kernel: persistent CTAs of 64 query rows, alone or in pairs.

    Role      Warps  Waits for                        Signals
    softmax   0-3    scores ready, weights free       scores free, weights ready, finished
    scores    4      q, latent, rotary; scores free   scores ready; q and rotary free
    output    5      weights and values ready         weights and values free
    schedule  6      tiles free                       tiles ready
    rotary    7      rotary free                      rotary ready
    latent    8-9    latent free                      latent ready
    queries   10-11  q and values free                q and values ready

    16 bits  Shared memory: 224 KiB of 227                     Tensor memory, columns
    Alone    Q 16 + latent 6 x 32 + rotary 8 + weights 8       output 256 + scores 32 + Q 224
    Paired   Q 72 + latent and values 4 x 32 + 8 + weights 16  output 256 + scores 2 x 64

In a lone CTA the latent stages are also the values. In a pair, each CTA loads half of the keys, and
half of the channels of all values; the first CTA multiplies for both.

In a sparse kernel the scheduling warp also sends picks to the loading and softmax warps, and the
last two roles have four warps each, or eight for a lone CTA's FP8 records.
"""

from typing import Any

from cutlass import cute

from cute_core.pipeline import shared_start
from cute_core.ptx import Value, asm
from cute_core.roles import Team
from cute_core.sm100 import tmem
from cute_core.tma import TokenTiles
from cute_core.transfers import prefetch_map

from ..head_start import prefetch_tables
from ..schedule import Schedule
from ..sparse.schedule import SparseSchedule
from .load import Loader
from .output import Output
from .scores import Scores
from .softmax import SoftmaxWarps
from .sparse_load import SparseLoader
from .spec import EXCHANGE_BYTES, MlaSm100


def run(spec: MlaSm100, params: Any) -> None:
    if not spec.sparse:
        prefetch_tables(params)
    for cache in (params.latent, params.rotary):
        if isinstance(cache, TokenTiles):
            prefetch_map(cache)
    asm("griddepcontrol.launch_dependents;")
    rings, start = tmem.open_team(spec.team, shared_start() + spec.team.spare + EXCHANGE_BYTES)
    absent: dict[str, Any] = {"values": rings["latent"], "picks": None}
    rings = absent | rings
    scheduling, loading = (SparseSchedule, SparseLoader) if spec.sparse else (Schedule, Loader)
    schedule = scheduling(spec, params, rings["tiles"], rings["missing"], rings["picks"])
    roles = (
        role(spec, params, **rings, tmem=start) for role in (SoftmaxWarps, Scores, Output, loading)
    )
    _part(spec.team, cute.arch.warp_idx(), schedule, *roles)


@cute.jit
def _part(
    team: Team,
    warp: Value,
    schedule: Schedule | SparseSchedule,
    softmax: SoftmaxWarps,
    scores: Scores,
    output: Output,
    loader: Loader | SparseLoader,
) -> None:
    if warp < team.role("softmax").warps.stop:
        softmax.run()
    elif warp < team.role("scores").warps.stop:
        scores.run()
        tmem.free(team, scores.tmem, scores.finished)
    elif warp < team.role("output").warps.stop:
        output.run()
    elif warp < team.role("schedule").warps.stop:
        schedule.run()
    elif warp < team.role("rotary").warps.stop:
        loader.load_rotary()
    elif warp < team.role("latent").warps.stop:
        loader.load_latent()
    else:
        loader.load_queries_and_values()
