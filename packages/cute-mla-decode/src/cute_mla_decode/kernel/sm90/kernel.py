"""The Hopper latent attention kernel: persistent CTAs whose warps each have one role.

    Role      Warps       Waits for                    Signals
    schedule  0           tiles free                   tiles ready
    load      1-3         keys and queries free        keys and queries ready
    scores    4-7         keys and queries ready       weights and totals ready
    output    8-11 or 15  weights and totals ready     keys and totals free

    Rows, type     Scores      Output     Registers    Shared memory, KiB of 227
    16, 16 bits    FewScores   FewRows    56 104 176   2 x (keys 72 + queries 18) = 180
    64, 16 bits    Scores      ManyRows   24 256 224   3 x keys 72 + rotary queries 8 = 224
    64, FP8        Scores      FewRows    24  72 208   3 x keys 40 + queries 40 = 160

A block of keys is loaded once. Its latent channels then serve as its values, and its weights take
the place of its rotary ones.

In a sparse kernel the scheduling warp also sends picks to the loading and score warps. For up to 32
rows over FP8 records there are 11 loading warps, and the later roles move up by eight. For more
rows the output group shares the dequantising: it waits for `landed`, and signals `dequantised`.
"""

from typing import Any

from cutlass import cute

from cute_core.device.pipeline import open_pipelines, take_registers
from cute_core.device.transfers import prefetch_map
from cute_core.device.warp_layout import WarpLayout
from cute_core.ptx import Value, asm

from ...params import Params
from ..l2_prefetch import prefetch_keys, prefetch_tables
from ..schedule import Schedule
from ..sparse_schedule import SparseSchedule
from .config import MlaSm90
from .load import Loader
from .pv import Pv
from .pv_swap_ab import PvSwapAB
from .qk import Scores
from .qk_swap_ab import QkSwapAB
from .sparse_load import SparseLoader

_OPTIONAL: dict[str, Any] = dict.fromkeys(("topk_slots", "landed", "dequantised"))


def run(config: MlaSm90, params: Any) -> None:
    if not config.sparse:
        prefetch_tables(params)
    for tiles in () if config.gathers else (params.latent, params.rotary):
        prefetch_map(tiles)
    asm("griddepcontrol.launch_dependents;")
    warp_layout, warp, pipelines = (
        config.warp_layout,
        cute.arch.warp_idx(),
        _OPTIONAL | open_pipelines(config.warp_layout),
    )
    if not config.sparse:
        _prefetch_into_l2(config, params, warp - warp_layout.role("scores").warps.start)
    scheduling, loading = (SparseSchedule, SparseLoader) if config.sparse else (Schedule, Loader)
    schedule = scheduling(
        config, params, pipelines["tiles"], pipelines["missing"], pipelines["topk_slots"]
    )
    loader = loading(
        config, params, **pipelines, member=warp - warp_layout.role("load").warps.start
    )
    scores = (QkSwapAB if config.swaps_qk else Scores)(config, params, **pipelines)
    many, few = (
        Pv(config, params, **pipelines),
        PvSwapAB(config, params, **pipelines, group=warp >> 2 & 1),
    )
    _part(warp_layout, warp, schedule, loader, scores, many if config.own_channels else few)


@cute.jit
def _prefetch_into_l2(config: MlaSm90, params: Params, warp: Value) -> None:
    """By eight warps that have nothing to do yet."""
    lane, each = cute.arch.lane_idx(), config.l2_prefetch_keys // 8
    if (warp >= 0) & (warp < 8):
        prefetch_keys(params, config.element_bytes, warp * each + lane, lane < each)


@cute.jit
def _part(
    warp_layout: WarpLayout,
    warp: Value,
    schedule: Schedule | SparseSchedule,
    loader: Loader,
    scores: QkSwapAB | Scores,
    output: PvSwapAB | Pv,
) -> None:
    if warp < warp_layout.role("load").warps.stop:
        take_registers(warp_layout, warp_layout.role("load"))
        if warp == warp_layout.role("schedule").warps.start:
            schedule.run()
        else:
            loader.run()
    elif warp < warp_layout.role("scores").warps.stop:
        take_registers(warp_layout, warp_layout.role("scores"))
        scores.run()
    else:
        take_registers(warp_layout, warp_layout.role("output"))
        output.run()
