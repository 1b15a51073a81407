"""Prefill attention on Blackwell."""

from .config import ForwardSm100

__all__ = ["ForwardSm100"]
