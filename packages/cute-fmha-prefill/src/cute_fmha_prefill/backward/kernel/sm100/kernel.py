"""The Blackwell backward kernel: persistent CTAs, each with 128 keys at a time.

Role     Warps  Registers  Waits for                         Signals
weigh    0-7    128        scores, dp, statistics  weights, grad_scores ready
stage    8-11   96         grad_q, totals, sums free         grad_q, totals free, sums ready
mma      12     64         every operand, results free       results ready, operands free
queries  13     64         tiles, q and grad_out free        those and statistics ready
keys     14     64         k and v free                      k and v ready
add      15-16  64         sums ready, a turn                sums free, the next turn

Tensor memory at dim 128: S 64 + dP 64 + dQ 64 + dV 128 + dK 128 = 448 columns.
Shared memory: K 32 + V 32 + 3 x (Q 16 + dO 16) + 2 x (dS 16 + sums 16) = 224 KiB of 227.
"""

from cutlass import cute

from cute_core.device.pipeline import shared_start, take_registers
from cute_core.device.sm100 import tmem
from cute_core.device.transfers import prefetch_map
from cute_core.device.warp_layout import WarpLayout
from cute_core.ptx import Value

from ...params import Params
from ..dq_reduce import DqReducer
from ..load import Loader
from .config import BackwardSm100
from .epilogue import Epilogue
from .mma import Mma
from .softmax import SoftmaxWarps


def run(config: BackwardSm100, params: Params) -> None:
    for tiles in (params.q, params.k, params.v, params.grad_out):
        prefetch_map(tiles)
    warp_layout, warp = config.warp_layout, cute.arch.warp_idx()
    pipelines, start = tmem.open_with_tmem(warp_layout, shared_start() + warp_layout.spare)
    reducer = DqReducer.of(
        config, params, pipelines, reducer=warp - warp_layout.role("add").warps.start
    )
    roles = (
        role.of(config, params, pipelines, tmem=start) for role in (SoftmaxWarps, Epilogue, Mma)
    )
    _part(warp_layout, warp, Loader.of(config, params, pipelines), reducer, *roles)


@cute.jit
def _part(
    warp_layout: WarpLayout,
    warp: Value,
    loader: Loader,
    reducer: DqReducer,
    weigher: SoftmaxWarps,
    stager: Epilogue,
    mma: Mma,
) -> None:
    if warp < warp_layout.role("weigh").warps.stop:
        take_registers(warp_layout, warp_layout.role("weigh"))
        weigher.run()
    elif warp < warp_layout.role("stage").warps.stop:
        stager.run()
    else:
        take_registers(warp_layout, warp_layout.role("mma"))
        if warp == warp_layout.role("mma").warps.start:
            mma.run()
            tmem.free(warp_layout, mma.tmem, mma.finished)
        elif warp == warp_layout.role("queries").warps.start:
            loader.load_queries()
        elif warp == warp_layout.role("keys").warps.start:
            loader.load_keys()
        elif warp < warp_layout.role("add").warps.stop:
            reducer.run()
