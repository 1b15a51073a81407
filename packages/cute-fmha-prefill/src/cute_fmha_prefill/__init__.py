"""Multi-head attention kernels in CuTe DSL. Importing this imports neither the DSL nor PyTorch."""

from .backward.api import attention_backward
from .backward.plan import backward_kernel_specs
from .forward.api import attention, workspace_bytes
from .forward.spec import ARCHITECTURES, kernel_specs

__all__ = [
    "ARCHITECTURES",
    "attention",
    "attention_backward",
    "backward_kernel_specs",
    "kernel_specs",
    "workspace_bytes",
]
