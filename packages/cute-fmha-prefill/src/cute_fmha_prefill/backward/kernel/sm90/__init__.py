"""The backward pass on Hopper."""

from .config import BackwardSm90, choices

__all__ = ["BackwardSm90", "choices"]
