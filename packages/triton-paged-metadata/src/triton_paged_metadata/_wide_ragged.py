"""The planner of compute capability 9.0, whose widest ragged products have a kernel of their own.

All else is `_logits_sm90`'s, whose kernels need no WGMMA.
"""

from collections.abc import Callable

from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from . import _logits_sm90, _tiles
from ._checks import ALIGN_BYTES, strides
from ._launch import Spec
from ._logits_calls import FLOAT32_TYPES, RaggedCall, Types
from ._logits_sm90 import paged_spec, plan_paged, ragged_tile
from ._wide_ragged_kernel import operand_layout, wide_ragged_logits
from ._wrappers import waited_for

__all__ = ["paged_spec", "plan_paged", "plan_ragged", "ragged_spec"]


def _is_wide(heads: int) -> bool:
    _, tokens, heads = ragged_tile(heads)
    return tokens * heads == max(_tiles.SM90_RAGGED)


def ragged_spec(heads: int, dim: int, types: Types = FLOAT32_TYPES) -> Spec:
    spec = _logits_sm90.ragged_spec(heads, dim, types)
    if not _is_wide(heads):
        return spec
    q, _, *rest = spec.pointers
    k = f"tensordesc<fp8e4nv{[ragged_tile(heads)[0].keys, dim]},{operand_layout(dim)!r}>"
    aligned = tuple(name for name in spec.aligned if name != "k")
    return spec._replace(kernel=wide_ragged_logits, pointers=(q, k, *rest), aligned=aligned)


def plan_ragged(call: RaggedCall, sms: int) -> Callable[..., None]:
    (_, heads, dim), keys = call.q.shape, len(call.k)
    launch = _logits_sm90.ragged_launch(ragged_spec(heads, dim, call.types), call, sms)
    if not _is_wide(heads):
        return launch
    # A map cannot be empty or of unmapped memory, even if no box reaches it.
    stride = strides("k", call.k, ALIGN_BYTES)[0] if keys > 1 else dim
    k_map = [max(keys, 1), dim], [stride, 1], [ragged_tile(heads)[0].keys, dim], operand_layout(dim)

    def score(q: Tensor, k: Tensor, *rest: Tensor) -> None:
        if len(q):
            launch(q, TensorDescriptor(waited_for(k if keys else q), *k_map), *rest)

    return score
