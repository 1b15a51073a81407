"""Special registers: where a thread is in its warp, CTA, cluster and grid."""

from __future__ import annotations

import math

import numpy as np

from .lanes import ALL_BITS, LANE, WARP_SIZE

Dim3 = tuple[int, int, int]


def unflatten(index: int, shape: Dim3) -> Dim3:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def special_registers(
    warp: int, block: Dim3, cta: Dim3, grid: Dim3, cluster: Dim3
) -> dict[str, int | np.ndarray]:
    thread = warp * WARP_SIZE + LANE
    inside = [index % size for index, size in zip(cta, cluster, strict=True)]
    below = (1 << LANE) - 1
    values: dict[str, int | np.ndarray] = {
        "%laneid": LANE,
        "%warpid": warp,
        "%lanemask_eq": 1 << LANE,
        "%lanemask_lt": below,
        "%lanemask_le": below | 1 << LANE,
        "%lanemask_ge": ALL_BITS ^ below,
        "%lanemask_gt": ALL_BITS ^ (below | 1 << LANE),
        "%cluster_ctarank": inside[0] + cluster[0] * (inside[1] + cluster[1] * inside[2]),
        "%cluster_nctarank": math.prod(cluster),
    }
    for axis, name in enumerate("xyz"):
        values |= {
            f"%tid.{name}": thread // math.prod(block[:axis]) % block[axis],
            f"%ntid.{name}": block[axis],
            f"%ctaid.{name}": cta[axis],
            f"%nctaid.{name}": grid[axis],
            f"%clusterid.{name}": cta[axis] // cluster[axis],
            f"%nclusterid.{name}": grid[axis] // cluster[axis],
            f"%cluster_ctaid.{name}": inside[axis],
            f"%cluster_nctaid.{name}": cluster[axis],
        }
    return values


SPECIAL_NAMES = frozenset(special_registers(0, (1, 1, 1), (0, 0, 0), (1, 1, 1), (1, 1, 1)))
