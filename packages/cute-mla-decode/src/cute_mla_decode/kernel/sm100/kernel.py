"""The Blackwell latent attention kernel: persistent CTAs of 64 query rows, alone or in pairs.

    Role      Warps  Waits for                       Signals
    softmax   0-3    scores ready, p free            scores free, p ready, finished
    qk        4      q, latent, rotary; scores free  scores ready; q and rotary free
    pv        5      p and values ready              p and values free
    schedule  6      tiles free                      tiles ready
    rotary    7      rotary free                     rotary ready
    latent    8-9    latent free                     latent ready
    queries   10-11  q and values free               q and values ready

    16 bits      Shared memory: 224 KiB of 227                      Tensor memory, columns
    One CTA      Q 16 + latent 6 x 32 + rotary 8 + P 8              O 256 + S 32 + Q 224
    By keys      Q 72 + latent and values 4 x 32 + rotary 8 + P 16  O 256 + S 2 x 64
    By channels  latent 5 x 32 + rotary 5 x 8 + P 8 + scores 16     O 256 + S 64 + Q 144
    Swapped      Q 72 + latent 2 x 64 + P 16                        O 256 + S 64 + K 6 x 32

A pair's first CTA issues the MMAs for both. If it splits a block by keys, each CTA loads half of
the keys, and half of the channels of all values. Otherwise the latent stages are also the values.

In a sparse kernel, and over a quantised cache, the scheduling warp also sends each key's slot. The
last two roles then have four warps each, and a pair holds Q in tensor memory; in 16 bits, it splits
by channels. Over a quantised cache, `latent` has two groups of four warps, which load whole keys.
Up to 16 rows over plain e4m3 keys take the FP8 kernel's loads and MMAs instead; see `term_roles`.

A single CTA that dequantises usually `swaps_qk`: its blocks of 128 keys are QK's A operand, in
tensor memory. `latent` then loads Q too, and `rotary` prefetches; see the `swapped_` files.
All sizes are for keys of 512 + 64 channels.
"""

from typing import Any, cast

from cutlass import const_expr, cute

from cute_core.device.pipeline import shared_start, take_registers
from cute_core.device.sm100 import tmem
from cute_core.device.tma import TokenTiles
from cute_core.device.transfers import prefetch_map
from cute_core.device.warp_layout import Role, WarpLayout
from cute_core.ptx import Value, asm

from ..invariant import InvariantSchedule
from ..l2_prefetch import prefetch_tables
from ..schedule import Schedule
from ..sparse_schedule import SparseSchedule
from .config import MlaSm100
from .dequantising_load import DequantisingLoader
from .load import Loader
from .pv import Pv
from .qk import Qk
from .slot_load import SlotLoader
from .softmax import SoftmaxWarps
from .swapped_load import SwappedLoader
from .swapped_qk import SwappedQk
from .swapped_softmax import SwappedSoftmax
from .term_roles import TermLoader, TermQk, TermSoftmax


def run(config: MlaSm100, params: Any) -> None:
    if not config.sparse:
        prefetch_tables(params)
    for cache in params.cache_parts:
        if isinstance(cache, TokenTiles):
            prefetch_map(cache)
    asm("griddepcontrol.launch_dependents;")
    pipelines, start = tmem.open_with_tmem(
        config.warp_layout, shared_start() + config.warp_layout.spare + config.exchange_bytes
    )
    absent: dict[str, Any] = dict.fromkeys(("rotary", "key_slots", "q_scales", "keys"))
    pipelines = absent | {"values": pipelines["latent"]} | pipelines
    dense = InvariantSchedule if config.invariant else Schedule
    scheduling = SparseSchedule if config.sparse else dense
    schedule = scheduling(
        config, params, pipelines["tiles"], pipelines["missing"], pipelines["key_slots"]
    )
    roles = (role(config, params, **pipelines, tmem=start) for role in _role_classes(config))
    _run_role(config.warp_layout, cute.arch.warp_idx(), schedule, *roles)


def _role_classes(config: MlaSm100) -> tuple[Any, ...]:
    if config.in_terms:
        return TermSoftmax, TermQk, Pv, TermLoader
    if config.swaps_qk:
        return SwappedSoftmax, SwappedQk, Pv, SwappedLoader
    by_slots = DequantisingLoader if config.dequantises else SlotLoader
    return SoftmaxWarps, Qk, Pv, by_slots if config.sends_slots else Loader


def _trade_registers(warp_layout: WarpLayout, role: Role) -> None:
    if role.registers != warp_layout.launch_registers:
        take_registers(warp_layout, role)


@cute.jit
def _run_role(
    warp_layout: WarpLayout,
    warp: Value,
    schedule: Schedule | SparseSchedule,
    softmax: SoftmaxWarps,
    qk: Qk,
    pv: Pv,
    loader: Loader | SlotLoader,
) -> None:
    if warp < warp_layout.role("softmax").warps.stop:
        _trade_registers(warp_layout, warp_layout.role("softmax"))
        softmax.run()
    elif warp < warp_layout.role("rotary").warps.stop:
        _trade_registers(warp_layout, warp_layout.role("qk"))
        if warp < warp_layout.role("qk").warps.stop:
            qk.run()
            tmem.free(warp_layout, qk.tmem, qk.finished)
        elif warp < warp_layout.role("pv").warps.stop:
            pv.run()
        elif warp < warp_layout.role("schedule").warps.stop:
            schedule.run()
        elif const_expr(loader.config.copies_rotary):
            loader.load_rotary()
        elif const_expr(loader.config.swaps_qk):
            cast(SwappedLoader, loader).prefetch()
    elif warp < warp_layout.role("latent").warps.stop:
        _trade_registers(warp_layout, warp_layout.role("latent"))
        loader.load_latent()
    elif const_expr(not loader.config.swaps_qk):
        _trade_registers(warp_layout, warp_layout.role("queries"))
        loader.load_queries_and_values()
