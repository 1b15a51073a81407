"""The backward pass on Hopper."""

from .spec import BackwardSm90, choices

__all__ = ["BackwardSm90", "choices"]
