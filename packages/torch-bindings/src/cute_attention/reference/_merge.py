"""Merging states."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.states import as_list, check_states


def merge_stacks(
    outs: list[Tensor], lses: list[Tensor], out: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_states(outs, lses, out)
    exact = torch.promote_types(outs[0].dtype, torch.float32)
    values, logs = torch.cat(outs).to(exact), torch.cat(lses).to(exact)
    empty = logs.isinf()
    logs = logs.masked_fill(empty, -math.inf)
    blind = empty.all(0)
    logs = logs.masked_fill(blind, 0)  # so that such a row's gradient is zero and not NaN
    merged = (logs.softmax(0)[..., None] * values.masked_fill(empty[..., None], 0)).sum(0)
    merged = merged.to(outs[0].dtype) if out is None else out.copy_(merged)
    return merged, logs.logsumexp(0).masked_fill(blind, -math.inf)


def merge_states(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`cute_attention.merge_states` for any floating dtype, head dim and strides."""
    result, lse = merge_stacks(as_list("outs", outs), as_list("lses", lses), out)
    return (result, lse) if return_lse else result
