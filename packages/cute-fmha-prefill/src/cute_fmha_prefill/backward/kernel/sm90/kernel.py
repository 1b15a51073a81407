"""The Hopper backward kernel: persistent CTAs, each with a block of keys at a time.

Role     Warps  Registers  Waits for                     Signals
queries  0      24         tiles, q and grad_out free    tiles, q, grad_out, statistics ready
keys     1      24         tiles ready, k and v free     tiles free, k and v ready
reduce   2-3    24         tiles, dq_accum, a semaphore  tiles, dq_accum free; the semaphore
compute  4-11   240        all loads, dq_accum free      all loads free, dq_accum ready

`staggered` has the compute warps' steps up to dim 192, and `wide` from 256 on. The two groups meet
at named barriers, and in `wide` also at the pipe `p`.

Shared memory at dim 128: K 32 + V 32 + 2 x (Q 20 + dO 20 + dS 20 + dQ 20) = 224 KiB of 227.
"""

from cutlass import cute

from cute_core.device.pipeline import open_pipelines, take_registers
from cute_core.device.transfers import prefetch_map
from cute_core.device.warp_layout import WarpLayout
from cute_core.ptx import Value

from ...params import Params
from .config import BackwardSm90
from .dq_reduce import DqReducer
from .load import LoaderSm90
from .staggered import Staggered
from .wide import Wide


def run(config: BackwardSm90, params: Params) -> None:
    for tiles in (params.q, params.k, params.v, params.grad_out):
        prefetch_map(tiles)
    warp_layout = config.warp_layout
    warp = cute.arch.warp_idx()
    pipelines = open_pipelines(config.warp_layout)
    own = {"p": pipelines.pop("p")} if config.is_wide else {}
    reducer = DqReducer(
        config, params, **pipelines, reducer=warp - warp_layout.role("reduce").warps.start
    )
    compute = (Wide if config.is_wide else Staggered)(
        config,
        params,
        **pipelines,
        **own,
        tile=None,
        warp=warp - warp_layout.role("compute").warps.start,
    )
    _run_role(warp_layout, warp, LoaderSm90(config, params, **pipelines), reducer, compute)


@cute.jit
def _run_role(
    warp_layout: WarpLayout,
    warp: Value,
    loader: LoaderSm90,
    reducer: DqReducer,
    compute: Staggered | Wide,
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
