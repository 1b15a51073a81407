"""The Blackwell backward kernel: persistent CTAs, each with 128 keys at a time.

Role     Warps  Registers  Waits for                         Signals
weigh    0-7    128        scores, grad_weights, statistics  weights, grad_scores ready
stage    8-11   96         grad_q, totals, sums free         grad_q, totals free, sums ready
mma      12     64         every operand, results free       results ready, operands free
queries  13     64         tiles, q and grad_out free        those and statistics ready
keys     14     64         k and v free                      k and v ready
add      15-16  64         sums ready, a turn                sums free, the next turn

Tensor memory at dim 128: S 64 + dP 64 + dQ 64 + dV 128 + dK 128 = 448 columns.
Shared memory: K 32 + V 32 + 3 x (Q 16 + dO 16) + 2 x (dS 16 + sums 16) = 224 KiB of 227.
"""

from cutlass import cute

from cute_core.pipeline import shared_start, take_registers
from cute_core.ptx import Value
from cute_core.roles import Team
from cute_core.sm100 import tmem
from cute_core.transfers import prefetch_map

from ..add import Adder
from ..load import Loader
from ..params import Params
from .mma import Mma
from .spec import BackwardSm100
from .stage import Stager
from .weigh import Weigher


def run(spec: BackwardSm100, params: Params) -> None:
    for tiles in (params.q, params.k, params.v, params.grad_out):
        prefetch_map(tiles)
    team, warp = spec.team, cute.arch.warp_idx()
    rings, start = tmem.open_team(team, shared_start() + team.spare)
    adder = Adder.of(spec, params, rings, adder=warp - team.role("add").warps.start)
    roles = (role.of(spec, params, rings, tmem=start) for role in (Weigher, Stager, Mma))
    _part(team, warp, Loader.of(spec, params, rings), adder, *roles)


@cute.jit
def _part(
    team: Team,
    warp: Value,
    loader: Loader,
    adder: Adder,
    weigher: Weigher,
    stager: Stager,
    mma: Mma,
) -> None:
    if warp < team.role("weigh").warps.stop:
        take_registers(team, team.role("weigh"))
        weigher.run()
    elif warp < team.role("stage").warps.stop:
        stager.run()
    else:
        take_registers(team, team.role("mma"))
        if warp == team.role("mma").warps.start:
            mma.run()
            tmem.free(team, mma.tmem, mma.finished)
        elif warp == team.role("queries").warps.start:
            loader.load_queries()
        elif warp == team.role("keys").warps.start:
            loader.load_keys()
        elif warp < team.role("add").warps.stop:
            adder.run()
