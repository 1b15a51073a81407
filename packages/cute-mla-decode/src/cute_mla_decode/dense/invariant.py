"""The host's side of `batch_invariant`: segments, the workspace and the fold kernel's launch.

`cute_core.attention.invariant` has the scheme. Only the dtype and the heads may decide a bit: they
choose the kernel and the segments.
"""

from typing import Any

from cute_core.attention.invariant.segments import AnchoredKeys, Segments, Splits
from cute_core.attention.invariant.workspace import FoldWorkspace
from cute_core.fast_math import Divisor
from cute_core.runtime.launch import Plan
from cute_core.runtime.spec import Launch, Pointer, Source

from ..config import MlaConfig
from ..params import InvariantParams, Params
from ..spec import MlaSpec

#: Up to so many heads, a partial result is cheap beside the keys of a short segment.
_FEW_HEADS = 32
#: The workspace has at least so many rows for each request, and so many for each of its heads.
_REQUEST_ROWS, _HEAD_ROWS = 1024, 16
#: And at least so many tiles for each worker.
_WORKER_TILES = 2


def segments_of(config: MlaConfig, heads: int) -> Segments:
    """None is longer than 32,768 keys."""
    if heads <= _FEW_HEADS:
        return Segments(Divisor.of(1024 // config.tile_n), per_octave=16, doublings=5)
    return Segments(Divisor.of(2048 // config.tile_n), per_octave=4, doublings=4)


def _scratch_rows(config: MlaConfig, sm_count: int) -> int:
    return sm_count // config.ctas * config.tile_m


def fold_workspace(config: MlaConfig, sm_count: int, batch: int, heads: int) -> FoldWorkspace:
    scratch = _scratch_rows(config, sm_count)
    shared = max(batch * max(_REQUEST_ROWS, _HEAD_ROWS * heads), _WORKER_TILES * scratch)
    return FoldWorkspace(shared + scratch, config.latent)


def with_segments(params: Params, config: MlaConfig, sm_count: int) -> InvariantParams:
    line, heads = params.scheduler, params.heads.value
    workspace = fold_workspace(config, sm_count, line.queries.batch, heads)
    first_scratch = workspace.rows - _scratch_rows(config, sm_count)
    request_rows = first_scratch // max(line.queries.batch, 1)
    no_padding = Pointer("seqstart_k")
    splits = Splits(
        segments_of(config, heads),
        line.queries,
        AnchoredKeys(line.keys, no_padding, params.mask, Divisor.of(1), line.block_keys),
        heads=heads,
        most_tokens=request_rows // heads,
        request_rows=request_rows,
    )
    variant = params.variant and params.variant.replace(unfused=True)
    own = params.replace(partial=workspace.partial, variant=variant)
    return InvariantParams(**vars(own), splits=splits, first_scratch=first_scratch)


def plan_with_fold(attend: Launch, spec: MlaSpec, sm_count: int) -> Plan:
    params: Any = attend.params
    splits = params.splits
    workspace = fold_workspace(spec.config, sm_count, splits.queries.batch, splits.heads)
    # The fold kernel knows the lengths by the names that `attention` has for them.
    queries = splits.queries.replace(seqused=Pointer("seqused_q"))
    requests = splits.keys.requests.replace(seqused=Pointer("seqused_k"))
    if lengths := attend.tensors.get("seqlens"):
        attend = attend._replace(
            tensors={**attend.tensors, "seqused_k": lengths},
            sources={**attend.sources, "seqused_k": Source("seqlens")},
        )
    fold_params = workspace.fold_params(
        splits.replace(queries=queries, keys=splits.keys.replace(requests=requests)),
        merged=params.final,
        sink=params.sink,
        pack=params.heads,
        channels=spec.config.latent,
        variant=params.variant,
        closes_apart=False,
        sm_count=sm_count,
    ).replace(reads_marks=spec.config.folds_whole_requests)
    launches = workspace.launches(attend, spec.combine, fold_params)
    return Plan(launches, workspace_bytes=workspace.bytes)
