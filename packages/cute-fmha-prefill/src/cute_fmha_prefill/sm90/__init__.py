"""Prefill attention on Hopper."""

from .spec import PrefillSm90

__all__ = ["PrefillSm90"]
