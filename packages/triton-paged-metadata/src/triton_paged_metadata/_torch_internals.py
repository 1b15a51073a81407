"""The private names of PyTorch that this package uses, each with a slower way to do without."""

import torch
from torch.autograd import forward_ad

#: Of (GPU): the handle of its current stream.
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
#: Without it, every call is checked and planned afresh.
may_be_transformed = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def in_forward_mode() -> bool:
    """Whether tensors may have tangents."""
    return getattr(forward_ad, "_current_level", 0) >= 0
