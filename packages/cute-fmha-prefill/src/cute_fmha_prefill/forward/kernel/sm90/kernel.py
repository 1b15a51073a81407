"""The Hopper prefill kernel: persistent CTAs whose warps each have one role.

    Role     Warps  Registers  Waits for                    Signals
    keys     0      40         tiles free, k free           tiles ready, k ready
    values   1      40         tiles ready, v free          tiles free, v ready
    queries  2      40         tiles ready, q free          tiles free, q ready
    compute  4-11   232        tiles, q, k and v ready      tiles, q, k and v free

    Shared memory at dim 128: 2 x (Q 32 + K 32 + V 32) = 192 KiB of 227.
    A tile of 192 rows has a third computing group, and 160 registers for each.

The `keys` warp also runs the scheduler, and sends each tile to the others. With an FP8 cache, the
`values` warp loads the queries too, and warps 2 and 3 `convert` each block before it is ready.
In the other kernels that serve, warp 0 only schedules, warp 1 rehearses, warp 2 loads keys, and
warp 3 loads values and queries.
"""

from cutlass import const_expr, cute

from cute_core.device.pipeline import open_pipelines, take_registers
from cute_core.device.tma import TokenTiles
from cute_core.device.transfers import prefetch_map
from cute_core.device.warp_layout import WarpLayout
from cute_core.ptx import Value, asm

from ...params import Params
from ..schedule import Schedule
from ..upconvert import Converter
from .compute import Compute
from .config import ForwardSm90


def run(config: ForwardSm90, params: Params) -> None:
    for tiles in (params.q, params.k, params.v):
        if isinstance(tiles, TokenTiles):
            prefetch_map(tiles)
    if config.serves:
        asm("griddepcontrol.launch_dependents;")
    pipelines = open_pipelines(config.warp_layout)
    warp_layout, warp = config.warp_layout, cute.arch.warp_idx()
    loader, converter = (
        Schedule.of(config, params, pipelines),
        Converter.of(config, params, pipelines),
    )
    compute = Compute(
        config, params, **pipelines, warp=warp - warp_layout.role("compute").warps.start
    )
    _part(warp_layout, warp, loader, converter, compute)


@cute.jit
def _part(
    warp_layout: WarpLayout, warp: Value, loader: Schedule, converter: Converter, compute: Compute
) -> None:
    if warp >= warp_layout.role("compute").warps.start:
        take_registers(warp_layout, warp_layout.role("compute"))
        compute.run()
    else:
        take_registers(warp_layout, warp_layout.role("keys"))
        if const_expr(loader.config.schedules_apart):
            _serve(warp_layout, warp, loader)
        elif warp == warp_layout.role("keys").warps.start:
            loader.run()
        elif warp == warp_layout.role("values").warps.start:
            loader.follow(queries=loader.config.converted != (), values=True)
        elif const_expr(loader.config.converted):
            converter.run()
        elif warp == warp_layout.role("queries").warps.start:
            loader.follow(queries=True)


@cute.jit
def _serve(warp_layout: WarpLayout, warp: Value, loader: Schedule) -> None:
    """The loaders come first, as the GPU fetches only the start of a kernel's code in advance."""
    if warp >= warp_layout.role("keys").warps.start:
        if warp == warp_layout.role("keys").warps.start:
            loader.follow(keys=True)
        else:
            loader.follow(queries=True, values=True)
    else:
        loader.run(warms_up=warp != warp_layout.role("schedule").warps.start)
