"""PyTorch tensors whose values are not what lies at their address.

Neither DLPack nor `data_ptr()` says so: a wrapper's address is 0 plus its offset, and a negated
view has the address of its base. Nothing here imports PyTorch; whoever has such a tensor did.
"""

import sys
from typing import Any

NEGATED = "a negated view: pass its .resolve_neg()"


def is_collective_result(kind: type) -> bool:
    """Whether this is the class that a functional collective returns, perhaps before it ends."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and kind is module.AsyncCollectiveTensor


def waited_for(tensor: Any) -> Any:
    """The tensor in a collective's result, once the current stream waits for it; else `tensor`."""
    return tensor.trigger_wait() if is_collective_result(type(tensor)) else tensor


def overrides_dispatch(kind: Any) -> bool:
    """Whether a subclass of `torch.Tensor` gives operators a meaning of its own."""
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def subclass_name(kind: type) -> str:
    advice = ": pass its .to_local() or .full_tensor()" if hasattr(kind, "to_local") else ""
    return f"the subclass {kind.__name__}{advice}"


def wrapper_name(tensor: Any) -> str | None:
    """What keeps a kernel from using the memory at this tensor's address, if anything."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return None
    if overrides_dispatch(type(tensor)):
        return subclass_name(type(tensor))
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "one that a transform of torch.func has wrapped"
    if tensor.is_neg():
        return NEGATED
    return "a zero tensor without memory: pass its .clone()" if tensor._is_zerotensor() else None


def not_plain(name: str, got: str) -> TypeError:
    return TypeError(f"{name} must be a plain strided tensor, got {got}")


def check_addressable(name: str, tensor: Any) -> None:
    if got := wrapper_name(tensor):
        raise not_plain(name, got)
