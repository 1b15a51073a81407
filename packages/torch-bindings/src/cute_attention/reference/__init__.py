"""Every operation in plain PyTorch: the definition of right, and what CPU tensors run on.

It computes in float32, or in float64 for float64 inputs, on any device, and is differentiable.
"""

from ._attention import attention
from ._latent import mla_decode
from ._merge import merge_states

__all__ = ["attention", "merge_states", "mla_decode"]
