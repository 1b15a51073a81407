"""Multi-head attention kernels in CuTe DSL. Importing this imports neither the DSL nor PyTorch."""

from .api import attention, workspace_bytes
from .kernels import ARCHITECTURES, kernel_specs

__all__ = ["ARCHITECTURES", "attention", "kernel_specs", "workspace_bytes"]
