"""Prefill attention on Blackwell."""

from .spec import PrefillSm100

__all__ = ["PrefillSm100"]
