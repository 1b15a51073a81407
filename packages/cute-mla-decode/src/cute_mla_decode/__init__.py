"""Latent attention kernels in CuTe DSL. Importing this imports neither the DSL nor PyTorch."""

from . import heuristics
from .dense.api import mla_decode, workspace_bytes
from .dense.spec import kernel_specs
from .sparse.api import sparse_mla
from .sparse.spec import sparse_kernel_specs

ARCHITECTURES = tuple(heuristics.HEURISTICS)

__version__ = "0.1.0"

__all__ = [
    "ARCHITECTURES",
    "kernel_specs",
    "mla_decode",
    "sparse_kernel_specs",
    "sparse_mla",
    "workspace_bytes",
]
