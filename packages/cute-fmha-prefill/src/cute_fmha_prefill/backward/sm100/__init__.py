"""The backward pass on Blackwell."""

from .spec import BackwardSm100, choices

__all__ = ["BackwardSm100", "choices"]
