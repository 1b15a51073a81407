"""Latent attention on Hopper."""

from .spec import MlaSm90

__all__ = ["MlaSm90"]
