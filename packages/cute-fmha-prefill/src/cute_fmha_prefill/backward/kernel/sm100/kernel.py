"""The Blackwell backward kernel: persistent CTAs, each with 128 keys at a time.

Role      Warps  Registers  Waits for                    Signals
softmax   0-7    128        scores, dp, statistics       p and ds ready
epilogue  8-11   96         grad_q, dkv; dq_accum free   grad_q, dkv free; dq_accum ready
mma       12     64         every operand, results free  results ready, operands free
queries   13     64         tiles, q and grad_out free   those and statistics ready
keys      14     64         k and v free                 k and v ready
reduce    15-16  64         dq_accum ready, a semaphore  dq_accum free, the semaphore

Tensor memory at dim 128: S 64 + dP 64 + dQ 64 + dV 128 + dK 128 = 448 columns.
Shared memory: K 32 + V 32 + 3 x (Q 16 + dO 16) + 2 x (dS 16 + dQ 16) = 224 KiB of 227.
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
    warp_layout = config.warp_layout
    warp = cute.arch.warp_idx()
    pipelines, start = tmem.open_with_tmem(warp_layout, shared_start() + warp_layout.spare)
    reducer = DqReducer.of(
        config, params, pipelines, reducer=warp - warp_layout.role("reduce").warps.start
    )
    roles = (
        role.of(config, params, pipelines, tmem=start) for role in (SoftmaxWarps, Epilogue, Mma)
    )
    _run_role(warp_layout, warp, Loader.of(config, params, pipelines), reducer, *roles)


@cute.jit
def _run_role(
    warp_layout: WarpLayout,
    warp: Value,
    loader: Loader,
    reducer: DqReducer,
    softmax: SoftmaxWarps,
    epilogue: Epilogue,
    mma: Mma,
) -> None:
    if warp < warp_layout.role("softmax").warps.stop:
        take_registers(warp_layout, warp_layout.role("softmax"))
        softmax.run()
    elif warp < warp_layout.role("epilogue").warps.stop:
        epilogue.run()
    else:
        take_registers(warp_layout, warp_layout.role("mma"))
        if warp == warp_layout.role("mma").warps.start:
            mma.run()
            tmem.free(warp_layout, mma.tmem, mma.finished)
        elif warp == warp_layout.role("queries").warps.start:
            loader.load_queries()
        elif warp == warp_layout.role("keys").warps.start:
            loader.load_keys()
        elif warp < warp_layout.role("reduce").warps.stop:
            reducer.run()
