"""Specs and launches of the logits on compute capability 9.0."""

from collections.abc import Callable

from torch import Tensor
from triton import cdiv
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .. import _logits_plan, _tiles
from .._checks import ALIGN_BYTES, strides
from .._formats import SEGMENT
from .._launch import Spec
from .._logits_calls import FLOAT32_TYPES, PagedCall, RaggedCall, Types
from .._logits_plan import ragged_tile
from .._wrappers import waited_for
from .paged import paged_logits
from .sums import operand_layout
from .wide_ragged import wide_ragged_logits

_MOST_COLUMNS = 128  # of a paged product: its keys and weights are in registers too
_MOST_EARLY_ENTRIES = 1 << 17  # of a page table that is prefetched whole


def paged_spec(tokens: int, heads: int, dim: int, page: int, types: Types = FLOAT32_TYPES) -> Spec:
    spec = _logits_plan.paged_spec(tokens, heads, dim, page, types, _tiles.SM90_PAGED)
    tokens, heads, _, _, *rest = spec.constants
    constants = tokens, heads, dim, min(tokens * heads, _MOST_COLUMNS), *rest
    return spec._replace(kernel=paged_logits, constants=constants, starts_early=True)


def plan_paged(call: PagedCall, sms: int) -> Callable[..., None]:
    (batch, tokens, heads, dim), table = call.q.shape, call.page_table
    spec = paged_spec(tokens, heads, dim, call.kv_cache.shape[1], call.types)
    entries = (batch - 1) * table.stride(0) + table.shape[1] if table.numel() else 0
    early = entries if entries <= _MOST_EARLY_ENTRIES else 0
    # Otherwise several programs read the same keys, and all but the first should find them in L2.
    is_read_once = tokens <= spec.constants[0] and call.requests is None
    tile = _logits_plan.fit(_tiles.SM90_PAGED, tokens, heads)[0]
    # An SM's programs compete to start, so take no more than can have all its keys in flight.
    segments = cdiv(batch * cdiv(call.table_keys, SEGMENT), sms)
    resident = min(tile.resident, cdiv(segments * SEGMENT, tile.stages * tile.keys))
    return _logits_plan.paged_launch(spec, call, sms, resident, early, is_read_once)


def _is_wide(heads: int) -> bool:
    _, tokens, heads = ragged_tile(heads)
    return tokens * heads == max(_tiles.SM90_RAGGED)


def ragged_spec(heads: int, dim: int, types: Types = FLOAT32_TYPES) -> Spec:
    spec = _logits_plan.ragged_spec(heads, dim, types)
    if not _is_wide(heads):
        return spec
    q, _, *rest = spec.pointers
    k = f"tensordesc<fp8e4nv{[ragged_tile(heads)[0].keys, dim]},{operand_layout(dim)!r}>"
    aligned = tuple(name for name in spec.aligned if name != "k")
    return spec._replace(kernel=wide_ragged_logits, pointers=(q, k, *rest), aligned=aligned)


def plan_ragged(call: RaggedCall, sms: int) -> Callable[..., None]:
    (_, heads, dim), keys = call.q.shape, len(call.k)
    launch = _logits_plan.ragged_launch(ragged_spec(heads, dim, call.types), call, sms)
    if not _is_wide(heads):
        return launch
    # A map cannot be empty or of unmapped memory, even if no box reaches it.
    stride = strides("k", call.k, ALIGN_BYTES)[0] if keys > 1 else dim
    k_map = [max(keys, 1), dim], [stride, 1], [ragged_tile(heads)[0].keys, dim], operand_layout(dim)

    def score(q: Tensor, k: Tensor, *rest: Tensor) -> None:
        if len(q):
            launch(q, TensorDescriptor(waited_for(k if keys else q), *k_map), *rest)

    return score
