"""The Hopper latent attention kernel: persistent CTAs whose warps each have one role.

    Role      Warps       Waits for                Signals
    schedule  0           tiles free               tiles ready
    load      1-3         keys and queries free    keys and queries ready
    qk        4-7         keys and queries ready   p and row_outputs ready
    pv        8-11 or 15  p and row_outputs ready  keys and row_outputs free

    Rows, type   QK        PV              Registers   Shared memory, KiB of 227
    16, 16 bits  QkSwapAB  PvSwapAB        56 104 176  2 x (keys 72 + queries 18) = 180
    64, 16 bits  Qk        Pv              24 256 224  3 x keys 72 + rotary queries 8 = 224
    64, FP8      Qk        PvSwapAB        24  72 208  3 x keys 40 + queries 40 = 160
    64, e4m3 K   QkSwapAB  PvUpconverting  32 128 176  3 x keys 40 + queries 72 = 192

A block of keys is loaded once. Its latent channels then serve as V, and its P takes the place of
its rotary channels, or of a spare chunk. The table is for keys of 512 + 64 channels.

In a sparse kernel, and over a packed cache, the scheduling warp also sends each key's slot. For
up to 32 rows 11 loading warps dequantise, and the later roles move up by eight. For more rows the
PV group shares the dequantising: it waits for `landed`, and signals `dequantised`.
"""

from typing import Any

from cutlass import Int32, const_expr, cute

from cute_core.device.pipeline import open_pipelines, take_registers
from cute_core.device.transfers import prefetch_map
from cute_core.device.warp_layout import WarpLayout
from cute_core.fast_math import select
from cute_core.ptx import Value, asm

from ...params import Params
from ..invariant import InvariantSchedule
from ..l2_prefetch import prefetch_keys, prefetch_tables, prefetch_tasks
from ..schedule import Schedule
from ..sparse_schedule import SparseSchedule
from .config import MlaSm90
from .load import Loader
from .pv import Pv
from .pv_swap_ab import PvSwapAB
from .pv_upconverting import PvUpconverting
from .qk import Qk
from .qk_swap_ab import QkSwapAB
from .slot_load import SlotLoader

_OPTIONAL: dict[str, Any] = dict.fromkeys(("key_slots", "landed", "dequantised"))


def run(config: MlaSm90, params: Any) -> None:
    if not config.sparse:
        prefetch_tables(params)
        if not config.invariant:
            prefetch_tasks(params)
        # As a constant, that drops the code for fixed splits from the way to the first load.
        params = params.replace(scheduler=params.scheduler.replace(fixed_pieces=Int32(0)))
    elif not config.dequantises:  # there it costs a small call more than it saves
        prefetch_tasks(params)
    for tiles in () if config.gathers else params.cache_parts:
        prefetch_map(tiles)
    asm("griddepcontrol.launch_dependents;")
    warp_layout = config.warp_layout
    warp = cute.arch.warp_idx()
    pipelines = _OPTIONAL | open_pipelines(config.warp_layout)
    if config.l2_prefetch_keys and not config.sends_slots:
        _prefetch_into_l2(config, params, warp - warp_layout.role("qk").warps.start)
    dense = InvariantSchedule if config.invariant else Schedule
    scheduling = SparseSchedule if config.sparse else dense
    loading = SlotLoader if config.sends_slots else Loader
    schedule = scheduling(
        config, params, pipelines["tiles"], pipelines["missing"], pipelines["key_slots"]
    )
    loader = loading(
        config, params, **pipelines, member=warp - warp_layout.role("load").warps.start
    )
    qk = (QkSwapAB if config.swaps_qk else Qk)(config, params, **pipelines)
    pv = Pv(config, params, **pipelines)
    swapping = PvUpconverting if config.upconverts_64_rows else PvSwapAB
    pv_swap_ab = swapping(config, params, **pipelines, group=warp >> 2 & 1)
    _run_role(warp_layout, warp, schedule, loader, qk, pv_swap_ab if config.swaps_pv else pv)


@cute.jit
def _prefetch_into_l2(config: MlaSm90, params: Params, warp: Value) -> None:
    """Prefetch the CTA's first keys, by eight warps that have nothing to do yet."""
    lane = cute.arch.lane_idx()
    each = config.l2_prefetch_keys // 8
    if const_expr(config.grouped_prefetch_keys):
        each = select(params.scheduler.gang.value > 1, config.grouped_prefetch_keys // 8, each)
    if (warp >= 0) & (warp < 8):
        prefetch_keys(config, params, warp * each + lane, lane < each)


@cute.jit
def _run_role(
    warp_layout: WarpLayout,
    warp: Value,
    schedule: Schedule | SparseSchedule,
    loader: Loader,
    qk: QkSwapAB | Qk,
    pv: PvSwapAB | Pv,
) -> None:
    if warp < warp_layout.role("load").warps.stop:
        take_registers(warp_layout, warp_layout.role("load"))
        if warp == warp_layout.role("schedule").warps.start:
            schedule.run()
        else:
            loader.run()
    elif warp < warp_layout.role("qk").warps.stop:
        take_registers(warp_layout, warp_layout.role("qk"))
        qk.run()
    else:
        take_registers(warp_layout, warp_layout.role("pv"))
        pv.run()
