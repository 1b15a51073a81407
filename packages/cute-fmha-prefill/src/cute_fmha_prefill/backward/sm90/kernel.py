"""The Hopper backward kernel: persistent CTAs, each with a block of keys at a time.

Role     Warps  Registers  Waits for                     Signals
queries  0      24         tiles, q and grad_out free    tiles, q, grad_out, statistics ready
keys     1      24         tiles ready, k and v free     tiles free, k and v ready
add      2-3    24         tiles and sums ready, a turn  tiles and sums free, the next turn
compute  4-11   240        all of those, sums free       all of those free, sums ready

Shared memory at dim 128: K 32 + V 32 + 2 x (Q 20 + dO 20 + dS 20 + sums 20) = 224 KiB of 227.
"""

from cutlass import cute

from cute_core.pipeline import open_rings, take_registers
from cute_core.ptx import Value
from cute_core.roles import Team
from cute_core.transfers import prefetch_map

from ..add import Adder
from ..load import Loader
from ..params import Params
from .compute import Compute
from .spec import BackwardSm90


def run(spec: BackwardSm90, params: Params) -> None:
    for tiles in (params.q, params.k, params.v, params.grad_out):
        prefetch_map(tiles)
    team, warp, rings = spec.team, cute.arch.warp_idx(), open_rings(spec.team)
    adder = Adder.of(spec, params, rings, adder=warp - team.role("add").warps.start)
    compute = Compute.of(spec, params, rings, warp=warp - team.role("compute").warps.start)
    _part(team, warp, Loader.of(spec, params, rings), adder, compute)


@cute.jit
def _part(team: Team, warp: Value, loader: Loader, adder: Adder, compute: Compute) -> None:
    if warp >= team.role("compute").warps.start:
        take_registers(team, team.role("compute"))
        compute.run()
    else:
        take_registers(team, team.role("queries"))
        if warp == team.role("queries").warps.start:
            loader.load_queries()
        elif warp == team.role("keys").warps.start:
            loader.load_keys()
        else:
            adder.run()
