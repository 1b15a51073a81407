"""Latent attention kernels in CuTe DSL. Importing this imports neither the DSL nor PyTorch."""

from .api import mla_decode, workspace_bytes
from .plan import ARCHITECTURES, kernel_specs

__all__ = ["ARCHITECTURES", "kernel_specs", "mla_decode", "workspace_bytes"]
