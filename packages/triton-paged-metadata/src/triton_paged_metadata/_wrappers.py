"""Tensors whose values are not what lies at their address.

`data_ptr()` does not say so: a wrapper's is 0 plus its offset, and a negated view has its base's.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Wrapper(NamedTuple):
    """Takes the place of such a tensor among a call's arguments, so that its check names it."""

    description: str


def _is_collective_result(x: Any) -> bool:
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and type(x) is module.AsyncCollectiveTensor


def waited_for(x: Any) -> Any:
    """The tensor in a collective's result, once the current stream waits for it; else `x`."""
    return x.trigger_wait() if _is_collective_result(x) else x


def addressable(argument: Any) -> Any:
    """The argument as a kernel would get it, or a `Wrapper` if no kernel can use it."""
    if not isinstance(x := waited_for(argument), Tensor):
        return x
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        advice = ": pass its .to_local() or .full_tensor()" if hasattr(x, "to_local") else ""
        return Wrapper(f"the subclass {type(x).__name__}{advice}")
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return Wrapper("one that a transform of torch.func has wrapped")
    return Wrapper("a negated view: pass its .resolve_neg()") if x.is_neg() else x
