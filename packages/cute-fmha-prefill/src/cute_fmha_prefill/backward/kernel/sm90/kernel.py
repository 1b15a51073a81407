"""The Hopper backward kernel: persistent CTAs, each with a block of keys at a time.

Role     Warps  Registers  Waits for                     Signals
queries  0      24         tiles, q and grad_out free    tiles, q, grad_out, statistics ready
keys     1      24         tiles ready, k and v free     tiles free, k and v ready
add      2-3    24         tiles and sums ready, a turn  tiles and sums free, the next turn
compute  4-11   240        all of those, sums free       all of those free, sums ready

Shared memory at dim 128: K 32 + V 32 + 2 x (Q 20 + dO 20 + dS 20 + sums 20) = 224 KiB of 227.
"""

from cutlass import cute

from cute_core.device.pipeline import open_pipelines, take_registers
from cute_core.device.transfers import prefetch_map
from cute_core.device.warp_layout import WarpLayout
from cute_core.ptx import Value

from ...params import Params
from ..dq_reduce import DqReducer
from ..load import Loader
from .compute import Compute
from .config import BackwardSm90


def run(config: BackwardSm90, params: Params) -> None:
    for tiles in (params.q, params.k, params.v, params.grad_out):
        prefetch_map(tiles)
    warp_layout, warp, pipelines = (
        config.warp_layout,
        cute.arch.warp_idx(),
        open_pipelines(config.warp_layout),
    )
    reducer = DqReducer.of(
        config, params, pipelines, reducer=warp - warp_layout.role("add").warps.start
    )
    compute = Compute.of(
        config, params, pipelines, warp=warp - warp_layout.role("compute").warps.start
    )
    _part(warp_layout, warp, Loader.of(config, params, pipelines), reducer, compute)


@cute.jit
def _part(
    warp_layout: WarpLayout, warp: Value, loader: Loader, reducer: DqReducer, compute: Compute
) -> None:
    if warp >= warp_layout.role("compute").warps.start:
        take_registers(warp_layout, warp_layout.role("compute"))
        compute.run()
    else:
        take_registers(warp_layout, warp_layout.role("queries"))
        if warp == warp_layout.role("queries").warps.start:
            loader.load_queries()
        elif warp == warp_layout.role("keys").warps.start:
            loader.load_keys()
        else:
            reducer.run()
