"""The Hopper prefill kernel: persistent CTAs whose warps each have one role.

    Role     Warps  Registers  Waits for                    Signals
    keys     0      40         tiles free, k free           tiles ready, k ready
    values   1      40         tiles ready, v free          tiles free, v ready
    queries  2      40         tiles ready, q free          tiles free, q ready
    idle     3      40
    compute  4-11   232        tiles, q, k and v ready      tiles, q, k and v free

    Shared memory at dim 128: 2 x (Q 32 + K 32 + V 32) = 192 KiB of 227.
    A tile of 192 rows has a third computing group, and 160 registers for each.

The `keys` warp also runs the scheduler, and sends each tile to the others. With an FP8 cache, the
`values` warp loads the queries too, and warps 2 and 3 `convert` each block before it is ready; with
`convert_group`, warps 4 to 7 do. In the other split-KV kernels, warp 0 only schedules, warp 1 warms
up the instruction cache, warp 2 loads keys, and warp 3 loads values and queries.

The loading roles are in `../schedule.py` and `../load.py`, and the computing one in `compute.py`
and `epilogue.py`; their classes inherit only to split files. The `values` warp also tells the
computing warps, by the pipe `missing`, whether a tile needed a key that does not exist.
"""

from cutlass import Int32, const_expr, cute

from cute_core.device.pipeline import open_pipelines, take_registers
from cute_core.device.warp_layout import WarpLayout
from cute_core.ptx import Value, asm

from ...params import Params
from ..invariant import InvariantSchedule
from ..schedule import Schedule
from ..start import start
from ..upconvert import Converter
from .compute import Compute
from .config import ForwardSm90
from .invariant import InvariantCompute


def run(config: ForwardSm90, params: Params) -> None:
    start(config, params)
    pipelines = open_pipelines(config.warp_layout)
    warp_layout = config.warp_layout
    warp = cute.arch.warp_idx()
    loader = (InvariantSchedule if config.invariant else Schedule).of(config, params, pipelines)
    converter = Converter.of(config, params, pipelines)
    compute = (InvariantCompute if config.invariant else Compute)(
        config, params, **pipelines, warp=warp - warp_layout.role("compute").warps.start
    )
    _run_role(warp_layout, warp, loader, converter, compute)


def _is(warp: Value, number: int) -> Value:
    """Plain comparisons would become a jump table, whose entry must first come from DRAM."""
    return asm("shl.b32 $0, 1, $1;", warp, returns=[Int32], pure=True)[0] & (1 << number) != 0


@cute.jit
def _run_role(
    warp_layout: WarpLayout, warp: Value, loader: Schedule, converter: Converter, compute: Compute
) -> None:
    if warp >= warp_layout.role("compute").warps.start:
        take_registers(warp_layout, warp_layout.role("compute"))
        compute.run()
    else:
        take_registers(warp_layout, warp_layout.role("keys"))
        if const_expr(loader.config.schedules_apart):
            _run_split_kv_loaders(warp_layout, warp, loader)
        elif warp == warp_layout.role("keys").warps.start:
            loader.run()
        else:
            _run_followers(warp_layout, warp, loader, converter)


@cute.jit
def _run_followers(
    warp_layout: WarpLayout, warp: Value, loader: Schedule, converter: Converter
) -> None:
    """Q is needed before V, and the GPU fetches only the start of a kernel's code in advance."""
    roles = {role.name: role.warps for role in warp_layout.roles}
    if const_expr("queries" in roles):  # noqa: SIM102 (only this test is static)
        if _is(warp, roles["queries"].start):
            loader.follow(queries=True)
    if _is(warp, roles["values"].start):
        loader.follow(queries="queries" not in roles, values=True)
    if const_expr("convert" in roles):  # noqa: SIM102
        if warp >= roles["convert"].start:
            converter.run()


@cute.jit
def _run_split_kv_loaders(warp_layout: WarpLayout, warp: Value, loader: Schedule) -> None:
    """The loaders come first, as the GPU fetches only the start of a kernel's code in advance."""
    if warp >= warp_layout.role("keys").warps.start:
        if warp == warp_layout.role("keys").warps.start:
            loader.follow(keys=True)
        else:
            loader.follow(queries=True, values=True)
    else:
        loader.run(warms_up=warp != warp_layout.role("schedule").warps.start)
