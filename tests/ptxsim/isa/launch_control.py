"""Cluster launch control: a cluster cancels one that has not started, and takes its work."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..decode import Action, Decoder, Formula, decodes
from ..errors import UndefinedBehaviour
from ..memory import OFFSET_MASK
from ..races import Access, Clock
from .copies import COMPLETES_BYTES, copy_in, each_lane

if TYPE_CHECKING:
    from ..warp import Warp

# The response is opaque. Ours is four words: the first CTA's x, y and z, and 1 for success.
_REFUSED = (0x7FFF_7FFF, 0x7FFF_7FFF, 0x7FFF_7FFF, 0)


@decodes("clusterlaunchcontrol.try_cancel")
def _try_cancel(d: Decoder) -> Action:
    d.require("async", COMPLETES_BYTES, "b128")
    d.flag("shared::cta")
    to_all = d.flag("multicast::cluster::all")
    target, signal = d.pointer(), d.pointer()

    def start(warp: Warp, lane: int) -> None:
        cluster = warp.cta.cluster
        if cluster.was_refused:
            raise UndefinedBehaviour("another try_cancel after one that was seen to fail")
        corner = warp.device.take_cluster()
        response = np.array((*corner, 1) if corner else _REFUSED, np.uint32)

        def fetch(access: Access, clock: Clock) -> np.ndarray:
            cluster.was_refused |= corner is None
            return response

        offset, barrier = (
            warp.address(pointer, lane) & OFFSET_MASK for pointer in (target, signal)
        )
        for cta in cluster.ctas if to_all else [warp.cta]:
            # The manual's example fences the reads of one response from the write of the next.
            places = (cta.shared, offset), (cta.shared, barrier)
            copy_in(warp, *places, response.nbytes, 0, fetch, fenced_from_reads=True)

    return each_lane(start)


@decodes("clusterlaunchcontrol.query_cancel")
def _query(d: Decoder) -> Formula:
    fields = [*(f"get_first_ctaid::{axis}" for axis in "xyz"), "is_canceled"]
    word = fields.index(d.choose(*fields))
    result = d.result(d.choose("pred" if word == 3 else "b32"))
    d.require("b128")
    half = d.halves(d.word())[word // 2]
    return Formula(lambda bits: bits >> 32 * (word % 2) & 0xFFFF_FFFF, [result], [half])
