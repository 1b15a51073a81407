"""Latent attention kernels in CuTe DSL. Importing this imports neither the DSL nor PyTorch."""

from .dense.api import mla_decode, workspace_bytes
from .dense.plan import ARCHITECTURES, kernel_specs
from .sparse.api import sparse_mla
from .sparse.plan import sparse_kernel_specs

__all__ = [
    "ARCHITECTURES",
    "kernel_specs",
    "mla_decode",
    "sparse_kernel_specs",
    "sparse_mla",
    "workspace_bytes",
]
