"""The Blackwell prefill kernel: persistent CTAs, alone or in pairs, with two slabs of 128 rows.

    Role        Warps  Registers  Waits for                     Signals
    softmax     0-7    200        scores                        factors, early and late weights
    correction  8-11   64         factors, output ready         output free, staging ready, finished
    mma         12     48         q, k, v, weights, output free scores, output ready; q, k, v free
                                  and at the end, finished
    keys        13     48         k free                        tiles, k ready
    values      14     48         q and v free                  q and v ready
    epilogue    15     48         staging ready                 staging free

    Tensor memory at dim 128: 2 x (scores 128 + output 128) = 512 columns.
    Shared memory: 2 x (Q 32 + K 32 + V 32 + staging 16) = 224 KiB of 227.

While one slab's scores are in its softmax, the tensor cores work on the other slab. Wider values
leave room for one slab, whose key blocks then alternate between the two score buffers. In a pair,
the first CTA's `mma` warp works for both. An FP8 cache under 16-bit queries also means one slab,
and four more warps that `convert` each block before it is ready.
"""

from cutlass import const_expr, cute

from cute_core.pipeline import shared_start, take_registers
from cute_core.ptx import Value, asm
from cute_core.roles import Team
from cute_core.sm100 import tmem
from cute_core.tma import TokenTiles
from cute_core.transfers import prefetch_map
from cute_schedulers import Scheduler

from ..convert import Converter
from ..params import Params
from ..schedule import Schedule
from .correction import Correction
from .epilogue import Epilogue
from .mma import Mma
from .softmax import SoftmaxWarps
from .spec import PrefillSm100


def run(spec: PrefillSm100, params: Params) -> None:
    team, warp = spec.team, cute.arch.warp_idx()
    for tiles in (params.q, params.k, params.v, params.out):
        if isinstance(tiles, TokenTiles):
            prefetch_map(tiles)
    if spec.serves:
        asm("griddepcontrol.launch_dependents;")
    scratch = shared_start() + team.spare
    if not spec.serves:
        params = params.replace(scheduler=params.scheduler.opened(scratch))
    rings, start = tmem.open_team(team, scratch + Scheduler.SCRATCH_BYTES)

    loader, converter = Schedule.of(spec, params, rings), Converter.of(spec, params, rings)
    roles = (
        role(spec, params, **rings, tmem=start)
        for role in (SoftmaxWarps, Correction, Mma, Epilogue)
    )
    _part(team, warp, loader, converter, *roles)


@cute.jit
def _part(
    team: Team,
    warp: Value,
    loader: Schedule,
    converter: Converter,
    softmax: SoftmaxWarps,
    correction: Correction,
    mma: Mma,
    epilogue: Epilogue,
) -> None:
    if warp < team.role("softmax").warps.stop:
        take_registers(team, team.role("softmax"))
        softmax.run()
    elif warp < team.role("correction").warps.stop:
        take_registers(team, team.role("correction"))
        correction.run()
    else:
        take_registers(team, team.role("mma"))
        if warp == team.role("mma").warps.start:
            mma.run()
            tmem.free(team, mma.tmem, mma.finished)
        elif warp == team.role("keys").warps.start:
            loader.run()
        elif warp == team.role("values").warps.start:
            loader.follow(queries=True, values=True)
        elif warp == team.role("epilogue").warps.start:
            epilogue.run()
        elif const_expr(loader.spec.converted):
            converter.run()
