"""The backward pass on Blackwell."""

from .config import BackwardSm100, choices

__all__ = ["BackwardSm100", "choices"]
