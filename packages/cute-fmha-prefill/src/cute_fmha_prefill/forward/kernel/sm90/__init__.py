"""Prefill attention on Hopper."""

from .config import ForwardSm90

__all__ = ["ForwardSm90"]
